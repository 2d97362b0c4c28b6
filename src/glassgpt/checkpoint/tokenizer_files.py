"""Tokenizers on disk: Hugging Face's files, and nanoGPT's meta.pkl."""

import json
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from glassgpt.errors import GlassGPTError
from glassgpt.text.reading import read_json_object, read_text
from glassgpt.tokenizer import NoTokenizer, Tokenizer

WHOLE, SETTINGS, VOCABULARY, MERGES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"
ADDED, SPECIAL = "added_tokens.json", "special_tokens_map.json"
PIECES = (SETTINGS, ADDED, SPECIAL, VOCABULARY, MERGES)  # what stands in for tokenizer.json in older folders
FILES = (WHOLE, *PIECES)
MAX_FILE_BYTES = 100 * 2**20


def read_tokenizer_folder(folder: Path, eos_ids: Sequence[int] = ()) -> Tokenizer | None:
    """Return None if the folder has no tokenizer."""
    for name in (WHOLE, VOCABULARY):
        if (folder / name).exists():
            return read_tokenizer_file(folder / name, eos_ids)
    return None


def read_tokenizer_file(path: Path, eos_ids: Sequence[int] = ()) -> Tokenizer:
    """Read a tokenizer.json, a meta.pkl, or a vocab.json with the files beside it."""
    with _parsing(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise GlassGPTError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, which no tokenizer is; name the tokenizer")
        if path.name in (VOCABULARY, MERGES):
            return _from_pieces(path.parent, eos_ids)
        with path.open("rb") as file:
            if file.peek(1).startswith(pickle.PROTO):
                return _from_alphabet(_PlainData(file).load(), path)
        return Tokenizer(tokenizers.Tokenizer.from_str(read_text(path)), eos_ids)


def tokenizer_texts(tokenizer: Tokenizer, context_length: int) -> dict[str, str]:
    """The contents of the files that make transformers use this very tokenizer."""
    if isinstance(tokenizer, NoTokenizer):
        return {}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context_length,
        "model_input_names": ["input_ids", "attention_mask"],  # GPT-2 would add token_type_ids to its embeddings
        "clean_up_tokenization_spaces": False,
    }
    added = tokenizer.inner.get_added_tokens_decoder()
    if tokenizer.eos_ids and tokenizer.eos_ids[0] in added:  # naming any other would change how text is split
        settings["bos_token"] = settings["eos_token"] = added[tokenizer.eos_ids[0]].content
    return {WHOLE: tokenizer.inner.to_str(), SETTINGS: json.dumps(settings, indent=2) + "\n"}


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except GlassGPTError:
        raise
    except OSError as error:
        raise GlassGPTError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # tokenizers and pickle raise nothing narrower
        raise GlassGPTError(
            f"{path} is damaged or no tokenizer ({str(error)!r:.120}); fetch or save it again"
        ) from None


def _from_pieces(folder: Path, eos_ids: Sequence[int]) -> Tokenizer:
    def optional(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).exists() else {}

    vocabulary, merges = read_json_object(folder / VOCABULARY), []
    for number, line in enumerate(read_text(folder / MERGES).split("\n"), 1):
        if (pair := line.split()) and pair[0] != "#version:":
            if len(pair) != 2 or not all(token in vocabulary for token in (*pair, "".join(pair))):
                raise GlassGPTError(f"line {number} of {folder / MERGES} is no pair of tokens from {VOCABULARY}")
            merges.append((pair[0], pair[1]))
    # Each longer token comes from a merge, but for the likes of <pad> and [SEP] and a few that were put in by hand.
    if 2 * len(merges) < sum(len(token) > 1 and token[0] not in "<[" for token in vocabulary):
        raise GlassGPTError(f"{folder / MERGES} has too few merges for {VOCABULARY}; fetch or save it again")
    inner = Tokenizer.from_bpe(tokenizers.models.BPE(vocabulary, merges)).inner

    settings = optional(SPECIAL) | optional(SETTINGS)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    added = {i: {"content": text} for text, i in optional(ADDED).items()}
    added |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    for i, token in sorted(added.items()):
        inner.add_tokens([tokenizers.AddedToken(**token)])
        if inner.token_to_id(token["content"]) != i:
            raise GlassGPTError(
                f"added token {token['content']!r} in {folder} has id {i}, which leaves a gap or clashes"
            )
    named = [value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)]
    texts = [t if isinstance(t, str) else t["content"] for t in named + settings.get("additional_special_tokens", [])]
    listed = {token["content"] for token in added.values()}
    inner.add_special_tokens([text for text in texts if text in vocabulary and text not in listed])
    return Tokenizer(inner, eos_ids)


class _PlainData(pickle.Unpickler):
    """Builds dicts, lists, strings and numbers. Everything else needs a class, and none is handed out."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise GlassGPTError(f"the tokenizer needs the code {f'{module}.{name}'!r}, and glassgpt runs none from a file")


def _from_alphabet(meta: Any, path: Path) -> Tokenizer:
    itos = meta.get("itos") if isinstance(meta, dict) else None
    alphabet: Any = [itos.get(i) for i in range(len(itos))] if isinstance(itos, dict) else itos
    characters = isinstance(alphabet, list) and all(isinstance(text, str) and len(text) == 1 for text in alphabet)
    if not (alphabet and characters and len(set(alphabet)) == len(alphabet)):
        raise GlassGPTError(f"{path} has no itos that maps the ids from 0 up to distinct characters, as nanoGPT's does")
    return Tokenizer.from_characters(alphabet)
