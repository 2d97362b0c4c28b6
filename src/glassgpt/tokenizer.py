"""Text to token ids and back."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers

from glassgpt.errors import GlassGPTError, check_int
from glassgpt.offsets import Located

TextOrIds = str | Sequence[int]

END_OF_TEXT = "<|endoftext|>"
_ESCAPE = "\ufdd0"  # a code point that Unicode sets aside for a program's own use
_ANCHOR = "\x01"  # merges with nothing, so it can stand in for the text before a piece

# Byte-level BPE spells each byte as one visible character: itself where it is visible, else the next one from 256 up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_VISIBLE}))}


class Tokenizer:
    """A `tokenizers` tokenizer that adds nothing, drops nothing, and knows each token's bytes."""

    def __init__(
        self, inner: tokenizers.Tokenizer, eos_ids: Sequence[int] = (), named: Mapping[str, str] | None = None
    ) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.inner = inner
        self.named = dict(named or {})  # special tokens by role, such as "bos_token", which chat templates use
        self.byte_level = isinstance(inner.decoder, decoders.ByteLevel)
        self._added = {i: token.content for i, token in inner.get_added_tokens_decoder().items()}
        self.size: int = max(inner.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)
        usual = inner.token_to_id(END_OF_TEXT)
        self.eos_ids = tuple(i for i in eos_ids if 0 <= i < self.size) or (() if usual is None else (usual,))
        self._bytes: dict[int, bytes] = {}
        self._encodable = set[str]()  # characters that `check_text` has passed

    @classmethod
    def from_bpe(cls, model: models.BPE) -> "Tokenizer":
        """GPT-2's byte-level pipeline around a vocabulary and its merges."""
        inner = tokenizers.Tokenizer(model)
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        if inner.token_to_id(END_OF_TEXT) is not None:
            inner.add_special_tokens([END_OF_TEXT])
        return cls(inner)

    @classmethod
    def from_characters(cls, alphabet: Sequence[str]) -> "Tokenizer":
        """One token for each character, in the order given. The alphabet may include END_OF_TEXT."""
        inner = tokenizers.Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
        inner.decoder = decoders.Fuse()
        if END_OF_TEXT in alphabet:
            inner.add_special_tokens([END_OF_TEXT])
        return cls(inner)

    @cached_property
    def bos_ids(self) -> tuple[int, ...]:
        """What the model expects before every text: nothing for GPT-2, <s> for Llama."""
        marked = self.inner.post_process(self._probe)
        return tuple(marked.ids[: [*marked.special_tokens_mask, 0].index(0)])

    @property
    def start_id(self) -> int:
        """The token before a text: the beginning token, else end-of-text or, in an alphabet without it, a new line."""
        for start in (*self.bos_ids, self.inner.token_to_id(END_OF_TEXT), *self.eos_ids, self.inner.token_to_id("\n")):
            if start is not None and start < self.size:  # an added token may have no row in the model
                return start
        raise GlassGPTError("this model has no end-of-text token to start from; give it a prompt")

    @property
    def separators(self) -> set[int]:
        """The tokens that stand between texts. A piece of a word is never one, even if generation stops at it."""
        return self._added.keys() & {*self.bos_ids, self.inner.token_to_id(END_OF_TEXT), *self.eos_ids}

    def kept(self, ids: Sequence[int]) -> int:
        """How many of the first ids are the beginning token, which must survive cutting and sliding a window."""
        return len(self.bos_ids) if tuple(ids[: len(self.bos_ids)]) == self.bos_ids else 0

    def begin(self, ids: Sequence[int]) -> list[int]:
        """Put the beginning token first, unless it is there already."""
        return [*self.bos_ids, *ids[self.kept(ids) :]]

    def fit(self, ids: list[int], size: int) -> list[int]:
        """The last ids that fit in `size`, after the beginning token if they have one."""
        if len(ids) <= size:
            return ids
        kept = min(self.kept(ids), size - 1)
        return ids[:kept] + ids[kept - size :]

    def encode(self, text: str, follows: bool = False, escaped: bool = False) -> list[int]:
        """follows: the text goes on from another, so it does not get the space that some tokenizers put first.

        escaped: parts of the text have been through `escape`.
        """
        self.check_text(self.unescape(text) if escaped else text)
        return self.encode_batch([text], [follows], escaped)[0]

    def encode_batch(self, texts: Sequence[str], follows: Sequence[bool], escaped: bool = False) -> list[list[int]]:
        """`encode` on all cores, for texts that have passed `check_text`."""
        inner = self._unescaping if escaped and any(_ESCAPE in text for text in texts) else self.inner
        anchored = [flag and self._adds_space for flag in follows]
        inputs = [_ANCHOR + text if flag else text for text, flag in zip(texts, anchored, strict=True)]
        with _encoding():
            found = zip(inner.encode_batch_fast(inputs, add_special_tokens=False), anchored, strict=True)
        return [one.ids[self._anchor_length(one.ids) :] if flag else one.ids for one, flag in found]

    def locate(self, text: str, follows: bool = False) -> Located:
        """Encode a text, and find each token in it. Decoding would not do: it may add a space or compose an accent."""
        self.check_text(text)
        anchor = _ANCHOR if follows and self._adds_space else ""
        with _encoding():
            found = self._untrimmed.encode(anchor + text, add_special_tokens=False)
        first = self._anchor_length(found.ids) if anchor else 0
        spans = np.array(found.offsets[first:], np.int64).reshape(-1, 2) - len(anchor)
        return self._measure(text, found.ids[first:], spans)

    def locate_ids(self, ids: list[int], follows: bool = False) -> Located:
        """For ids that came without a text: measure them on what they decode to."""
        return Located.from_spellings(ids, self._spellings(ids, follows))

    def split_pair(self, context: str, continuation: str) -> tuple[list[int], Located]:
        """The context's ids and the continuation's tokens, from the joined text, as a model would meet them.

        A token that lies across the join belongs to the continuation, which is therefore never free.
        """
        self.check_text(continuation)  # here, an error can give its place in that part
        whole = self.locate(context + continuation)
        count = int(np.searchsorted(whole.offsets[:, 1], len(context), "right"))
        return whole.ids[:count], self._measure(continuation, whole.ids[count:], whole.offsets[count:] - len(context))

    def escape(self, text: str) -> str:
        """Break up the special tokens typed in a text, so that `encode(escaped=True)` reads them as ordinary text."""
        if _ESCAPE in text:
            raise GlassGPTError(f"the text holds U+{ord(_ESCAPE):04X}, which is not a character; remove it")
        return self._special_starts.sub(lambda match: match[0] + _ESCAPE, text)

    @staticmethod
    def unescape(text: str) -> str:
        return text.replace(_ESCAPE, "")

    def decode(self, ids: Iterable[int], follows: bool = False) -> str:
        """The reverse of `encode`."""
        return b"".join(self._spellings(check_ids(ids, self.size), follows)).decode(errors="replace")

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
        new = set(check_unicode(text)) - self._encodable
        unseen = set(filter(self._drops, new))
        self._encodable |= new - unseen
        if not unseen:
            return
        for added in self._added.values():
            text = text.replace(added, "")
        if unseen := unseen & set(text):
            character = min(unseen, key=text.index)
            raise GlassGPTError(f"this model has never seen the character {character!r} (U+{ord(character):04X})")

    def _drops(self, character: str) -> bool:
        """BPE without an unknown token skips what its vocabulary lacks, as SmolLM2's lacks six control characters."""
        inner, model = self.inner, self.inner.model
        if not isinstance(model, models.BPE) or model.unk_token or model.byte_fallback:
            return False
        spelled = inner.normalizer.normalize_str(character) if inner.normalizer else character
        if inner.pre_tokenizer:
            spelled = "".join(piece for piece, _ in inner.pre_tokenizer.pre_tokenize_str(spelled))
        return any(model.token_to_id(letter) is None for letter in spelled)

    @cached_property
    def _probe(self) -> tokenizers.Encoding:
        """Some text's encoding, which shows what the tokenizer puts around a text."""
        try:
            return self.inner.encode("a", add_special_tokens=False)
        except Exception:  # a vocabulary of words that has no unknown token
            return self.inner.encode("", add_special_tokens=False)

    @cached_property
    def _adds_space(self) -> bool:
        """Whether the first word of a text gets a space before it, as in SentencePiece."""
        return b"".join(map(self.token_bytes, self._probe.ids)).startswith(b" ")

    @cached_property
    def _anchor_ids(self) -> list[int]:
        return self.inner.encode(_ANCHOR, add_special_tokens=False).ids

    def _anchor_length(self, ids: list[int]) -> int:
        return len(self._anchor_ids) if ids[: len(self._anchor_ids)] == self._anchor_ids else 0

    @cached_property
    def _special_starts(self) -> re.Pattern[str]:
        """Matches the first character of any special token."""
        added = self.inner.get_added_tokens_decoder()
        specials = [token.content for i, token in added.items() if token.special or i in self.separators]
        return re.compile(f"(?={'|'.join(map(re.escape, specials)) or '(?!)'}).", re.DOTALL)

    @cached_property
    def _untrimmed(self) -> tokenizers.Tokenizer:
        """Without the post-processor, which may trim spaces off the offsets."""
        return self._variant(escaping=False) if self.inner.post_processor else self.inner

    @cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        """Looks for special tokens first, and only then takes out the marks that broke some of them up."""
        return self._variant(escaping=True)

    def _variant(self, escaping: bool) -> tokenizers.Tokenizer:
        variant = tokenizers.Tokenizer(self.inner.model)  # shares the vocabulary
        steps = [normalizers.Replace(_ESCAPE, "")] if escaping else []
        steps += [self.inner.normalizer] if self.inner.normalizer else []
        if steps:
            variant.normalizer = normalizers.Sequence(steps)
        if self.inner.pre_tokenizer:
            variant.pre_tokenizer = self.inner.pre_tokenizer
        added = []
        for _, token in sorted(self.inner.get_added_tokens_decoder().items()):
            normalized = token.normalized and not (escaping and self._special_starts.match(token.content))
            edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
            added.append(tokenizers.AddedToken(token.content, normalized=normalized, **edges))
        variant.add_tokens(added)
        return variant

    def _measure(self, text: str, ids: list[int], spans: NDArray[np.int64]) -> Located:
        return Located.from_spans(text, ids, spans, list(map(self.token_bytes, ids)))

    def _spellings(self, ids: list[int], follows: bool) -> list[bytes]:
        """Each token's bytes, without the space that the tokenizer put before the first word."""
        spellings = list(map(self.token_bytes, ids))
        if not follows and self._adds_space and (first := self.kept(ids)) < len(ids):
            spellings[first] = spellings[first].removeprefix(b" ")
        return spellings

    def _spell(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = self.inner.id_to_token(token) or ""
        if self.byte_level and all(character in BYTE_OF for character in piece):
            return bytes(BYTE_OF[character] for character in piece)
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
            raise GlassGPTError("this model came without a tokenizer: name one with `tokenizer`, or pass token ids")

    def _spell(self, token: int) -> bytes:
        return f" {token}".encode()


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises nothing narrower, as for a word that it has no token for
        raise GlassGPTError(f"this model's tokenizer cannot encode the text: {error}") from None


def check_unicode(text: str, what: str = "the text") -> str:
    if not isinstance(text, str):
        raise GlassGPTError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GlassGPTError(f"character {error.start} of {what} is not valid Unicode") from None
    return text


def check_ids(ids: Any, size: int) -> list[int]:
    """Return a list, array or tensor of token ids as a list. Kernels do no bounds checks, so all ids pass here."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise GlassGPTError(f"expected a string or a list of token ids, not {type(ids).__name__}")
    return [i if type(i) is int and 0 <= i < size else check_int("a token id", i, 0, size - 1) for i in values]
