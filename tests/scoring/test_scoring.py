import math
import re
from itertools import count, islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import character_tokenizer, random_module, tiny_model

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.scoring.scorer import cut_windows
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

TEXT = "  It's a naïve  日本語 test,\n\nunbelievably 😀 long.<|endoftext|>Next one \n"


def plain_rows(module, ids):
    with torch.no_grad():
        return module(torch.tensor([ids]))[0].double().log_softmax(-1).numpy()


@pytest.fixture(scope="module")
def bpe():
    """A small random model with GPT-2's vocabulary, loaded and as a module."""
    module = random_module(vocab_size=50257)
    return glassgpt.load(module, tokenizer=read_tokenizer("gpt2")), module


@pytest.fixture(scope="module")
def narrow():
    return tiny_model(context_length=4), random_module(context_length=4)


@pytest.mark.parametrize("bos", [False, True])
def test_every_column_matches_the_plain_model(tiny, bos):
    text = "Hello there, world!"
    score, ids = tiny.score(text, bos=bos), tiny.encode(text)
    read = [tiny.tokenizer.start_id] * bos + ids
    rows, targets, scored = plain_rows(random_module(), read[:-1]), read[1:], slice(not bos, None)
    expected = rows[range(len(targets)), targets]
    assert score.ids == ids and score.text == text and score.tokens == list(text)
    assert score.logprobs[scored] == pytest.approx(expected, abs=1e-4)
    assert score.surprisals[scored] == pytest.approx(-expected / math.log(2), abs=1e-4)
    assert score.ranks[scored].tolist() == (1 + (rows > expected[:, None]).sum(1)).tolist()
    assert score.entropies[scored] == pytest.approx(-(np.exp(rows) * rows).sum(1) / math.log(2), abs=1e-4)
    assert score.perplexity == pytest.approx(math.exp(-expected.mean()), rel=1e-4)
    assert score.bits_per_byte == pytest.approx(-expected.mean() / math.log(2), rel=1e-4)


def test_a_first_token_has_no_value(bpe):
    score = bpe[0].score("Hello")
    values = [*score.logprobs, *score.entropies, score.perplexity, score.bits_per_byte, score.words[0].surprisal]
    assert score.ids == [15496] and np.isnan([*values, score.words[0].surprisal_corrected]).all()
    assert bpe[0].score("Hello", bos=True).logprobs[0] < 0


@pytest.mark.parametrize("bos", [False, True])
def test_an_empty_text_has_no_tokens(tiny, bos):
    score = tiny.score("", bos=bos)
    assert (score.ids, score.words, score.offsets.shape, len(score.logprobs)) == ([], [], (0, 2), 0)
    assert math.isnan(score.perplexity)


