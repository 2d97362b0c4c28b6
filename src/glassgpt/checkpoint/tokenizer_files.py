"""Tokenizers and chat templates on disk: Hugging Face's files, and nanoGPT's meta.pkl."""

import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from glassgpt.checkpoint import foreign
from glassgpt.checkpoint.hf_config import Description
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.text.reading import read_json_object, read_text
from glassgpt.tokenizer import END_OF_TEXT, NoTokenizer, Tokenizer

WHOLE, VOCABULARY, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
SETTINGS, CHAT = "tokenizer_config.json", "chat_template.jinja"
SPECIAL, ADDED = "special_tokens_map.json", "added_tokens.json"
PICKLE = re.compile(rb"\x80[\x02-\x05]")
# How Qwen splits a text before merging. Llama 3 takes up to three digits at once.
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer_folder(folder: Path, model: Description | None = None) -> Tokenizer | None:
    """Return None if the folder has no tokenizer."""
    for name in (WHOLE, VOCABULARY):
        if (folder / name).exists():
            return read_tokenizer_file(folder / name, model)
    foreign.check_not_foreign(folder.iterdir(), foreign.TOKENIZERS)
    return None


def read_tokenizer_file(path: Path, model: Description | None = None) -> Tokenizer:
    """Read a tokenizer.json or a vocab.json, each with the files beside it, or a meta.pkl."""
    with _parsing(path):
        settings = _read_settings(path.parent) if path.name in (WHOLE, VOCABULARY, MERGES) else {}
        if path.name in (VOCABULARY, MERGES):
            kind = settings.get("tokenizer_class") or (model and model.family.model_type)
            inner = _from_pieces(path.parent, kind, settings)
        else:
            foreign.check_not_foreign([path])
            with path.open("rb") as file:
                start = file.peek(16)[:16]
                if PICKLE.match(start):
                    return _from_alphabet(_PlainData(file).load(), path)
            if path.suffix.lower() != ".json" and b"{" not in start:
                raise GlassGPTError(f"{path} is not a {WHOLE}, a {VOCABULARY} or a meta.pkl; name one of those")
            inner = _from_whole(path)
        named = _add_tokens(inner, settings, path.parent)
        if settings.get("add_bos_token") and "bos_token" in named and path.name != WHOLE:
            first = {"id": "first", "ids": [inner.token_to_id(named["bos_token"])], "tokens": [named["bos_token"]]}
            inner.post_processor = processors.TemplateProcessing("first $A", special_tokens=[first])
        return Tokenizer(inner, _end_ids(inner, named, model), named)


def read_chat_template(folder: Path) -> str | None:
    if (folder / CHAT).exists():
        return read_text(folder / CHAT)
    source = read_json_object(folder / SETTINGS, missing_ok=True).get("chat_template")
    if isinstance(source, list):  # the others are for tools and the like
        source = next((t.get("template") for t in source if isinstance(t, dict) and t.get("name") == "default"), None)
    if source is not None and not isinstance(source, str):
        raise GlassGPTError(f"chat_template in {folder / SETTINGS} must be a string")
    return source


def named_ids(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, int]:
    """Special tokens by role. Naming one that is not an added token would change how transformers splits text."""
    added = {token.content: i for i, token in tokenizer.inner.get_added_tokens_decoder().items()}
    named = {role: added[text] for role, text in tokenizer.named.items() if text in added}
    if "eos_token" not in named and tokenizer.eos_ids and tokenizer.eos_ids[0] in added.values():
        named = dict.fromkeys(("bos_token", "eos_token"), tokenizer.eos_ids[0]) | named
    if config.labels and "eos_token" in named:
        named.setdefault("pad_token", named["eos_token"])
    return named


