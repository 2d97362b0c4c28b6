"""Cutting a sequence of any length into windows that a model can read."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from glassgpt.errors import GlassGPTError, check_int

# Attention's cost for a token grows with the window. Past this it would outweigh the rest of a small model.
DEFAULT_WINDOW = 4096


class Window(NamedTuple):
    tokens: list[int]  # the model reads all but the last
    score_from: int
    skipped: int  # how many tokens of the sequence have slid out
    last: bool  # of its sequence

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.score_from :]


class Windowing(NamedTuple):
    """Windows feed up to `window` tokens, and start `stride` apart. Each scores what the one before did not reach."""

    window: int
    stride: int

    @classmethod
    def choose(cls, context: int, window: int | None = None, stride: int | None = None) -> "Windowing":
        window = min(context, DEFAULT_WINDOW) if window is None else check_int("window", window, 1, context)
        if stride is not None and window < check_int("stride", stride, 1, context):
            raise GlassGPTError(f"a stride of {stride:,} would skip tokens; give a `window` at least as long")
        return cls(window, max(1, window // 2) if stride is None else int(stride))

    def unread(self, lead: int, kept: int) -> int:
        """How many of the `lead` tokens before a text are only in windows that would score nothing."""
        stride = self._stride(kept)
        return max(0, math.ceil((lead - self.window) / stride) * stride)

    def cut(self, pieces: Iterable[list[int]], score_from: int = 1, kept: int = 0) -> Iterator[Window]:
        """Score a sequence, which need not all exist at once, from a place in its first window.

        Its first `kept` tokens open every window.
        """
        stride, held, skipped = self._stride(kept), list[int](), 0
        for piece in pieces:
            held += piece
            start = 0
            while len(held) - start > self.window + 1:
                tokens = held[:kept] + held[start + kept : start + self.window + 1]
                yield Window(tokens, score_from - skipped, skipped, False)
                score_from = skipped + self.window + 1
                start, skipped = start + stride, skipped + stride
            del held[kept : kept + start]
        yield Window(held, score_from - skipped, skipped, True)

    def _stride(self, kept: int) -> int:
        return min(self.stride, self.window - kept)
