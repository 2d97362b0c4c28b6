import threading
from collections import Counter

import numpy as np
import pytest
from support import ALPHABET, character_tokenizer, random_module, tiny_model

import glassgpt
from glassgpt.backend import Samples
from glassgpt.decoding.controller import LENGTHS, Controller, Timings
from glassgpt.errors import GlassGPTWarning

GREEDY = {"temperature": 0, "ignore_eos": True}


class Machine:
    """Runs a controller against made-up costs, in which a check of one row takes about 1."""

    def __init__(self, row, draft, rate):
        self.row, self.draft, self.rate, self.now = row, draft, rate, 0.0
        self.controller = Controller(lambda: self.now)

    def speed(self, length):
        return sum(self.rate**i for i in range(length + 1)) / (length * self.draft + 1 + self.row * (length + 1))

    def run(self, steps):
        """The length that it chose most often in the second half."""
        lengths = []
        for _ in range(steps):
            self.controller.begin()
            lengths.append(length := self.controller.model_length([self.controller.longest(1)], []))
            if length:
                self.now += length * self.draft
                self.controller.drafted(1, length)
                self.controller.model.record(self.rate * length, length)
            self.now += 1 + self.row * (length + 1)
            self.controller.checked(length + 1)
        return Counter(lengths[steps // 2 :]).most_common(1)[0][0]

    def best(self):
        return max(map(self.speed, (0, *LENGTHS)))


@pytest.mark.parametrize("row", [0.01, 0.1, 1.0])
@pytest.mark.parametrize("draft", [0.05, 0.2, 1.5])
@pytest.mark.parametrize("rate", [0.3, 0.8, 0.97])
def test_the_controller_finds_nearly_the_best_length(row, draft, rate):
    machine = Machine(row, draft, rate)
    assert machine.speed(machine.run(300)) >= 0.95 * machine.best()


def test_the_controller_follows_a_change_of_costs():
    machine = Machine(0.02, 2.0, 0.95)
    assert machine.run(100) == 0
    machine.draft = 0.1
    assert machine.speed(machine.run(3 * Timings.MEMORY)) >= 0.95 * machine.best()


def test_one_slow_step_is_taken_for_noise():
    timings = Timings()
    for seconds in 1.0, 1.1, 50.0:
        timings.record(4, seconds)
    assert timings.nearest(4) == timings.nearest(9) == (4, 1.0)


def test_a_guess_must_be_likelier_where_rows_cost_more():
    prices = []
    for row in 0.01, 1.0:
        machine = Machine(row, 0, 0)
        for rows in 1, 1, 4, 4:
            machine.controller.begin()
            machine.now += 1 + row * rows
            machine.controller.checked(rows)
        prices.append(machine.controller.price_of_a_row(1))
    assert prices == [0.12, 0.5]


def test_a_full_batch_has_no_room_for_drafts():
    assert [Controller().longest(size) for size in (1, 8, 33)] == [17, 7, 0]


def test_drafts_proposed_and_kept_are_counted(drafted):
    before, steps = drafted.activity, drafted.scheduler.batch.steps
    drafted.generate("abc", 40, **GREEDY)
    proposed, kept = drafted.activity.drafted - before.drafted, drafted.activity.drafts_kept - before.drafts_kept
    assert 20 < kept <= proposed and kept + drafted.scheduler.batch.steps - steps == 40


def test_guesses_come_from_no_other_sequence():
    """A second run of a text would otherwise be guessed whole, and its speed would show that it had been asked for."""
    lm, counts = tiny_model(), []
    lm.scheduler.drafting.controller.price_of_a_row = lambda _: 0.0
    for _ in range(2):
        before = lm.activity.drafts_kept
        lm.generate("abcdefgh", 50, seed=1, ignore_eos=True)
        counts.append(lm.activity.drafts_kept - before)
    assert counts[0] == counts[1] < 25


def test_guesses_also_come_from_the_models_samples():
    """With no attention and no positions, the last token decides the next, so a table of one-token keys knows all."""
    module = random_module()
    for tensor in module.pos_emb.weight, *(block.attn.out_proj.weight for block in module.trf_blocks):
        tensor.data.zero_()
    lm, size = glassgpt.load(module, tokenizer=character_tokenizer()), len(ALPHABET)
    expected = lm.generate("a", 60, seed=1, ignore_eos=True)
    keys, ids = np.array([(-1, token) for token in range(size)]), np.tile(np.arange(size), (size, 1))
    samples = Samples(keys, ids, np.concatenate([lm.logits([token]) for token in range(size)]))
    lm = glassgpt.load(module, tokenizer=character_tokenizer())
    lm.backend.samples = lambda: samples
    lm.scheduler.drafting.controller.price_of_a_row = lambda _: 0.0
    assert lm.generate("a", 60, seed=1, ignore_eos=True) == expected
    assert lm.activity.drafts_kept > 50


def test_an_edited_sequence_never_meets_the_draft_model(drafted, monkeypatch):
    monkeypatch.setattr(drafted.backend.drafter(), "forward", None)
    assert len(drafted.generate("abc", 9, edits=[glassgpt.Edit("residual", 0, add=1.0)], **GREEDY).ids) == 9


def test_a_failed_calibration_is_one_warning(load_drafted, alone, monkeypatch):
    lm = load_drafted()

    def fail():
        raise OSError("No space left on device")

    monkeypatch.setattr(lm.backend, "calibrate", fail)
    with pytest.warns(GlassGPTWarning, match="No space left") as caught:
        assert [lm.generate("abc", 9, seed=1) for _ in range(2)] == [alone("abc", 9, seed=1)] * 2
    assert len(caught) == 1


def test_others_go_on_during_calibration(load_drafted, alone, monkeypatch):
    lm, texts = load_drafted(), []
    calibrate = lm.backend.calibrate

    def beside_another():
        other = threading.Thread(target=lambda: texts.append(lm.generate("xyz", 9, **GREEDY)))
        other.start()
        other.join()
        calibrate()

    monkeypatch.setattr(lm.backend, "calibrate", beside_another)
    lm.predict("abc")
    assert not lm.backend.drafter()
    assert lm.generate("abc", 30, **GREEDY) == alone("abc", 30, **GREEDY)
    assert texts == [alone("xyz", 9, **GREEDY)] and lm.backend.drafter()
