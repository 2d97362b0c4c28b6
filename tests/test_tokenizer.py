import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from styles import STYLES, styled
from support import character_tokenizer

from glassgpt import GlassGPTError
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer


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


@pytest.mark.parametrize("style", STYLES)
def test_offsets_and_bytes_are_the_inputs(style):
    tokenizer = styled(style)
    found = tokenizer.locate("The owl slept.")
    assert found.ids == tokenizer.encode("The owl slept.") and tokenizer.decode(found.ids) == "The owl slept."
    assert {0, 3, 7} <= set(found.offsets[:, 0].tolist()) and found.offsets[-1, 1] == found.sizes.sum() == 14
    assert tokenizer.locate_ids(found.ids).offsets[:, 1].tolist()[-2:] == found.offsets[:, 1].tolist()[-2:]


@pytest.mark.parametrize("style", STYLES)
@given(st.lists(st.sampled_from(["owl", " ", "   ", "\n ", "e\u0301", "é", "日", "😀", "7", "<s>"])).map("".join))
def test_tokens_cover_the_text(style, text):
    for follows in (False, True):
        found = styled(style).locate(text, follows)
        assert found.ids == styled(style).encode(text, follows) and found.sizes.sum() == len(text.encode())
        assert {i for start, end in found.offsets for i in range(start, end)} == set(range(len(text)))


def test_an_accent_stays_with_its_letter_and_a_space_with_its_token():
    found = styled("pythia").locate("cafe\u0301 owl")
    spans = [found.text[start:end] for start, end in found.offsets]
    assert "".join(spans) == found.text and spans[-1] == " owl" and spans[-2].endswith("e\u0301")


@pytest.mark.parametrize("style", STYLES)
def test_the_beginning_token_is_added_once_and_survives_cutting(style):
    tokenizer = styled(style)
    plain, expected = (tokenizer.inner.encode("a b c d e", add_special_tokens=add).ids for add in (False, True))
    assert tokenizer.encode("a b c d e") == plain
    assert tokenizer.begin(plain) == tokenizer.begin(expected) == expected
    kept = len(expected) - len(plain)
    assert tokenizer.fit(expected, 3) == expected[:kept] + plain[kept - 3 :]
    assert (tokenizer.fit(plain, 3), tokenizer.fit(expected, 1)) == (plain[-3:], plain[-1:])
    assert tokenizer.token_text(tokenizer.start_id) == ("<s>" if kept else END_OF_TEXT)


def test_texts_start_after_end_of_text_and_not_after_a_turns_end():
    inner = styled("smollm").inner
    tokenizer = Tokenizer(inner, [inner.token_to_id("<|im_end|>"), 70])
    assert tokenizer.token_text(tokenizer.start_id) == END_OF_TEXT
    assert {tokenizer.token_text(i) for i in tokenizer.separators} == {END_OF_TEXT, "<|im_end|>"}


@pytest.mark.parametrize("style", [*STYLES, "real gpt2"])
def test_special_tokens_typed_in_a_text_can_stay_text(gpt2, style):
    tokenizer = gpt2.tokenizer if style == "real gpt2" else styled(style)
    typed, literal = f"Say <<s>{END_OF_TEXT}  now", tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
    literal.encode_special_tokens = True
    found = tokenizer.encode(tokenizer.escape(typed) + END_OF_TEXT, escaped=True)
    assert found == [*literal.encode(typed, add_special_tokens=False).ids, literal.token_to_id(END_OF_TEXT)]
    assert (tokenizer.unescape(tokenizer.escape(typed)), tokenizer.escape("a < b")) == (typed, "a < b")


@pytest.mark.parametrize(
    ("context", "continuation", "tokens", "offsets"),
    [
        ("She opened the", " door", [" door"], [[0, 5]]),
        ("She opened the", "ory", [" theory"], [[0, 3]]),
        ("She opened the ", "door.", [" door", "."], [[0, 4], [4, 5]]),
        ("Answer:\n", "A", ["A"], [[0, 1]]),
        ("", "Hi", ["Hi"], [[0, 2]]),
        ("Hi", "", [], []),
    ],
)
def test_a_pair_is_split_in_the_joined_text(gpt2, context, continuation, tokens, offsets):
    before, after = gpt2.tokenizer.split_pair(context, continuation)
    assert before + after.ids == gpt2.tokenizer.encode(context + continuation)
    assert (list(map(gpt2.tokenizer.token_text, after.ids)), after.offsets.tolist()) == (tokens, offsets)
    assert after.sizes.sum() == len(continuation)


def test_a_byte_that_the_vocabulary_lacks_is_not_dropped():
    tokenizer = Tokenizer.from_bpe(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    assert tokenizer.encode("ab") == [0, 1]
    with pytest.raises(GlassGPTError, match=r"U\+0004"):
        tokenizer.encode("a\x04b")


def test_a_letter_that_a_vocabulary_of_pieces_lacks_is_not_dropped():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    inner.normalizer, inner.pre_tokenizer = tokenizers.normalizers.Lowercase(), tokenizers.pre_tokenizers.Whitespace()
    assert Tokenizer(inner).encode("A b") == [0, 1]
    with pytest.raises(GlassGPTError, match="'C'"):
        Tokenizer(inner).encode("a Cb")


def test_a_word_that_has_no_token_is_one_error():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"owls": 0, "sleep": 1}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = Tokenizer(inner)
    assert tokenizer.begin(tokenizer.encode("owls sleep", follows=True)) == [0, 1]
    for call in tokenizer.encode, tokenizer.locate:
        with pytest.raises(GlassGPTError, match="cannot encode the text"):
            call("cats sleep")
