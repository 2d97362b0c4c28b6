"""What a model's calls return."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glassgpt import display
from glassgpt.backend import Floats
from glassgpt.decoding.request import Request, TokenLogprob
from glassgpt.decoding.scheduler import Scheduler


@dataclass(frozen=True)
class Candidate:
    id: int  # a token's id, or the index of a choice or a label
    text: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    probabilities: Floats = field(repr=False)  # by id: of every token, choice or label
    top: list[Candidate]  # likeliest first
    dropped: int  # tokens cut from a prompt longer than the context

    @classmethod
    def ranking(cls, names: Sequence[str], logprobs: np.ndarray, dropped: int) -> "Prediction":
        """For choices or labels, which are all in `top`."""
        chances, order = np.exp(logprobs), np.argsort(-logprobs, kind="stable").tolist()
        return cls(chances.astype(np.float32), [Candidate(i, names[i], float(chances[i])) for i in order], dropped)

    @property
    def others(self) -> int:
        """How many tokens are not in `top`."""
        return len(self.probabilities) - len(self.top)

    def _repr_html_(self) -> str:
        rest = f"{self.others:,} others" if self.others else ""
        return display.bars([one.text for one in self.top], [one.probability for one in self.top], rest)


@dataclass(frozen=True)
class Generation:
    text: str
    ids: list[int]  # the new tokens, without a closing end-of-text
    finish_reason: str  # "length", or "stop" for a stop string, end-of-text or a complete match of a schema or regex
    dropped: int

    @classmethod
    def of(cls, request: Request) -> "Generation":
        ids = request.generated[: -1 if request.ended_by_eos else None]
        return cls("".join(request.pieces), ids, str(request.finish_reason), request.dropped)


class Stream(Iterator[str]):
    """One text being written. Iterating does the work, and yields the text in whole characters.

    The properties may be read from any thread, at any time.
    """

    def __init__(self, request: Request, scheduler: Scheduler) -> None:
        self.request = request  # for `Model` alone
        # It holds no reference to this object, so dropping a stream stops its work at once.
        self._text = (request.pieces[i] for i in scheduler.stream(request) if request.pieces[i])

    def __next__(self) -> str:
        return next(self._text)

    def cancel(self) -> None:
        self.request.cancel()

    def close(self) -> None:
        """Stop, as a generator does."""
        self.cancel()
        self._text.close()

    @property
    def prompt_ids(self) -> list[int]:
        return self.request.tokens[: self.request.prompt_length]

    @property
    def dropped(self) -> int:
        return self.request.dropped

    @property
    def started(self) -> bool:
        """Whether it has had a place in the batch."""
        return self.request.started

    @property
    def ids(self) -> list[int]:
        """The new tokens so far, with any closing end-of-text."""
        return self.request.generated

    @property
    def pieces(self) -> list[str]:
        """The text that each of those released."""
        return self.request.pieces

    @property
    def logprobs(self) -> list[TokenLogprob]:
        return self.request.logprobs

    @property
    def finish_reason(self) -> str | None:
        """None until everything else is final. Then as in `Generation`, or "cancelled" or "error"."""
        return self.request.finish_reason

    @property
    def error(self) -> Exception | None:
        return self.request.error

    @property
    def result(self) -> Generation:
        """What has been written so far."""
        return Generation.of(self.request)


class Activity(NamedTuple):
    """What a model is doing now, and counts since it was loaded."""

    capacity: int  # sequences that can run at once
    running: int
    waiting: int
    waiting_callers: int
    drafted: int
    drafts_kept: int
    cache_bytes: int
    cache_budget: int

    @classmethod
    def of(cls, scheduler: Scheduler) -> "Activity":
        queue = scheduler.capacity, len(scheduler.running), scheduler.waiting, scheduler.waiting_callers
        cache = scheduler.cache
        return cls(*queue, scheduler.drafts_proposed, scheduler.drafts_kept, cache.bytes, cache.budget)
