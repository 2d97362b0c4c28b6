"""The benchmark's arithmetic and its rules of fairness. Nothing here is timed."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import character_tokenizer

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from harness import quality, race, report
from harness.corpus import Corpus
from harness.engines import windows
from harness.rows import ROWS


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


def test_the_peers_batch_of_sentences_is_worth_its_share_of_all_the_batches(corpus):
    ours, theirs, padding = ROWS["sentences"].tasks(corpus, 96)
    sentences = ours.call[1]
    widths = [max(map(len, sentences[at : at + 32])) - 1 for at in (0, 32, 64)]
    assert ours.tokens == sum(len(sentence) - 1 for sentence in sentences)
    assert theirs.tokens / ours.tokens == pytest.approx(sorted(widths)[1] / sum(widths))
    assert padding == pytest.approx(1 - ours.tokens / (32 * sum(widths)))


def test_peers_score_each_token_once_with_a_full_window():
    pieces = list(windows(list(range(2200))))
    assert [target for _, targets in pieces for target in targets] == list(range(1, 2200))
    assert all(len(tokens) == 1024 and tokens[-1] + 1 == targets[-1] for tokens, targets in pieces)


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


def test_each_precision_is_judged_against_its_own_best_peer():
    heat = {"exact": 1, "int8": 1, "llama-f16": 100, "llama-q8": 200, "llama-q4": 900, "ct2-f32": 80, "hf-bf16": 140}
    assert race.qualifiers(heat, 0.75) == ["exact", "int8", "llama-f16", "llama-q8", "ct2-f32"]

    rates = {name: [rate] for name, rate in heat.items()} | {"exact": [1, 210, 999], "int8": [398]}
    assert list(report.targets({"avx2": False, "rows": {"decode": {"rates": rates, "heat": heat}}})) == [
        ("decode, default sampling", "exact", "2.10× llama.cpp F16", "2× the faithful peer", "met"),
        ("decode, default sampling", "int8", "1.99× llama.cpp Q8_0", "2× any peer", "**missed**"),
    ]
