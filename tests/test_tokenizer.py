import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import character_tokenizer

from glassgpt import GlassGPTError
from glassgpt.tokenizer import Tokenizer


@pytest.mark.parametrize(("text", "ids"), [("y is ?", [88, 318, 5633]), ("a<|endoftext|>", [64, 50256]), ("", [])])
def test_known_ids(gpt2, text, ids):
    assert gpt2.tokenizer.encode(text) == ids
    assert gpt2.tokenizer.decode(ids) == text


@given(st.text())
def test_any_text_comes_back(gpt2, text):
    assert gpt2.tokenizer.decode(gpt2.tokenizer.encode(text)) == text


@given(st.lists(st.integers(0, 50256) | st.integers(90, 260)))
def test_decoding_equals_the_librarys(gpt2, ids):
    assert gpt2.tokenizer.decode(ids) == gpt2.tokenizer.inner.decode(ids, skip_special_tokens=False)


def test_what_cannot_be_encoded_or_decoded_is_named(gpt2):
    with pytest.raises(GlassGPTError, match="character 1 of the text"):
        gpt2.tokenizer.encode("a\ud800")
    with pytest.raises(GlassGPTError, match="50257"):
        gpt2.tokenizer.decode([50257])
    with pytest.raises(GlassGPTError, match="'ü'"):
        character_tokenizer().encode("Glück")
    with pytest.raises(GlassGPTError, match="'<'"):
        Tokenizer.from_characters("endoftx").encode("<|endoftext|>")


def test_characters():
    tokenizer = character_tokenizer()
    ids = tokenizer.encode("a é\n<|endoftext|>")
    assert (len(ids), ids[-1], tokenizer.decode(ids)) == (5, tokenizer.start_id, "a é\n<|endoftext|>")
