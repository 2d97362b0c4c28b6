import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import character_tokenizer

from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.text.chunks import split_text
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

BITS = ["the", "cat", " ", "  ", "\n", "'s", "'", ".", ",", "!", "7", "é", END_OF_TEXT]
WIDE = [*BITS, "\t", "\xa0", "\x1c", "\x85", "\u3000", "_", '"', ";", "²", "日本", "。", "，", "😀", "e\u0301", "<|"]


@pytest.fixture(scope="module")
def bpe():
    return read_tokenizer("gpt2")


def check(tokenizer, text, size, step):
    pieces = list(split_text([text[i : i + step] for i in range(0, len(text), step)], tokenizer, size))
    assert "".join(pieces) == text
    assert [i for piece in pieces for i in tokenizer.encode(piece)] == tokenizer.encode(text)
    return pieces


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WIDE), min_size=10).map("".join), st.integers(1, 4), st.integers(1, 40))
def test_pieces_have_the_ids_of_the_whole(bpe, text, size, step):
    check(bpe, text, size, step)


@given(st.lists(st.sampled_from(BITS), min_size=10).map("".join), st.integers(1, 4), st.integers(1, 40))
def test_characters_too(text, size, step):
    check(character_tokenizer(), text, size, step)


@pytest.mark.parametrize("unit", ["A short line.\n", "没有空格的句子。"])
def test_pieces_stay_small(bpe, unit):
    assert max(map(len, check(bpe, unit * 500, 100, 333))) < 130


def test_characters_need_no_spaces():
    assert max(map(len, check(character_tokenizer(), "ACGT" * 500, 100, 333))) <= 101


def test_a_tokenizer_with_no_safe_place_gets_the_whole_text(bpe):
    inner = tokenizers.Tokenizer.from_str(bpe.inner.to_str())
    inner.add_tokens(["New York"])
    assert len(check(Tokenizer(inner), "New York, New York", 1, 5)) == 1
