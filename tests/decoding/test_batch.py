"""Sharing slots, memory and steps between callers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_model

from glassgpt import memory
from glassgpt.decoding import batch, running, slots
from glassgpt.decoding.sampling import Sampling

A, B = "All that glitters is not gold, they say.", "Better late than never, and never late."
ENDLESS = {"max_tokens": 10**9, "ignore_eos": True, "seed": 1}


@pytest.fixture
def lm(monkeypatch):
    monkeypatch.setattr(slots, "_alive", [])  # so that it has the process's budget to itself
    return tiny_model(load={"drafts": False})


def limit(lm, monkeypatch, positions):
    """Set a budget in which a position costs a byte, and check it against what the back end is really given."""
    held, forward, copy, release = [0] * lm.backend.slots, lm.backend.forward, lm.backend.copy, lm.backend.release

    def grow(slot, length):
        held[slot] = max(held[slot], length)
        assert sum(held) <= positions or sum(map(bool, held)) == 1

    def counted_forward(segments):
        for segment in segments:
            grow(segment.slot, segment.start + len(segment.tokens))
        return forward(segments)

    monkeypatch.setattr(lm.backend, "forward", counted_forward)
    monkeypatch.setattr(lm.backend, "copy", lambda *arguments: (grow(*arguments[1:]), copy(*arguments)))
    monkeypatch.setattr(lm.backend, "release", lambda slot: (held.__setitem__(slot, 0), release(slot)))
    monkeypatch.setattr(lm.backend, "cache_bytes", lambda length: length)
    monkeypatch.setattr(memory, "cache_budget", lambda _: positions)


def tokens_read(lm, function):
    before = lm.scheduler.tokens_read
    function()
    return lm.scheduler.tokens_read - before


def steps_until(lm, done):
    steps = 0
    while not done():
        lm.step()
        steps += 1
        assert steps < 5000
    return steps


@pytest.mark.parametrize("start", ["", "A shared start. "])
@pytest.mark.parametrize("call", [lambda lm, prompt: lm.generate(prompt, 1), lambda lm, prompt: lm.predict(prompt)])
def test_a_b_a_b_reads_each_once(lm, start, call):
    counts = [tokens_read(lm, lambda prompt=prompt: call(lm, start + prompt)) for prompt in (A, B, A, B)]
    assert counts == [len(start + A), len(B), 1, 1]


@pytest.mark.parametrize(
    "look",
    [
        lambda lm: lm.inspect(B).attention,
        lambda lm: lm.inspect(A, off=[(0, 0)]).lens,
        lambda lm: lm.logits(A),
        lambda lm: lm.predict(A),
        lambda lm: lm.patch("the cat", "the dog", answer="a", minus="b"),
        lambda lm: lm.score_batch([f"{i} {B}" for i in range(200)]),
    ],
)
def test_looking_and_scoring_erase_no_prefix(lm, look):
    conversation = [*lm.encode(A), *lm.generate(A, 10, seed=1, ignore_eos=True).ids]
    look(lm)
    assert tokens_read(lm, lambda: lm.generate(conversation, 1)) == 1


def test_the_least_recently_used_prefix_goes_first(lm, monkeypatch):
    limit(lm, monkeypatch, 100)
    for prompt in A, B, A, A[::-1]:
        lm.generate(prompt, 1)
    assert [tokens_read(lm, lambda prompt=prompt: lm.generate(prompt, 1)) for prompt in (A, B)] == [1, len(B)]


def test_new_answers_to_one_prompt_share_a_slot(lm):
    for seed in range(5):
        lm.generate(A, 9, seed=seed)
    assert lm.scheduler.cache.bytes == lm.backend.cache_bytes(len(A) + 8)


def test_old_prefixes_do_not_fill_a_large_budget(lm, monkeypatch):
    monkeypatch.setattr(slots, "IDLE_BYTES", 0)
    for i in range(30):
        lm.predict(f"{i} {A}")
    assert lm.scheduler.cache.bytes == slots.IDLE_SLOTS * lm.backend.cache_bytes(64)


def test_models_share_the_processs_budget(lm, monkeypatch):
    full = lm.backend.cache_bytes(64)
    monkeypatch.setattr(memory, "cache_budget", lambda _: 4 * full)
    lm.generate_batch([f"{i} {A}" for i in range(9)], 2)
    assert lm.scheduler.cache.bytes == 4 * full
    other = tiny_model(load={"drafts": False})
    other.generate_batch([f"{i} {A}" for i in range(9)], 2)
    assert lm.scheduler.cache.bytes == other.scheduler.cache.bytes == 2 * full


@pytest.mark.parametrize("budget", [0, 70, 200])
def test_long_requests_wait_their_turn(lm, alone, monkeypatch, budget):
    monkeypatch.setattr(running, "AHEAD", 8)  # so that they also outgrow what was set aside
    limit(lm, monkeypatch, budget)
    prompts, settings = [f"prompt {i}" for i in range(16)], {"seed": 1, "ignore_eos": True}
    assert lm.generate_batch(prompts, 70, **settings) == [alone(prompt, 70, **settings) for prompt in prompts]


def test_a_huge_max_tokens_takes_only_what_it_uses(lm, monkeypatch):
    monkeypatch.setattr(running, "AHEAD", 8)
    limit(lm, monkeypatch, 64)
    lm.start([lm.prepare("ab", Sampling(**ENDLESS)) for _ in range(6)])
    lm.step()
    assert lm.activity.running == 6


def test_an_endless_request_makes_way_when_only_one_fits(lm, alone, monkeypatch):
    monkeypatch.setattr(batch, "TURN", 20)
    limit(lm, monkeypatch, 0)
    endless, short = lm.prepare(A, Sampling(**ENDLESS)), lm.prepare(B, Sampling(3, seed=1, ignore_eos=True))
    lm.start([endless])
    lm.start([short])
    assert steps_until(lm, lambda: short.finish_reason) == 20 + 3
    steps_until(lm, lambda: len(endless.ids) == 40)
    assert endless.ids == alone(A, 40, seed=1, ignore_eos=True).ids


@pytest.mark.parametrize("crowd", [["ab"] * 64, [f"{i} {A}" for i in range(2048)]], ids=["choices", "prompts"])
@pytest.mark.parametrize("head_start", [0, 20])
def test_a_crowd_holds_nobody_up(lm, alone, crowd, head_start):
    streams = [lm.prepare(prompt, Sampling(**ENDLESS)) for prompt in crowd]
    lm.start(streams)
    for _ in range(head_start):
        lm.step()
    single = lm.prepare(B, Sampling(5, seed=1, ignore_eos=True))
    lm.start([single])
    assert steps_until(lm, lambda: single.finish_reason) <= 5 + 2
    assert single.result == alone(B, 5, seed=1, ignore_eos=True)
    for stream in streams[:63] + streams[64:]:  # all but the one that made way
        stream.cancel()
    steps_until(lm, lambda: len(streams[63].ids) > 45)
    assert streams[63].ids == alone(crowd[63], len(streams[63].ids), seed=1, ignore_eos=True).ids


def test_two_crowds_get_half_each(lm):
    crowds = [[lm.prepare("ab", Sampling(**ENDLESS)) for _ in range(100)] for _ in range(2)]
    for crowd in crowds:
        lm.start(crowd)
        lm.step()
    assert [sum(stream.request in lm.scheduler.running for stream in crowd) for crowd in crowds] == [32, 32]
    assert (lm.activity.waiting, lm.activity.waiting_callers) == (136, 2)


def test_a_long_prompt_is_read_between_others_tokens(lm):
    lm.backend.step_tokens = 8
    stream = lm.prepare("ab", Sampling(**ENDLESS))
    lm.start([stream])
    lm.step()
    lm.logits(A)
    assert len(stream.ids) == 1 + len(A) // 4


def test_paused_streams_cost_others_nothing(lm, alone):
    streams = [lm.stream(f"{i} ab", **ENDLESS) for i in range(70)]
    firsts = [next(stream) for stream in streams]
    assert tokens_read(lm, lambda: lm.generate("ab", 5, ignore_eos=True)) == 6
    assert not lm.busy
    for i in 0, 69:
        text = firsts[i] + "".join(next(streams[i]) for _ in range(9))
        assert text == alone(f"{i} ab", 10, seed=1, ignore_eos=True).text


def test_streams_that_are_read_in_turn_share_steps(lm):
    streams = [lm.stream(f"{i} ab", 200, ignore_eos=True) for i in range(16)]
    assert len(list(zip(*streams, strict=True))) == 200
    assert lm.scheduler.batch.steps < 2 * 200


def test_borrowed_slots_are_nobody_elses(lm, alone, monkeypatch):
    limit(lm, monkeypatch, 130)
    streams = [lm.prepare(prompt, Sampling(20, seed=1)) for prompt in (A, B)]
    lm.start(streams)
    lm.step()

    def work(lent):
        lm.step()
        assert len(lent) == 2 and len(lm.scheduler.running) == 1
        assert lm.scheduler.batch.running[0].slot.index not in lent

    lm.scheduler.borrow(work, 30, least=2, most=9)
    steps_until(lm, lambda: not lm.busy)
    assert [stream.result for stream in streams] == [alone(prompt, 20, seed=1) for prompt in (A, B)]


JOBS = st.lists(st.tuples(st.sampled_from([A, A[:20], A[:30] + "x", B, ""]), st.integers(0, 80)), max_size=5)


@given(st.lists(st.tuples(JOBS, st.integers(0, 9)), min_size=1, max_size=4), st.integers(0, 300), st.integers(1, 40))
def test_any_callers_under_any_budget_get_their_own_texts(drafted, alone, callers, budget, step_tokens):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots, "_alive", [lambda: drafted.scheduler.cache])
        patch.setattr(running, "AHEAD", 8)
        patch.setattr(batch, "TURN", 10)
        patch.setattr(drafted.backend, "step_tokens", step_tokens)
        patch.setattr(memory, "cache_budget", lambda _: 0)
        drafted.scheduler.batch.trim()
        limit(drafted, patch, budget)
        started = []
        for jobs, steps in callers:
            streams = [drafted.prepare(prompt, Sampling(count, seed=1)) for prompt, count in jobs]
            started += zip(jobs, streams, strict=True)
            drafted.start(streams)
            for _ in range(steps):
                drafted.step()
        steps_until(drafted, lambda: not drafted.busy)
    for (prompt, count), stream in started:
        assert stream.result == alone(prompt, count, seed=1)
