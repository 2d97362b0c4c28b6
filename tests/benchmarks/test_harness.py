"""The benchmark's arithmetic and its rules of fairness. Nothing here is timed."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import character_tokenizer

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from harness import quality, race, report, results
from harness.corpus import Corpus
from harness.engines import GREEDY, Glassgpt
from harness.rows import ROWS

from glassgpt.errors import GlassGPTError


@pytest.fixture
def corpus(tmp_path):
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghijklmnop"), 3)) for _ in range(300)]
    path = tmp_path / "text.txt"
    path.write_text(" ".join(" ".join(random.choice(words, random.integers(3, 30))) + "." for _ in range(200)))
    return Corpus([path], character_tokenizer())


def test_nothing_is_dealt_twice(corpus):
    assert len({tuple(corpus.passage(16)[:2]) for _ in range(200)}) == 200
    assert len({*corpus.sentences(90), *corpus.sentences(90)}) == 180


def test_late_rounds_share_only_what_they_say(corpus):
    first, second = (ROWS["at-4000"].task(corpus, heat=False).call[1] for _ in range(2))
    shared = ROWS["at-4000"].shared
    assert len(first) == len(second) == 4000 and first[:shared] == second[:shared]
    assert first[shared : shared + 2] != second[shared : shared + 2]


def test_quality_figures_agree_with_torch():
    torch.manual_seed(0)
    truth = torch.randn(50, 30, dtype=torch.float64)
    logits, targets = truth + 0.3 * torch.randn_like(truth) - 100, torch.randint(30, (50,))
    figures = quality.divergence(zip(truth.numpy(), logits.numpy(), strict=True), targets.tolist())
    p, q = (torch.distributions.Categorical(logits=rows) for rows in (truth, logits))
    before, after = (torch.nn.functional.cross_entropy(rows, targets).exp() for rows in (truth, logits))
    expected = {
        "kl": torch.distributions.kl_divergence(p, q).mean(),
        "same": (p.mode == q.mode).double().mean(),
        "perplexity_change": after / before - 1,
        "largest_error": (p.logits - q.logits).abs().max(),
        "tokens": 50,
    }
    assert figures == pytest.approx({name: float(value) for name, value in expected.items()})


def run(model="gpt2", rows=None, **changes):
    sizes = {"parameters": 100e6, "file_bytes": 400e6, "context": 1024}
    return {"model": model, "vnni": False, "avx2": False, "rows": rows or {}, **sizes, **changes}


def lines(saved):
    return {(row, engine): tuple(rest) for row, engine, *rest in report.verdicts(saved)}


def test_the_fastest_of_each_group_goes_on_from_a_heat():
    heat = {"llama-f16": 100, "llama-q8": 200, "llama-q4": 900, "ct2-f32": 80, "ov-f16": 60, "ov-int8": 140}
    assert race.leaders(heat, 1) == ["llama-f16", "llama-q8"]
    assert race.leaders(heat, 0.75) == ["llama-f16", "llama-q8", "ct2-f32"]
    assert list(race.drop_losers({"exact": [1, 1], "llama-f16": [90, 95], "ct2-f32": [70, 99]})) == ["exact", "ct2-f32"]


def test_a_ratio_is_the_median_of_paired_rounds_against_the_best_peer_of_its_group():
    rates = {
        "exact": [100, 200, 300, 400, 500, 600],  # the ratio of the medians would be 3.5
        "llama-f16": [100, 100, 100, 100, 250, 300],
        "llama-q8": [200] * 6,
        "int8": [410] * 6,
    }
    found = lines(run(rows={"decode": {"rates": rates}}))
    row = "decode, default sampling"
    assert found[row, "exact"] == ("2.00× (1.00–4.00, 6 rounds) llama.cpp F16", "2.5× the faithful peer", "**missed**")
    assert found[row, "int8"] == ("2.05× (2.05–2.05, 6 rounds) llama.cpp Q8_0", "2× any peer", "met")
    assert lines(run("HuggingFaceTB/SmolLM2-135M", {"decode": {"rates": rates}}))[row, "exact"][2] == "met"


def test_five_rounds_get_no_verdict():
    rows = {"prefill": {"rates": {"exact": [9] * 5, "ct2-f32": [1] * 5}}}
    assert lines(run(rows=rows))["prefill 512", "exact"][2] == "too few rounds"


def test_no_target_is_blank_or_scaled():
    plain = lines(run())
    assert all(target and result == "not run" for _, target, result in plain.values())
    assert lines(run(avx2=True)) == plain
    assert (plain["peak memory", "exact"][1], plain["peak memory", "int8"][1]) == ("775 MB", "400 MB")
    assert lines(run(vnni=True))["16 at once", "int8"][1] == "4× any peer" != plain["16 at once", "int8"][1]
    assert lines(run(context=8192)).keys() - plain.keys() == {("decode at 4,000", name) for name in ("exact", "int8")}


@pytest.mark.parametrize(
    ("ours", "theirs", "result"), [(9e-4, 1e-5, "met"), (3e-3, 2e-3, "met"), (3e-3, 1e-3, "**missed**")]
)
def test_exact_is_judged_against_float64_or_transformers_own_error(ours, theirs, result):
    same = {"kl": 0, "same": 1, "perplexity_change": 0, "same_greedy_texts": 4, "greedy_texts": 4}
    rows = {"quality": {"exact": same | {"largest_error": ours}, "hf-f32": same | {"largest_error": theirs}}}
    assert lines(run(rows=rows))["quality", "exact"][2] == result


def test_glassgpt_starts_each_turn_cold(tiny_folder):
    engine, prompt = Glassgpt(tiny_folder, "exact", 1), list(range(40))
    for _ in range(2):
        before = engine.lm.scheduler.tokens_read
        engine.generate([prompt], 1, GREEDY)
        assert engine.lm.scheduler.tokens_read - before == len(prompt)


def test_a_results_file_is_never_added_to(tmp_path):
    with pytest.raises(GlassGPTError, match="holds one run"):
        results.begin(SimpleNamespace(results=tmp_path))
