"""Hugging Face's tokenizer files."""

import json
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from glassgpt.errors import GlassGPTError
from glassgpt.files import read_json_object, read_text
from glassgpt.tokenizer import NoTokenizer, Tokenizer

FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json")


def read_tokenizer_folder(folder: Path, eos_ids: Sequence[int] = ()) -> Tokenizer | None:
    """Return None if the folder has no tokenizer."""
    try:
        if (folder / "tokenizer.json").exists():
            return Tokenizer(tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json")), eos_ids)
        if (folder / "vocab.json").exists():
            lines = read_text(folder / "merges.txt").split("\n")
            merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
            return Tokenizer.from_bpe(tokenizers.models.BPE(read_json_object(folder / "vocab.json"), merges), eos_ids)
    except GlassGPTError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise GlassGPTError(f"the tokenizer in {folder} is damaged: {error}") from None
    return None


def tokenizer_texts(tokenizer: Tokenizer, context_length: int) -> dict[str, str]:
    """The contents of the files that make transformers use this very tokenizer."""
    if isinstance(tokenizer, NoTokenizer):
        return {}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context_length}
    if tokenizer.eos_ids:
        settings["bos_token"] = settings["eos_token"] = tokenizer.inner.id_to_token(tokenizer.eos_ids[0])
    return {"tokenizer.json": tokenizer.inner.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
