"""Text to token ids and back."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from glassgpt.errors import GlassGPTError, check_int

END_OF_TEXT = "<|endoftext|>"

# Byte-level BPE spells each byte as one visible character: itself where it is visible, else the next one from 256 up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_VISIBLE}))}


class Tokenizer:
    """A `tokenizers` tokenizer that adds nothing, drops nothing, and knows each token's bytes."""

    def __init__(self, inner: tokenizers.Tokenizer, eos_ids: Sequence[int] = ()) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.inner = inner
        self.byte_level = isinstance(inner.decoder, decoders.ByteLevel)
        self._added = {i: token.content for i, token in inner.get_added_tokens_decoder().items()}
        self.size: int = max(inner.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)
        usual = inner.token_to_id(END_OF_TEXT)
        self.eos_ids = tuple(i for i in eos_ids if 0 <= i < self.size) or (() if usual is None else (usual,))
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def from_bpe(cls, model: models.BPE, eos_ids: Sequence[int] = ()) -> "Tokenizer":
        """GPT-2's byte-level pipeline around a vocabulary and its merges."""
        inner = tokenizers.Tokenizer(model)
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        if inner.token_to_id(END_OF_TEXT) is not None:
            inner.add_special_tokens([END_OF_TEXT])
        return cls(inner, eos_ids)

    @classmethod
    def from_characters(cls, alphabet: Sequence[str]) -> "Tokenizer":
        """One token for each character, in the order given. The alphabet may include END_OF_TEXT."""
        inner = tokenizers.Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
        inner.decoder = decoders.Fuse()
        if END_OF_TEXT in alphabet:
            inner.add_special_tokens([END_OF_TEXT])
        return cls(inner)

    @property
    def start_id(self) -> int:
        """The token before a text: end-of-text or, in an alphabet without it, a new line."""
        start = self.eos_ids[0] if self.eos_ids else self.inner.token_to_id("\n")
        if start is None:
            raise GlassGPTError("this model has no end-of-text token to start from; give it a prompt")
        return start

    def encode(self, text: str) -> list[int]:
        self.check_text(text)
        return self.inner.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, check_ids(ids, self.size))).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """A token's UTF-8 bytes, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def token_text(self, token: int) -> str:
        """A token on its own, for display: bytes that are part of a character are written \\xNN."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def check_text(self, text: str) -> None:
        """Refuse text that the library would crash on, or silently drop characters from."""
        if not isinstance(text, str):
            raise GlassGPTError(f"text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise GlassGPTError(f"character {error.start} of the text is not valid Unicode") from None
        if self._alphabet is None:
            return
        for added in self._added.values():
            text = text.replace(added, "")
        if unseen := set(text) - self._alphabet:
            character = min(unseen, key=text.index)
            raise GlassGPTError(f"this model has never seen the character {character!r} (U+{ord(character):04X})")

    @cached_property
    def _alphabet(self) -> set[str] | None:
        """The only characters that can be encoded, or None if any can."""
        inner = self.inner
        if inner.pre_tokenizer or inner.normalizer or getattr(inner.model, "unk_token", None):
            return None
        return set(inner.get_vocab())

    def _spell(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = self.inner.id_to_token(token) or ""
        if self.byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Other decoders treat a text's first token specially, so see what a second copy adds.
        once, twice = (self.inner.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        return twice[len(once) :].encode()


class NoTokenizer(Tokenizer):
    """Stands in for a model that came without one: prompts are lists of ids, and token 7 reads " 7"."""

    def __init__(self, size: int, eos_ids: Sequence[int] = ()) -> None:
        super().__init__(tokenizers.Tokenizer(models.WordLevel({f" {i}": i for i in range(size)})), eos_ids)

    def check_text(self, text: str) -> None:
        if text != "":
            raise GlassGPTError("this model came without a tokenizer: name one with --tokenizer, or pass token ids")

    def _spell(self, token: int) -> bytes:
        return f" {token}".encode()


def check_ids(ids: Any, size: int) -> list[int]:
    """Return a list, array or tensor of token ids as a list. Kernels do no bounds checks, so all ids pass here."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise GlassGPTError(f"expected a string or a list of token ids, not {type(ids).__name__}")
    return [i if type(i) is int and 0 <= i < size else check_int("a token id", i, 0, size - 1) for i in values]
