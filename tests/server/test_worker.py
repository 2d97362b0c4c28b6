"""Sharing a model among clients, some of which misbehave."""

import math
import threading
from contextlib import ExitStack

import openai
import pytest
from support import random_module, tiny_model

import glassgpt
from glassgpt.server.models import Served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

LONG = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}


def test_the_first_token_is_sent_before_the_second_is_made(gated):
    live = gated()
    with live.connect(LONG | {"stream": True}) as connection:
        live.gate.allow(1)
        assert b'"finish_reason":null' in live.read_until(connection, b"}\n\n")


def test_a_request_joins_and_leaves_the_running_batch(gated):
    live = gated()
    with live.connect(LONG):
        live.gate.allow(2)
        live.gate.wait()
        with live.connect({"prompt": "bcd", "max_tokens": 2, "ignore_eos": True}) as second:
            live.until(lambda: live.worker.waiting() == 1)
            live.gate.allow(4)
            live.read_until(second, b'"completion_tokens":2')
        live.gate.wait()
        assert [len(segments) for segments in live.gate.passes] == [1, 1, 1, 2, 2, 1]


def test_a_long_prompt_does_not_stall_a_stream(gated):
    live = gated(context_length=1024)
    with live.connect(LONG):
        live.gate.allow(1)
        live.gate.wait()
        with live.connect({"prompt": "b" * 1000}):
            live.until(lambda: live.worker.waiting() == 1)
            live.gate.allow(4)
            live.gate.wait()
    for segments in live.gate.passes[2:5]:
        stream, chunk = sorted(len(segment.tokens) for segment in segments)
        assert stream == 1 < chunk < live.lm.backend.step_tokens


@pytest.mark.parametrize("path", ["/explorer/inspect", "/explorer/next"])
def test_a_long_explorer_prompt_is_read_in_chunks_between_a_streams_tokens(gated, path):
    live = gated(context_length=1024)
    with live.connect(LONG | {"max_tokens": 1000}):
        live.gate.allow(1)
        live.gate.wait()
        with live.connect({"text": "b" * 1000}, path):
            lengths = []
            while sum(length for length in lengths if length > 1) < 900:
                live.gate.allow(1)
                live.gate.wait()
                lengths = [len(segment.tokens) for segments in live.gate.passes for segment in segments]
    assert max(lengths) <= live.lm.backend.step_tokens
    assert 1 in lengths[lengths.index(max(lengths)) + 1 :]


@pytest.mark.parametrize("crowd", [{"prompt": ["a"] * 2048}, {"n": 128}], ids=["prompts", "n"])
def test_one_large_request_neither_refuses_nor_holds_up_another(gated, crowd):
    live = gated()
    with live.connect(LONG | crowd):
        live.gate.allow(2)
        live.gate.wait()
        waiting = live.worker.waiting()
        with live.connect({"prompt": "b", "max_tokens": 1}) as single:
            live.until(lambda: live.worker.waiting() == waiting + 1)
            live.gate.allow(2)
            assert live.read_until(single, b"usage").startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slots_and_the_queue_at_the_next_step(gated, stream):
    live = gated()
    with live.connect(LONG | {"prompt": ["a"] * 300, "stream": stream}):
        live.gate.allow(2)
        live.gate.wait()
        assert live.metric("glassgpt_running") == live.metric("glassgpt_slots")
        assert live.metric("glassgpt_waiting") == 300 - live.metric("glassgpt_slots")
    live.until(lambda: live.metric("glassgpt_requests_total", status="499") == 1)
    live.gate.allow()
    live.until(lambda: not live.lm.busy)
    assert len(live.gate.passes) == 3 and live.metric("glassgpt_waiting") == 0


