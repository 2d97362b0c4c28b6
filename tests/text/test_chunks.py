from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from styles import STYLES, styled
from support import character_tokenizer

from glassgpt import GlassGPTError
from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.text.chunks import PIECE, REACH, encode_pieces, locate_pieces, split_text
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

BITS = ["the", "cat", " ", "  ", "\n", "'s", "'", ".", ",", "!", "7", "123", "é", "aaa", END_OF_TEXT]
WIDE = [*BITS, "\t", "\xa0", "\x1c", "\x85", "\u3000", "_", '"', ";", "²", "日本", "。", "，", "😀", "e\u0301", "<|"]


@cache
def named(name):
    return read_tokenizer("gpt2") if name == "real gpt2" else styled(name)


def check(tokenizer, text, size, step):
    pieces = list(split_text([text[i : i + step] for i in range(0, len(text), step)], tokenizer, size))
    assert "".join(pieces) == text
    ids = [i for number, piece in enumerate(pieces) for i in tokenizer.encode(piece, follows=number > 0)]
    assert ids == tokenizer.inner.encode(text, add_special_tokens=False).ids
    return pieces


def texts(bits):
    return st.lists(st.sampled_from(bits), min_size=10).map(lambda parts: "".join(parts) + "!" * 2 * REACH)


@pytest.mark.parametrize("name", [*STYLES, "real gpt2"])
@given(texts(WIDE), st.integers(1, 9), st.integers(1, 40))
def test_pieces_have_the_ids_of_the_whole(name, text, size, step):
    check(named(name), text, size, step)


@given(texts(BITS), st.integers(1, 4), st.integers(1, 40))
def test_characters_too(text, size, step):
    check(character_tokenizer(), text, size, step)


@pytest.mark.parametrize("name", [*STYLES, "real gpt2"])
@pytest.mark.parametrize("unit", ["A short line.\n", "没有空格的句子。", "没有标点的句子", "1234567", "aaaaaaaaaaa"])
def test_pieces_stay_small(name, unit):
    assert max(map(len, check(named(name), unit * 500, 301, 333))) <= 301 + 2 * REACH


def test_characters_need_no_spaces():
    assert max(map(len, check(character_tokenizer(), "ACGT" * 500, 100, 333)[:-1])) == 100


def test_an_added_token_is_never_cut():
    inner = tokenizers.Tokenizer.from_str(styled("gpt2").inner.to_str())
    inner.add_tokens(["New York"])
    assert len(check(Tokenizer(inner), "New York, " * 80, 1, 5)) > 20


@pytest.mark.parametrize("style", ["pythia", "sentencepiece"])
def test_a_long_text_is_encoded_and_located_in_pieces(style):
    tokenizer, text = styled(style), "The cafe\u0301 slept. " * (PIECE // 10)
    first, second = locate_pieces([text], tokenizer)
    assert [first.ids, second.ids] == list(encode_pieces([text], tokenizer))
    assert first.ids + second.ids == tokenizer.encode(text)
    assert first.sizes.sum() + second.sizes.sum() == len(text.encode())
    with pytest.raises(GlassGPTError, match=f"character {len(text)} of the text"):
        list(encode_pieces([text + "\ud800"], tokenizer))
