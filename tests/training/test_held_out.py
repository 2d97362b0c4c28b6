"""Held-out data is never trained on, and stays the same for the life of a run."""

import json
import random
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.training import held_out
from glassgpt.training.folder import RunFolder
from glassgpt.training.held_out import Spliced, split
from glassgpt.training.tokens import Tokens

pytestmark = pytest.mark.filterwarnings("ignore::glassgpt.errors.GlassGPTWarning")


def noise(letters, length, seed=0):
    return "".join(random.Random(seed).choices(letters, k=length))


def as_text(ids):
    return Tokens("text", np.asarray(ids, "<u2"), np.array([[0, len(ids), 0]]), np.zeros(0, bool))


def learned(tokens, parts):
    spliced = Spliced(tokens.ids, parts.learned)
    return spliced[np.arange(len(spliced))].tolist()


def letters(result, rows):
    return set(RunFolder(result.out).read_state().about.tokenizer.decode(token for row in rows for token in row))


def test_the_last_tenth_is_held_out_up_to_a_cap(monkeypatch):
    tokens = as_text(range(1000))
    assert (learned(tokens, split(tokens)), split(tokens).held_out.ids.tolist()) == ([*range(900)], [*range(900, 1000)])
    monkeypatch.setattr(held_out, "MOST_HELD_OUT_TOKENS", 30)
    assert len(split(tokens).held_out.ids) == 30
    assert learned(tokens, split(tokens, as_text([2000, 2001]))) == [*range(1000)]


@given(st.integers(0, 900), st.integers(127, 600))
def test_a_held_out_passage_is_cut_out_wherever_it_lies(start, length):
    tokens, passage = as_text(range(1500)), range(start, start + length)
    kept = learned(tokens, split(tokens, as_text([2000, *passage, 2001])))
    assert not set(kept) & set(passage)
    assert kept == sorted(set(kept)) and len(kept) > 1500 - length - 2 * held_out.STRETCH


@pytest.mark.parametrize("way", ["in the folder", "a folder", "a copy", "a link", "part of a file"])
def test_what_val_holds_is_not_trained_on(train, tmp_path, trained_on, way):
    data = tmp_path / "data"
    (data / "dev").mkdir(parents=True)
    secret, val = noise("uvw", 300), tmp_path / "dev.txt"
    (data / "a.txt").write_text(noise("abc", 400) + secret * (way == "part of a file") + noise("abc", 400, 1))
    if way in ("in the folder", "a folder"):
        val = data / "dev" / "dev.txt"
    val.write_text(secret)
    if way == "a copy":
        shutil.copy(val, data)
    if way == "a link":
        (data / "b.txt").symlink_to(val)
    result = train(files=data, val=val.parent if way == "a folder" else val, steps=3, batch_size=40)
    assert (letters(result, trained_on), result.held_out_tokens) == (set("abc"), 299)


@pytest.mark.parametrize("row", [lambda text: {"text": text}, lambda text: {"prompt": text, "completion": "a"}])
def test_rows_that_are_also_held_out_are_left_out_and_counted(train, trained_on, row):
    own, shared = ([row(noise(letters, 9, seed)) for seed in range(20)] for letters in ("abc", "uvw"))
    mixed = random.Random(0).sample(own + shared, 40)
    with pytest.warns(UserWarning, match="left out of training because they repeat held-out data"):
        result = train(files=mixed, val=shared, steps=2, batch_size=20)
    assert not letters(result, trained_on) & set("uvw")
    result = train("own tenth", [*shared[:2], *own[:16], *shared[:2]], steps=2, batch_size=20)
    assert not letters(result, trained_on[-40:]) & set("uvw")


def test_val_that_is_all_of_the_data_is_refused(train, text):
    with pytest.raises(GlassGPTError, match="every training file is also in `val`"):
        train(val=text)


def test_data_that_only_repeats_itself_still_trains_and_says_so(train):
    with pytest.warns(UserWarning, match="the held-out loss says nothing about new text"):
        assert train(files=[{"prompt": "a", "completion": "b"}] * 20, steps=1).finished


def test_a_shortened_corpus_does_not_let_overfit_weights_replace_the_best(train, tmp_path, log):
    path = tmp_path / "noise.txt"
    path.write_text(noise("abcdefgh", 200))
    first = train(files=path, steps=80, width=32, dropout=0)
    best = (first.out / "model.safetensors").read_bytes()
    assert log(first, "held_out_loss")[-1]["held_out_loss"] > first.loss + 0.2
    path.write_text(noise("abcdefgh", 200)[:150])
    again = train(files=path, steps=82, width=32, dropout=0, resume=True)
    assert (again.loss, (first.out / "model.safetensors").read_bytes()) == (pytest.approx(first.loss), best)
    assert len(list(first.out.glob("training/tokens/*.ids"))) == 1


def test_a_lengthened_corpus_does_not_train_on_what_was_held_out(train, tmp_path, trained_on):
    path = tmp_path / "a.txt"
    path.write_text(noise("abc", 1800) + noise("uvw", 200))
    train(files=path, steps=1, batch_size=200)
    path.write_text(path.read_text() + noise("abc", 1000, 1))
    result = train(files=path, steps=3, batch_size=200, resume=True)
    assert (letters(result, trained_on), result.held_out_tokens) == (set("abc"), 199)


def test_val_cannot_change_in_a_run(train, text, tmp_path):
    (tmp_path / "seen.txt").write_text(text.read_text(encoding="utf-8")[:200], encoding="utf-8")
    train(steps=1)
    with pytest.raises(GlassGPTError, match="`val` is not what this run has held out"):
        train(resume=True, val=tmp_path / "seen.txt")


def test_a_run_of_format_1_goes_on_holding_out_the_end_of_its_old_corpus(tmp_path, request):
    out = shutil.copytree(request.path.with_name("run-v1"), tmp_path / "run")
    old, stem = np.random.default_rng(0).integers(5, size=200).astype("<u2"), out / "training/tokens" / ("0" * 16)
    stem.parent.mkdir(exist_ok=True)
    old.tofile(stem.with_suffix(".ids"))
    stem.with_suffix(".rows").touch()
    facts = {"dtype": "<u2", "count": 200, "examples": 0, "highest": 4, "template": None}
    stem.with_suffix(".json").write_text(json.dumps(facts))
    (tmp_path / "a.txt").write_text(noise("abc ", 500))
    glassgpt.train(tmp_path / "a.txt", out, resume=True, device="cpu")
    assert RunFolder(out).read_state().held_out.ids.tolist() == old[180:].tolist()
