import math
import re
from functools import cache
from itertools import count, islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain_model import log_softmax, plain_logprobs
from styles import STYLES, styled
from support import character_tokenizer, random_module, tiny_model

import glassgpt
from glassgpt import GlassGPTError, GlassGPTWarning
from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.edits import Edit
from glassgpt.scoring import scorer
from glassgpt.scoring.windows import Windowing
from glassgpt.text.inputs import Text
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

TEXT = "  It's a naïve  日本語 test,\n\nunbelievably 😀 long.<|endoftext|>Next one \n"


@pytest.fixture(scope="module")
def bpe():
    """A small random model with GPT-2's vocabulary."""
    return tiny_model(tokenizer=read_tokenizer("gpt2"))


@cache
def styled_model(style):
    return tiny_model(tokenizer=styled(style))


@pytest.fixture(scope="module")
def narrow():
    return tiny_model(context_length=4)


@pytest.mark.parametrize("bos", [False, True])
def test_every_column_matches_the_plain_model(tiny, bos):
    text = "Hello there, world!"
    score, ids = tiny.score(text, bos=bos), tiny.encode(text)
    read = [tiny.tokenizer.start_id] * bos + ids
    rows, targets, scored = plain_logprobs(tiny, read[:-1]), read[1:], slice(not bos, None)
    expected = rows[range(len(targets)), targets]
    assert score.ids == ids and score.text == text and score.tokens == list(text)
    assert score.logprobs[scored] == pytest.approx(expected, abs=1e-4)
    assert score.surprisals[scored] == pytest.approx(-expected / math.log(2), abs=1e-4)
    assert score.ranks[scored].tolist() == (1 + (rows > expected[:, None]).sum(1)).tolist()
    assert score.entropies[scored] == pytest.approx(-(np.exp(rows) * rows).sum(1) / math.log(2), abs=1e-4)
    assert score.perplexity == pytest.approx(math.exp(-expected.mean()), rel=1e-4)
    assert score.bits_per_byte == pytest.approx(-expected.mean() / math.log(2), rel=1e-4)


