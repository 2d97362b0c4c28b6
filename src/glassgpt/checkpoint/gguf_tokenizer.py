"""A tokenizer in GGUF. llama.cpp has each pipeline built in, so a tokenizer.json must be recognised as one of them."""

import json
import re
from typing import TYPE_CHECKING, Any

from tokenizers.pre_tokenizers import ByteLevel

from glassgpt.checkpoint.model import Checkpoint
from glassgpt.checkpoint.tokenizer_files import QWEN_SPLIT, named_ids
from glassgpt.errors import GlassGPTError
from glassgpt.tokenizer import END_OF_TEXT, NoTokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

IDLE_MERGE = "ÿ ÿ"  # llama.cpp insists on a merge, and this one joins two bytes that UTF-8 never holds
LLAMA3_SPLIT = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
SPACE = "▁"  # as SentencePiece spells it
Step = dict[str, Any]


def _bytes(regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": regex}


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


# By llama.cpp's name: the steps before merging, and whether a word that is in the vocabulary skips the merges.
BYTE_LEVEL: dict[str, tuple[list[Step], bool]] = {
    "gpt-2": ([_bytes(True)], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _bytes(True)], False),
    "qwen2": ([_split(QWEN_SPLIT), _bytes(False)], False),
    "llama-bpe": ([_split(LLAMA3_SPLIT), _bytes(False)], True),
    "smaug-bpe": ([_split(LLAMA3_SPLIT), _bytes(False)], False),
}
# The ways to write SentencePiece's steps, each with whether it puts a space first.
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
SENTENCE_PIECE: list[tuple[list[Step], bool]] = [
    ([{"type": "Prepend", "prepend": SPACE}, REPLACE], True),
    ([REPLACE], False),
    *(
        ([{"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}], scheme != "never")
        for scheme in ("first", "always", "never")
    ),
]


def add_tokenizer(writer: "GGUFWriter", checkpoint: Checkpoint) -> int:
    """Describe the tokenizer and the chat template, and return the number of tokens."""
    from gguf import TokenType

    tokenizer, size = checkpoint.tokenizer, checkpoint.config.vocab_size
    if isinstance(tokenizer, NoTokenizer):
        writer.add_tokenizer_model("none")
        return size
    # A template's eos_token is llama.cpp's first end token.
    named = named_ids(tokenizer, checkpoint.config)
    ends = [i for i in dict.fromkeys([named.get("eos_token", size), *tokenizer.eos_ids]) if i < size]
    # Without an end-of-text token, llama.cpp would take token 11 for one.
    count, ends = (size, ends) if ends else (size + 1, [size])

    description = json.loads(tokenizer.inner.to_str())
    spellings = _add_pipeline(writer, description, count)
    is_byte = re.compile("<0x[0-9A-F]{2}>").fullmatch if description["model"].get("byte_fallback") else lambda _: False
    known = {i: (text, TokenType.BYTE if is_byte(text) else TokenType.NORMAL) for text, i in spellings.items()}
    for i, added in tokenizer.inner.get_added_tokens_decoder().items():
        known[i] = added.content, TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    known[size] = END_OF_TEXT, TokenType.CONTROL
    tokens = [known.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(count)]
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])

    if len(tokenizer.bos_ids) > 1 or len(ends) > 3:
        raise GlassGPTError("GGUF holds one beginning token and three end tokens at most; use `to='hf'`")
    first = next(i for i in (*tokenizer.bos_ids, named.get("bos_token", size), ends[0]) if i < count)
    writer.add_bos_token_id(first)
    writer.add_add_bos_token(bool(tokenizer.bos_ids))
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(adders, ends, strict=False):
        add(end)
    if template := checkpoint.exported_template:
        writer.add_chat_template(template)
    return count


def _add_pipeline(writer: "GGUFWriter", description: dict[str, Any], count: int) -> dict[str, int]:
    """Name the pipeline that acts as this tokenizer.json does, and return the vocabulary as that one spells it."""
    model = description["model"]
    steps = _steps(description["normalizer"]) + _steps(description["pre_tokenizer"])
    if model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"]):
        vocabulary, skips = model["vocab"], model["ignore_merges"]
        if model["byte_fallback"]:
            spaces = [first for known, first in SENTENCE_PIECE if steps == known]
            if spaces and not skips and (ranks := _ranks(vocabulary, model["merges"])):
                writer.add_tokenizer_model("llama")
                writer.add_add_space_prefix(spaces[0])
                writer.add_token_scores([-float(ranks.get(i, len(model["merges"]))) for i in range(count)])
                return vocabulary
        elif not steps and not model["merges"]:  # an alphabet: merges rebuild each character from its bytes
            spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
            vocabulary = {spell(text)[0][0]: i for text, i in vocabulary.items() if len(text) == 1}
            merges = {f"{text[:n]} {text[n]}" for text in vocabulary for n in range(1, len(text))}
            _add_byte_level(writer, "gpt-2", sorted(merges))
            return vocabulary
        else:
            steps = [step for step in steps if step != {"type": "NFC"}]  # nearly all text is in that form already
            if name := next((name for name, known in BYTE_LEVEL.items() if known == (steps, skips)), None):
                _add_byte_level(writer, name, [" ".join(pair) for pair in model["merges"]])
                return vocabulary
    raise GlassGPTError(
        "llama.cpp has no match for this kind of tokenizer, and would split text differently; use `to='hf'`"
    )


def _add_byte_level(writer: "GGUFWriter", name: str, merges: list[str]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges(merges or [IDLE_MERGE])


def _steps(step: Step | None) -> list[Step]:
    """Sequences flattened, and without what changes only offsets."""
    if step and step["type"] == "Sequence":
        return [inner for part in step.get("normalizers") or step.get("pretokenizers") or () for inner in _steps(part)]
    return [{key: value for key, value in step.items() if key != "trim_offsets"}] if step else []


def _ranks(vocabulary: dict[str, int], merges: list[list[str]]) -> dict[int, int] | None:
    """How early each token is made. SentencePiece joins any two tokens that make a third, so the merges must too."""
    pairs = {(text[:n], text[n:]) for text in vocabulary for n in range(1, len(text))}
    if {pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary} - set(map(tuple, merges)):
        return None
    return {vocabulary[left + right]: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