def test_calls_run_in_turn_beside_the_streams_unless_their_clients_have_left(start, tiny):
    live, ran, release = start({"tiny": tiny}), [], threading.Event()

    @live.server.app.post("/call")
    async def call(body: dict, workers: Served):
        return await workers.pick(None).call(lambda: ran.append(body["name"]) or release.wait(300))

    with live.connect({"name": "first"}, "/call") as first:
        live.until(lambda: ran)
        assert live.complete(prompt="a").status_code == 200
        with live.connect({"name": "gone"}, "/call"):
            live.until(lambda: live.metric("glassgpt_waiting") == 2)
        live.until(lambda: live.metric("glassgpt_waiting") == 1)
        release.set()
        live.read_until(first, b"true")
    assert live.http.post("/call", json={"name": "last"}).json() and ran == ["first", "last"]


def test_a_full_queue_refuses_large_requests_before_small_ones(gated):
    live = gated(max_queue=3)
    create = live.openai().completions.create
    with ExitStack() as stack:
        stack.enter_context(live.connect(LONG | {"prompt": ["a"] * 200}))
        live.gate.wait()
        with pytest.raises(openai.RateLimitError):
            create(model="tiny", prompt="a", n=3)
        for count in (2, 3):
            stack.enter_context(live.connect(LONG))
            live.until(lambda count=count: live.worker.waiting(1) == count)
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError) as error:
                create(model="tiny", prompt="a", stream=stream)
            assert error.value.response.headers["retry-after"] == "1"
    live.until(lambda: live.worker.waiting() == 0)
    live.gate.allow()
    assert create(model="tiny", prompt="a").choices


def test_a_fault_in_the_model_ends_its_requests_with_an_error_and_the_server_goes_on(gated, monkeypatch, caplog):
    live = gated()
    create = live.openai().completions.create
    live.gate.allow(1)
    stream = create(model="tiny", prompt="a", stream=True, extra_body=LONG)
    with monkeypatch.context() as patch:
        patch.setattr(live.gate, "_forward", lambda *_: 1 / 0)
        live.gate.allow()
        with pytest.raises(openai.APIError, match="see its log"):
            list(stream)
        with pytest.raises(openai.InternalServerError):
            create(model="tiny", prompt="a")
    assert "ZeroDivisionError" in caplog.text
    assert create(model="tiny", prompt="a", seed=1).choices and not live.lm.busy


def test_metrics_count_requests_and_tokens(start, tiny):
    live = start({"tiny": tiny})
    live.complete(prompt=["ab", "cde"], max_tokens=7, ignore_eos=True)
    live.complete(n=0)
    assert [live.metric(f"glassgpt_{kind}_tokens_total", model="tiny") for kind in ("prompt", "generated")] == [5, 14]
    assert [live.metric("glassgpt_requests_total", route="/v1/completions", status=s) for s in ("200", "400")] == [1, 1]
    assert live.metric("glassgpt_first_token_seconds_count") == live.metric("glassgpt_request_seconds_count") == 1


def test_metrics_give_the_share_of_drafts_kept(start):
    lm = tiny_model()
    lm.scheduler.drafting.controller.price_of_a_row = lambda _: 0.0  # it would follow the clock
    live = start({"tiny": lm})
    assert math.isnan(live.metric("glassgpt_drafts_kept_ratio"))
    live.complete(prompt="a" * 20, max_tokens=40, temperature=0, logit_bias={"0": 100})  # easily guessed
    drafted, kept = live.metric("glassgpt_drafts_total"), live.metric("glassgpt_drafts_kept_total")
    assert (drafted, kept) == (lm.activity.drafted, lm.activity.drafts_kept) and kept > 0
    assert live.metric("glassgpt_drafts_kept_ratio", model="tiny") == kept / drafted


def test_logits_that_are_not_finite_fail_that_model_with_a_500(start, tiny, caplog):
    module = random_module()
    module.out_head.weight.data.fill_(3e38)
    live = start({"broken": glassgpt.load(module, tokenizer=tiny.tokenizer, drafts=False)})
    for stream in (False, True):
        response = live.complete(prompt="abc", stream=stream)
        assert response.status_code == 500 and "not finite" in response.text