def test_a_first_token_has_no_value(bpe):
    score = bpe.score("Hello")
    values = [*score.logprobs, *score.entropies, score.perplexity, score.bits_per_byte, score.words[0].surprisal]
    assert score.ids == [15496] and np.isnan([*values, score.words[0].surprisal_corrected]).all()
    assert bpe.score("Hello", bos=True).logprobs[0] < 0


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
    lm, ids = narrow, list(range(20, 31))
    expected = [plain_logprobs(lm, ids[start:i])[-1, ids[i]] for i, start in enumerate(starts, 1)]
    assert lm.score(ids, stride=stride).logprobs[1:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_a_uniform_models_perplexity_is_its_vocabulary_size(stride):
    import torch

    module = random_module(context_length=4)
    torch.nn.init.zeros_(module.out_head.weight)
    score = glassgpt.load(module, tokenizer=character_tokenizer()).score(list(range(11)), stride=stride)
    assert score.totals.tokens == 10 and score.perplexity == pytest.approx(module.cfg.vocab_size)


@given(st.lists(st.integers(0, 20), max_size=6), st.integers(1, 9), st.integers(1, 9))
def test_windows_cover_each_target_once_however_the_ids_arrive(sizes, context, stride):
    numbers, stride = count(), min(stride, context)
    pieces = [list(islice(numbers, size)) for size in sizes]
    windows = list(Windowing(context, stride).cut(pieces))
    assert windows == list(Windowing(context, stride).cut([list(range(sum(sizes)))]))
    assert [target for window in windows for target in window.targets] == list(range(1, sum(sizes)))
    assert all(w.tokens == list(range(sum(sizes)))[i * stride :][: context + 1] for i, w in enumerate(windows))
    assert [window.last for window in windows] == [False] * (len(windows) - 1) + [True]


def test_a_score_does_not_depend_on_what_follows(narrow):
    lm, text = narrow, "a b c d e f g"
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
    lm = bpe
    assert list(map(tuple, lm.score(TEXT).offsets.tolist())) == lm.tokenizer.inner.encode(TEXT).offsets


def test_words_are_what_white_space_separates(bpe):
    matches = re.finditer(r"\S+", TEXT.replace("<|endoftext|>", " " * 13))
    assert [(w.text, w.start, w.end) for w in bpe.score(TEXT).words] == [(m[0], *m.span()) for m in matches]


def test_word_surprisal_and_its_correction(bpe):
    lm, words = bpe, ["Unbelievably", " the", " naïve", "\n\nmarmoset", " slept."]
    vocabulary = lm.tokenizer.inner.get_vocab()
    breaks = [i for token, i in vocabulary.items() if token[0] == "Ġ" or i == 50256]
    ids = [50256, *lm.encode("".join(words))]
    rows = np.exp(plain_logprobs(lm, ids))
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
    lm = tiny_model(tokenizer=Tokenizer.from_characters(["a", END_OF_TEXT]))
    words = [score.words[0] for score in lm.score_batch(["a" * length for length in range(1, 60)], bos=True)]
    assert sum(2**-word.surprisal_corrected for word in words) == pytest.approx(1, abs=1e-3)
    assert sum(2**-word.surprisal for word in words) != pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("style", ["gpt2", "pythia", "qwen", "sentencepiece"])
def test_parts_add_up_to_the_whole(monkeypatch, style, bos):
    monkeypatch.setattr(scorer, "PART", 23)
    lm, text = styled_model(style), TEXT * 4 + "z7" * 100 + " end.\nOf it" * 50
    whole, parts = lm.score(text, bos=bos), list(lm.score_each([text], bos, parts="words"))
    assert len(parts) > 3 and [part.last for part in parts] == [False] * (len(parts) - 1) + [True]
    assert np.concatenate([part.offsets for part in parts]).tolist() == whole.offsets.tolist()
    words = [word for part in parts for word in part.words]
    assert [(w.text, w.start) for w in words] == [(w.text, w.start) for w in whole.words]
    corrected = [word.surprisal_corrected for word in whole.words]
    assert [word.surprisal_corrected for word in words] == pytest.approx(corrected, abs=1e-3, nan_ok=True)
    assert np.isfinite(corrected[1:]).all()


@pytest.mark.parametrize(("unit", "parts"), [("and on ", "words"), ("没有空格的句子。", "tokens"), ("没有", "tokens")])
def test_an_endless_text_is_scored_as_it_comes(monkeypatch, unit, parts):
    monkeypatch.setattr(scorer, "PART", 100)
    lm, sent = styled_model("qwen"), count()
    found = lm.score_each([Text(unit * 100 for _ in sent)], parts=parts)
    assert all(len(part.text) < 250 for part in islice(found, 5)) and next(sent) < 20 + 8 * lm.backend.slots
    found.close()


@pytest.mark.parametrize("style", STYLES)
def test_every_tokenizer_is_measured_on_the_input(style):
    lm, text = styled_model(style), "The owl slept.\nA  cafe\u0301,\n\n    then 123 日本<|endoftext|>More"
    score = lm.score(text, bos=True)
    assert score.text == text and score.totals.bytes == len(text.encode())
    matches = re.finditer(r"\S+", text.replace(END_OF_TEXT, " " * 13))
    assert [(w.text, w.start, w.end) for w in score.words] == [(m[0], *m.span()) for m in matches]
    assert sum(word.surprisal for word in score.words) == pytest.approx(score.totals.surprisal)
    # Each word is rated as it would be if the text ended there.
    assert score.words[1].surprisal_corrected == pytest.approx(
        lm.score("The owl", bos=True).words[1].surprisal_corrected, abs=1e-3
    )


@pytest.mark.parametrize("stride", [3, 7, 8])
def test_the_beginning_token_opens_every_window(stride):
    lm, text = styled_model("llama3"), "x y z 1 2 3 q r s t u v"
    ids, step = lm.tokenizer.inner.encode(text).ids, min(stride, 7)
    starts = [max(0, -(-(i - 8) // step) * step) for i in range(1, len(ids))]
    expected = [plain_logprobs(lm, ids[:1] + ids[1 + s : i])[-1, ids[i]] for i, s in enumerate(starts, 1)]
    for bos in (False, True):
        assert lm.score(text, bos, stride, window=8).logprobs == pytest.approx(expected, abs=1e-4)
        for begun in (ids, "<s>" + text):  # never twice
            assert lm.score(begun, bos, stride, window=8).logprobs[1:] == pytest.approx(expected, abs=1e-4)
    long = lm.tokenizer.inner.encode(text * 5).ids
    (rating,) = lm.rate([(long, [5])])
    assert rating.logprob == pytest.approx(plain_logprobs(lm, long[:1] + long[-63:])[-1, 5], abs=1e-4)
    assert rating.dropped == len(long) - 64


def test_the_default_window_is_capped_and_reported():
    assert Windowing.choose(32768) == (4096, 2048) and Windowing.choose(32768, 32768) == (32768, 16384)
    score = tiny_model(load={"context": 10}).score("A text of over ten tokens")
    assert (score.window, score.stride) == (10, 5)


@pytest.mark.parametrize("style", ["gpt2", "metaspace", "sentencepiece"])
@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.filterwarnings("ignore:the prompt is longer")
def test_a_text_after_a_prompt_is_the_end_of_the_two_together(style, repeats):
    lm, prompt, text = styled_model(style), " ".join(["She opened the"] * repeats), " door; the owl slept."
    whole = lm.score(prompt + text)
    for before in (prompt, lm.tokenizer.begin(lm.encode(prompt))):
        score = lm.score(text, prompt=before)
        assert (score.text, score.totals.bytes, score.ids) == (text, len(text), whole.ids[-len(score.ids) :])
        assert score.logprobs == pytest.approx(whole.logprobs[-len(score.ids) :], abs=1e-4)
        assert [(w.text, w.start) for w in score.words[:2]] == [("door;", 1), ("the", 7)]
        expected = [word.surprisal_corrected for word in whole.words[-4:]]
        assert [word.surprisal_corrected for word in score.words] == pytest.approx(expected, abs=1e-3)
    assert lm.score(text, prompt="").logprobs == pytest.approx(lm.score(text, bos=True).logprobs, abs=1e-4)
    assert lm.score("", prompt=prompt).ids == []


def test_a_continuation_that_merges_into_its_context_is_not_free(gpt2):
    merged, door, spaced = gpt2.rate(
        [("She opened the", "ory"), ("She opened the", " door"), ("She opened the ", "door")]
    )
    assert door.logprob == spaced.logprob == pytest.approx(-1.0008, abs=1e-3) and merged.logprob < -8
    assert gpt2.score("ory", prompt="She opened the").totals.logprob == pytest.approx(merged.logprob, abs=1e-4)


@pytest.mark.parametrize("position", [1, 6, -2])
def test_an_edit_stays_with_its_token_as_the_window_slides(narrow, position):
    import torch

    lm, module = narrow, random_module(context_length=4)
    ids, change = list(range(20, 31)), torch.linspace(-2, 2, 32)

    def edited(start, stop):
        added = torch.outer(torch.arange(start, stop) == position % len(ids), change)
        with module.trf_blocks[1].register_forward_pre_hook(lambda _, given: (given[0] + added, *given[1:])):
            return module(torch.tensor([ids[start:stop]]))[0, -1].log_softmax(-1)[ids[stop]].item()

    expected = [edited(start, i) for i, start in enumerate([0, 0, 0, 0, 2, 2, 4, 4, 6, 6], 1)]
    edit = Edit("residual", 1, positions=position, add=change)
    assert lm.score(ids, edits=[edit]).logprobs[1:] == pytest.approx(expected, abs=1e-4)
    edit = Edit("residual", 1, positions=position % len(ids), add=change)
    assert lm.score(ids[3:], prompt=ids[:3], edits=edit).logprobs == pytest.approx(expected[2:], abs=1e-4)
    assert lm.score(ids).logprobs[1:] != pytest.approx(expected, abs=1e-2)
    with pytest.raises(GlassGPTError, match=r"is ambiguous|a position must be"):  # the context is cut to four tokens
        list(lm.rate([(ids[:-1], ids[-1:])], edit))


@pytest.mark.parametrize("prompt", ["The cat", "The cat sat. " * 9])
def test_a_choice_is_edited_as_the_next_token_is(tiny, prompt):
    edit, token = Edit("residual", 1, positions=-2, add=np.linspace(-9, 9, 32)), tiny.encode("s")[0]
    expected = tiny.predict(prompt, edits=edit).probabilities[token]
    assert expected != pytest.approx(tiny.predict(prompt).probabilities[token], rel=1e-3)
    assert tiny.predict(prompt, choices=["s"], edits=edit).probabilities[0] == pytest.approx(expected, rel=1e-4)


def test_negative_positions_count_from_the_end_of_the_prompt(tiny):
    last, same = (Edit("residual", 1, positions=at, add=np.linspace(-2, 2, 32)) for at in (-1, 6))
    found = tiny.score(" sat", prompt="The cat", edits=last).logprobs
    assert found == pytest.approx(tiny.score("The cat sat", edits=same).logprobs[7:], abs=1e-4)
    assert found != pytest.approx(tiny.score(" sat", prompt="The cat").logprobs, abs=1e-2)
    assert found.sum() == pytest.approx(next(tiny.rate([("The cat", " sat")], last)).logprob, abs=1e-4)
    with pytest.raises(GlassGPTError, match="position 6 is ambiguous"):
        tiny.predict("The cat sat. " * 9, choices=["a", "b"], edits=same)


def test_the_front_of_a_prompt_that_no_window_reads_is_reported_and_cannot_be_edited(narrow):
    prompt, push = list(range(20, 29)), np.linspace(-2, 2, 32)
    with pytest.warns(GlassGPTWarning, match="first 6 tokens were cut"):
        edit = Edit("residual", 1, positions=-3, add=push)
        long, short = (narrow.score([5, 6, 7], prompt=ids, edits=edit).logprobs for ids in (prompt, prompt[6:]))
        assert long == pytest.approx(short) and long != pytest.approx(narrow.score([5, 6, 7], prompt=prompt).logprobs)
        for position, message in [(2, "position 2 is ambiguous"), (-4, "a position must be .* from -3")]:
            with pytest.raises(GlassGPTError, match=message):
                narrow.score([5], prompt=prompt, edits=Edit("residual", 1, positions=position, add=push))


def test_a_region_holds_its_own_words_whichever_others_are_asked_for(bpe):
    score = bpe.score("The horse raced\n\npast the barn fell.", bos=True)
    for name in ("surprisal", "surprisal_corrected"):
        words = [getattr(word, name) for word in score.words]
        found = [getattr(region, name) for region in score.regions([(31, 36), (17, 25), (10, 21)])]
        assert found == pytest.approx([words[6], words[3] + words[4], words[2] + words[3]])
    assert [region.shares_token for region in score.regions([(4, 9), (4, 7), (7, 9)])] == [False, True, True]


def test_an_end_token_that_is_a_word_stays_in_the_words():
    inner = styled("gpt2").inner
    lm = tiny_model(tokenizer=Tokenizer(inner, inner.encode(" owl").ids))
    assert [word.text for word in lm.score("The owl slept.", bos=True).words] == ["The", "owl", "slept."]


def test_continuations(narrow):
    lm = narrow
    long, empty, cut = lm.rate([([1, 2], [3, 4, 5, 6, 7, 8]), ([], [9]), ([1, 2, 3, 4, 5, 6], [7, 8])])
    assert long.logprob == pytest.approx(lm.score([2, 3, 4, 5, 6, 7, 8]).totals.logprob, abs=1e-4)
    assert empty.logprob == pytest.approx(plain_logprobs(lm, [lm.tokenizer.start_id])[0, 9], abs=1e-4)
    assert cut.logprob == pytest.approx(plain_logprobs(lm, [4, 5, 6, 7])[[2, 3], [7, 8]].sum(), abs=1e-4)
    best = lm.generate([1, 2], 2, temperature=0, ignore_eos=True).ids
    wrong = [best[0], (best[1] + 1) % 50]
    assert [one.greedy for one in lm.rate([([1, 2], best), ([1, 2], wrong)])] == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.score("ab", stride=0), "stride must be a whole number from 1 to 64"),
        (lambda lm: lm.score("ab", stride=65), "stride must be"),
        (lambda lm: lm.score("ab", window=65), "window must be"),
        (lambda lm: lm.score("ab", window=8, stride=9), "would skip tokens"),
        (lambda lm: lm.score([{"role": "user", "content": "a"}]), "give them as `prompt`"),
        (lambda lm: lm.score("a", prompt=[10**6]), "a token id must be"),
        (lambda lm: list(lm.rate([("a", "")])), "a choice is empty"),
        (lambda lm: list(lm.rate(("ab", "cd"))), "'ab' is not one"),
        (lambda lm: list(lm.rate([{"context": "a", "continuation": "b"}])), "takes a list of"),
        (lambda lm: lm.score("She opened the", " door"), "give a context as `prompt`"),
        (lambda lm: lm.score("ab").regions([(1, 3)]), "a span's end must be .* from 1 to 2"),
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
    import torch
    from transformers import GPT2LMHeadModel

    score, reference = gpt2.score(TEXT.replace("\n", ""), bos=True), GPT2LMHeadModel.from_pretrained("gpt2")
    rows = log_softmax(reference(torch.tensor([[50256, *score.ids]])).logits[0].detach().numpy())
    assert score.logprobs == pytest.approx(rows[range(len(score.ids)), score.ids], abs=1e-3)
    assert score.break_logprobs == pytest.approx(np.log(np.exp(rows[:, score.breaks.mask]).sum(1)), abs=1e-3)
