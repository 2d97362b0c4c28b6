"""A request while it has a cache slot, and the caller that it belongs to."""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from glassgpt.backend import Segment
from glassgpt.decoding.recall import Recall
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampler import Sampler
from glassgpt.decoding.slots import Slot

AHEAD = 256  # new tokens for which memory is set aside at a time, however large max_tokens is


@dataclass(eq=False)
class Caller:
    """The requests of one call. Callers get equal shares, however many requests each brings."""

    waiting: deque[Request]
    open: bool = False  # whether more requests may come
    last_step: float = math.inf  # after which its requests pause, unless it comes back for more
    served: int = 0  # the step in which it last had its turn
    number: int = field(default_factory=count().__next__)


class Window:
    """The tokens of a request that the model reads. Position p holds token p + offset, but for the first `kept`."""

    def __init__(self, request: Request, context: int) -> None:
        self.request, self.context = request, context
        self._unread = request.sampling.max_tokens == 0  # scoring alone needs no logits after the last token
        self.offset = self.kept = 0
        # Positions are absolute, so a full window starts again from its last part.
        if (excess := self.length - context) > 0:
            restart = max(1, context * 3 // 4)
            period = context + 1 - restart
            self.offset = -(-excess // period) * period
            self.kept = min(request.tokenizer.kept(request.tokens), restart - 1)

    @property
    def length(self) -> int:
        return len(self.request.tokens) - self.offset - self._unread

    @property
    def room(self) -> int:
        """The positions to set aside for it."""
        return min(self.context, self.length + min(max(0, self.request.tokens_left - 1), AHEAD))

    @property
    def reusable(self) -> list[int]:
        """Its first tokens, as far as their logits are not needed: another slot may supply these."""
        request = self.request
        if request.edits or request.hooks:
            return []
        return self.tokens(0, request.unscored - 1 if request.unscored < request.prompt_length else self.length - 1)

    def tokens(self, start: int, stop: int) -> list[int]:
        tokens = self.request.tokens
        if start >= self.kept:
            return tokens[self.offset + start : self.offset + stop]
        return tokens[start : min(stop, self.kept)] + tokens[self.offset + self.kept : self.offset + stop]


class Running:
    """Nothing here is a result: a request can lose its slot at any step, and go on later with the same text."""

    def __init__(self, caller: Caller, window: Window, slot: Slot, vocabulary: int) -> None:
        self.caller, self.request, self.slot, self._vocabulary = caller, window.request, slot, vocabulary
        self._sampler: Sampler | None = None
        self.began = len(self.request.tokens)
        self.leader: Running | None = None  # who is reading a prefix that this one will copy,
        self.shared = 0  # and its length
        self.drafts: list[int] = []
        self.use(window)

    def use(self, window: Window) -> None:
        request, self.window = self.request, window
        self.decoding = False  # whether its prompt is read, and it draws a token at every step
        self.recall: Recall | None = None
        self.hooks = request.hooks
        if request.edits:
            kept = window.kept if window.offset else request.tokenizer.kept(request.tokens)
            self.hooks = request.edits.hooks(request.dropped + window.offset, kept) + request.hooks

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            self._sampler = Sampler(self.request, self._vocabulary)
        return self._sampler

    @property
    def unread(self) -> int:
        return self.window.length - len(self.slot.tokens)

    def work(self, limit: int) -> "Work":
        """Its next `limit` tokens, at most, and its drafts."""
        request, start, length = self.request, len(self.slot.tokens), self.window.length
        stop = min(length, start + limit)
        targets: list[int] = []
        if not self.decoding:
            targets = request.tokens[max(start + 1, request.unscored) : min(stop + 1, request.prompt_length)]
        draws = 1 + len(self.drafts) if request.sampling.max_tokens and stop == length else 0
        tokens = self.window.tokens(start, stop) + self.drafts
        return Work(self, Segment(self.slot.index, start, tokens, len(targets) + draws, self.hooks), targets, draws)


class Work(NamedTuple):
    """A sequence's part in a step. Its rows are one for each target, then the draws."""

    sequence: Running
    segment: Segment
    targets: list[int]  # the prompt tokens to score
    draws: int