def tokenizer_texts(tokenizer: Tokenizer, config: ModelConfig, chat_template: str | None) -> dict[str, str]:
    """The contents of the files that make transformers use this very tokenizer and template."""
    texts = {} if chat_template is None else {CHAT: chat_template}
    if isinstance(tokenizer, NoTokenizer):
        return texts
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.context_length,
        "model_input_names": ["input_ids", "attention_mask"],  # GPT-2 would add token_type_ids to its embeddings
        "clean_up_tokenization_spaces": False,
        **{role: tokenizer.inner.id_to_token(i) for role, i in named_ids(tokenizer, config).items()},
    }
    return texts | {WHOLE: tokenizer.inner.to_str(), SETTINGS: json.dumps(settings, indent=2) + "\n"}


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (GlassGPTError, MemoryError):
        raise
    except Exception as error:  # tokenizers and pickle raise nothing narrower
        raise GlassGPTError(
            f"{path} is damaged or no tokenizer ({str(error)!r:.120}); fetch or save it again"
        ) from None


def _read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, or the two files that it has replaced."""
    settings = read_json_object(folder / SETTINGS, missing_ok=True)
    if "added_tokens_decoder" in settings:
        return settings
    added = {i: {"content": text} for text, i in read_json_object(folder / ADDED, missing_ok=True).items()}
    return settings | read_json_object(folder / SPECIAL, missing_ok=True) | {"added_tokens_decoder": added}


def _from_whole(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    if version := re.match(r'\s*\{\s*"version"\s*:\s*"([2-9]\.\d+)"', text):
        raise GlassGPTError(
            f"{path} is in format {version[1]}, which tokenizers 1.x writes and {tokenizers.__version__} cannot read; "
            "use a copy that was saved by tokenizers 0.x"
        )
    return tokenizers.Tokenizer.from_str(text)


def _from_pieces(folder: Path, kind: object, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """`kind` is transformers' class of tokenizer or type of model, which decides the steps before merging."""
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

    qwen, neox = (word in str(kind).lower() for word in ("qwen", "neox"))
    spell = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=not qwen)
    split = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
    inner.pre_tokenizer = pre_tokenizers.Sequence([split, spell]) if qwen else spell
    if qwen or neox:
        inner.normalizer = normalizers.NFC()
    return inner


def _add_tokens(inner: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> dict[str, str]:
    """Add the tokens that the settings list or name, as transformers does, and return the named ones by role."""

    def text_of(token: Any) -> str:
        return token if isinstance(token, str) else token["content"]

    def added() -> set[str]:
        return {token.content for token in inner.get_added_tokens_decoder().values()}

    listed, present = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}, added()
    listed = {i: token for i, token in sorted(listed.items()) if token["content"] not in present}
    inner.add_tokens([tokenizers.AddedToken(**{k: v for k, v in t.items() if k != "__type"}) for t in listed.values()])
    for i, token in listed.items():
        if inner.token_to_id(token["content"]) != i:
            raise GlassGPTError(
                f"added token {token['content']!r} in {folder} has id {i}, which leaves a gap or clashes"
            )

    named = {key: text_of(t) for key, t in settings.items() if key.endswith("_token") and isinstance(t, str | dict)}
    more = [settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    texts = [*named.values(), *(text_of(token) for tokens in more if isinstance(tokens, list) for token in tokens)]
    known = {text for text in texts if inner.token_to_id(text) is not None}
    inner.add_special_tokens(sorted(known - added()))
    return {role: text for role, text in named.items() if text in known}


def _end_ids(inner: tokenizers.Tokenizer, named: dict[str, str], model: Description | None) -> list[int]:
    """The model's end tokens, or else the tokenizer's. A default id that is a piece of a word was never chosen."""
    own, added = inner.token_to_id(named.get("eos_token", END_OF_TEXT)), inner.get_added_tokens_decoder()
    ends = [i for i in (model.eos_ids if model else ()) if 0 <= i < 2**32 and inner.id_to_token(i) is not None]
    if own is None:
        return ends
    return [i for i in ends if model and (i in added or i not in model.default_ends)] or [own]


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