@pytest.mark.parametrize(
    ("stride", "starts"),  # of the window that scores each of targets 1 to 10
    [
        (1, [0, 0, 0, 0, 1, 2, 3, 4, 5, 6]),
        (2, [0, 0, 0, 0, 2, 2, 4, 4, 6, 6]),
        (None, [0, 0, 0, 0, 2, 2, 4, 4, 6, 6]),
        (3, [0, 0, 0, 0, 3, 3, 3, 6, 6, 6]),
        (4, [0, 0, 0, 0, 4, 4, 4, 4, 8, 8]),
    ],
)
def test_the_window_rule(narrow, stride, starts):
    (lm, module), ids = narrow, list(range(20, 31))
    expected = [plain_rows(module, ids[start:i])[-1, ids[i]] for i, start in enumerate(starts, 1)]
    assert lm.score(ids, stride=stride).logprobs[1:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_a_uniform_models_perplexity_is_its_vocabulary_size(stride):
    module = random_module(context_length=4)
    torch.nn.init.zeros_(module.out_head.weight)
    score = glassgpt.load(module, tokenizer=character_tokenizer()).score(list(range(11)), stride=stride)
    assert score.totals.tokens == 10 and score.perplexity == pytest.approx(module.cfg.vocab_size)


@given(st.lists(st.integers(0, 20), max_size=6), st.integers(1, 9), st.integers(1, 9))
def test_windows_cover_each_target_once_however_the_ids_arrive(sizes, context, stride):
    numbers, stride = count(), min(stride, context)
    pieces = [list(islice(numbers, size)) for size in sizes]
    windows = list(cut_windows(pieces, context, stride))
    assert windows == list(cut_windows([list(range(sum(sizes)))], context, stride))
    assert [target for window in windows for target in window.targets] == list(range(1, sum(sizes)))
    assert all(w.tokens == list(range(sum(sizes)))[i * stride :][: context + 1] for i, w in enumerate(windows))
    assert [window.last for window in windows] == [False] * (len(windows) - 1) + [True]


def test_a_score_does_not_depend_on_what_follows(narrow):
    lm, text = narrow[0], "a b c d e f g"
    whole = [word.surprisal_corrected for word in lm.score(text, stride=4).words]
    for n in range(1, 7):
        found = [word.surprisal_corrected for word in lm.score(text[: 2 * n - 1], stride=4).words]
        assert found == pytest.approx(whole[:n], abs=1e-4, nan_ok=True)


def test_a_batch_gives_what_each_text_gives_alone(tiny):
    texts = ["", "a", "The same start, one way", "The same start, another", "Long. " * 40, [5, 6], "x" * 64, "y" * 65]
    for text, score in zip(texts, tiny.score_batch(iter(texts)), strict=True):
        alone = tiny.score(text)
        assert score.ids == alone.ids == tiny.encode(text)
        assert score.logprobs == pytest.approx(alone.logprobs, abs=1e-4, nan_ok=True)


def test_offsets_are_the_tokenizers(bpe):
    lm = bpe[0]
    assert list(map(tuple, lm.score(TEXT).offsets.tolist())) == lm.tokenizer.inner.encode(TEXT).offsets


def test_words_are_what_white_space_separates(bpe):
    matches = re.finditer(r"\S+", TEXT.replace("<|endoftext|>", " " * 13))
    assert [(w.text, w.start, w.end) for w in bpe[0].score(TEXT).words] == [(m[0], *m.span()) for m in matches]


def test_word_surprisal_and_its_correction(bpe):
    (lm, module), words = bpe, ["Unbelievably", " the", " naïve", "\n\nmarmoset", " slept."]
    vocabulary = lm.tokenizer.inner.get_vocab()
    breaks = [i for token, i in vocabulary.items() if token[0] == "Ġ" or i == 50256]
    ids = [50256, *lm.encode("".join(words))]
    rows = np.exp(plain_rows(module, ids))
    at_break = rows[:, breaks].sum(1)
    at_break[ids.index(198) - 1] += rows[ids.index(198) - 1, 198]  # the new line that the text has
    ends = [0, *(len(lm.encode("".join(words[: i + 1]))) for i in range(len(words)))]
    found = lm.score("".join(words), bos=True).words
    for word, (first, stop) in zip(found, pairwise(ends), strict=True):
        chance = math.prod(rows[i, ids[i + 1]] for i in range(first, stop))
        given_start = at_break[first] if first else 1 - at_break[0]
        assert word.surprisal == pytest.approx(-math.log2(chance), abs=1e-3)
        corrected = chance * at_break[stop] / given_start
        assert word.surprisal_corrected == pytest.approx(-math.log2(corrected), abs=1e-3)


def test_corrected_words_are_a_distribution_and_plain_ones_are_not():
    module = random_module(vocab_size=2)
    lm = glassgpt.load(module, tokenizer=Tokenizer.from_characters(["a", END_OF_TEXT]))
    words = [score.words[0] for score in lm.score_batch(["a" * length for length in range(1, 60)], bos=True)]
    assert sum(2**-word.surprisal_corrected for word in words) == pytest.approx(1, abs=1e-3)
    assert sum(2**-word.surprisal for word in words) != pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("bos", [False, True])
def test_parts_add_up_to_the_whole(bpe, bos):
    lm, text = bpe[0], TEXT * 6 + "z7" * 100 + " end"
    whole, parts = lm.score(text, bos=bos), list(lm.scorer.score([[lm.encode(text)]], bos, in_parts=True))
    assert len(parts) > 3 and [part.last for part in parts] == [False] * (len(parts) - 1) + [True]
    assert np.concatenate([part.offsets for part in parts]).tolist() == whole.offsets.tolist()
    words = [word for part in parts for word in part.words]
    assert [(w.text, w.start) for w in words] == [(w.text, w.start) for w in whole.words]
    corrected = [word.surprisal_corrected for word in whole.words]
    assert [word.surprisal_corrected for word in words] == pytest.approx(corrected, abs=1e-3, nan_ok=True)
    assert np.isfinite(corrected[1:]).all()


def test_an_endless_text_is_scored_as_it_comes(tiny):
    piece, sent = tiny.encode("and on " * 10), count()
    parts = tiny.scorer.score([(piece for _ in sent)], in_parts=True)
    assert all(len(part.ids) <= 65 for part in islice(parts, 20)) and next(sent) < 20 + 8 * tiny.backend.slots
    parts.close()


def test_continuations(narrow):
    lm, module = narrow
    long, empty, cut = lm.scorer.continuations([([1, 2], [3, 4, 5, 6, 7, 8]), ([], [9]), ([1, 2, 3, 4, 5, 6], [7, 8])])
    assert long.logprob == pytest.approx(lm.score([2, 3, 4, 5, 6, 7, 8]).totals.logprob, abs=1e-4)
    assert empty.logprob == pytest.approx(plain_rows(module, [lm.tokenizer.start_id])[0, 9], abs=1e-4)
    assert cut.logprob == pytest.approx(plain_rows(module, [4, 5, 6, 7])[[2, 3], [7, 8]].sum(), abs=1e-4)
    best = lm.generate([1, 2], 2, temperature=0, ignore_eos=True).ids
    wrong = [best[0], (best[1] + 1) % 50]
    assert [one.greedy for one in lm.scorer.continuations([([1, 2], best), ([1, 2], wrong)])] == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.score("ab", stride=0), "stride must be a whole number from 1 to 64"),
        (lambda lm: lm.score("ab", stride=65), "stride must be"),
        (lambda lm: lm.score([1, -1]), "a token id must be"),
        (lambda lm: lm.score([1, 2**63]), "a token id must be"),
        (lambda lm: lm.score("añb"), "never seen the character 'ñ'"),
        (lambda lm: lm.score_batch("ab"), "a list of texts"),
    ],
)
def test_bad_input(tiny, call, message):
    with pytest.raises(GlassGPTError, match=message):
        call(tiny)


def test_gpt2_matches_transformers(gpt2):
    from transformers import GPT2LMHeadModel

    score, reference = gpt2.score(TEXT.replace("\n", ""), bos=True), GPT2LMHeadModel.from_pretrained("gpt2")
    rows = plain_rows(lambda ids: reference(ids).logits, [50256, *score.ids])
    assert score.logprobs == pytest.approx(rows[range(len(score.ids)), score.ids], abs=1e-3)
    assert score.break_logprobs == pytest.approx(np.log(np.exp(rows[:, score.breaks.mask]).sum(1)), abs=1e-3)
