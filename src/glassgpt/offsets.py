"""Where tokens lie in a text, in characters and in bytes."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Located(NamedTuple):
    """A text's tokens, measured on the text as it was given."""

    text: str
    ids: list[int]
    offsets: NDArray[np.int64]  # [tokens, 2], in characters, with no gaps. Tokens that share a character all span it
    sizes: NDArray[np.int64]  # each token's share of the text's UTF-8 bytes

    @classmethod
    def from_spans(cls, text: str, ids: list[int], spans: NDArray[np.int64], spellings: list[bytes]) -> "Located":
        """From a tokenizer's own offsets."""
        starts, ends = spans[:, 0].clip(0), np.maximum.accumulate(spans[:, 1].clip(0))
        starts[:1], ends[-1:] = 0, len(text)
        # A normaliser can leave characters in no token: an accent goes to the token before, a space to the one after.
        for i in np.flatnonzero(starts[1:] > ends[:-1]):
            ends[i] = starts[i + 1] = ends[i] + len(text[ends[i] : starts[i + 1]].rstrip())
        data = text.encode()
        if b"".join(spellings) == data:  # then even a token that holds part of a character has its own share
            sizes = np.array([len(spelling) for spelling in spellings], np.int64)
        else:
            sizes = np.diff(np.flatnonzero(~_continues(data))[starts], append=len(data))
        return cls(text, ids, np.stack([starts, ends], axis=1), sizes)

    @classmethod
    def from_spellings(cls, ids: list[int], spellings: list[bytes]) -> "Located":
        """For tokens that came without a text: it is what they spell."""
        edges, data = np.cumsum([0, *map(len, spellings)]), b"".join(spellings)
        continues = _continues(data)
        begun = np.concatenate([[0], np.cumsum(~continues)])[edges]
        offsets = np.stack([np.maximum(0, begun - continues[edges])[:-1], begun[1:]], axis=1)
        return cls(data.decode(errors="replace"), ids, offsets, np.diff(edges))

    @classmethod
    def join(cls, pieces: Sequence["Located"]) -> "Located":
        if len(pieces) == 1:
            return pieces[0]
        texts, ids, offsets, sizes = zip(*pieces, strict=True)
        shifted = [spans + start for spans, start in zip(offsets, accumulate(map(len, texts), initial=0), strict=False)]
        return cls("".join(texts), list(chain.from_iterable(ids)), np.concatenate(shifted), np.concatenate(sizes))

    def split(self, token: int) -> tuple["Located", "Located"]:
        """Cut before a token that begins a character."""
        at = self.offsets[token, 0]
        head = Located(self.text[:at], self.ids[:token], self.offsets[:token], self.sizes[:token])
        return head, Located(self.text[at:], self.ids[token:], self.offsets[token:] - at, self.sizes[token:])


def _continues(data: bytes) -> NDArray[np.bool_]:
    """Whether each byte of UTF-8, and the place after the last, is inside a character."""
    return np.frombuffer(data + b" ", np.uint8) >> 6 == 0b10
