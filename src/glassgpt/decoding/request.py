"""One sequence's job and its results."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np

from glassgpt.backend import Floats, Hook, Logits
from glassgpt.decoding.constraint import forced_opening
from glassgpt.decoding.sampling import Sampling, likeliest
from glassgpt.decoding.text import TextStream
from glassgpt.edits import Edits
from glassgpt.errors import GlassGPTError
from glassgpt.tokenizer import Tokenizer

# Makes results of the rows that predict prompt tokens. It takes several requests' rows end to end, and the tokens that
# each one's rows predict, and returns a result for each request. Requests with equal readers share a call, and so a
# pass over the head's weights. It must change nothing, as an interrupted step is taken again.
Reader = Callable[[Logits, list[list[int]]], Sequence[Any]]

NO_EDITS = Edits()


class TokenLogprob(NamedTuple):
    """A token's raw log-probability, before any sampling setting."""

    id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its position

    @classmethod
    def of(cls, token: int, row: Floats, alternatives: int) -> "TokenLogprob":
        peak = row.max()
        norm = float(peak) + math.log(np.exp(row - peak).sum(dtype=np.float64))
        return cls(token, float(row[token]) - norm, [(i, float(row[i]) - norm) for i in likeliest(row, alternatives)])


def read_arrays(logits: Logits, targets: list[list[int]]) -> list[Floats]:
    """The reader that keeps the logits themselves."""
    return np.split(logits.array(), np.cumsum([len(own) for own in targets[:-1]], dtype=np.int64))


def _read_nothing(_: Logits, targets: list[list[int]]) -> list[None]:
    return [None] * len(targets)


@dataclass(frozen=True)
class LogprobReader:
    alternatives: int

    def __call__(self, logits: Logits, targets: list[list[int]]) -> list[list[TokenLogprob]]:
        return [
            [TokenLogprob.of(token, row, self.alternatives) for token, row in zip(own, rows, strict=True)]
            for own, rows in zip(targets, read_arrays(logits, targets), strict=True)
        ]


class Request:
    """A prompt to read, perhaps to score, and perhaps to continue.

    The prompt is valid ids that fit the context. With max_tokens 0 its last token is never read, so it may be one
    longer. The rows that predict its tokens from index `score_from` on go to `reader`, and come back as `results`.
    Without a reader they become `logprobs`, as the generated tokens do if `alternatives` says how many of the likeliest
    tokens to record beside each.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        tokenizer: Tokenizer,
        *,
        score_from: int | None = None,
        reader: Reader | None = None,
        alternatives: int | None = None,
        edits: Edits = NO_EDITS,
        hooks: Sequence[Hook] = (),  # they run after the edits, and may see a position more than once
        choice: int = 0,  # which of several answers with one seed
        dropped: int = 0,  # tokens cut from the front of the prompt
    ) -> None:
        if hooks and sampling.max_tokens == 0 and score_from is None:  # the hooks alone want it read
            score_from, reader = len(prompt) - 1, _read_nothing
        self.sampling, self.tokenizer, self.alternatives, self.dropped = sampling, tokenizer, alternatives, dropped
        self.edits, self.hooks = edits, tuple(hooks)
        self.reader: Reader = reader or LogprobReader(alternatives or 0)
        self.tokens = list(prompt)  # grows as tokens are generated, end-of-text included
        self.prompt_length = len(prompt)
        self.score_from = len(prompt) if score_from is None else score_from
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        if choice:  # not seed + choice, which would repeat the answers of the next seed
            self.seed = Random(f"{self.seed} {choice}").getrandbits(64)

        self.started = False  # whether it has had a slot
        self.pieces: list[str] = []  # the text that each generated token released
        self.ended_by_eos = False
        self.error: GlassGPTError | None = None
        self.finish_reason: str | None = None  # "length", "stop", "cancelled" or "error"; set last, after all results
        self._results: list[tuple[int, Any]] = []  # each with the index of the first token that it leaves unscored
        self._logprobs: list[TokenLogprob] = []  # of the generated tokens
        self._complete_at = 0  # the length at which the text completes its grammar
        self._text = TextStream(sampling.stops)
        self._finish_if_scored()
        if sampling.grammar:
            opening = forced_opening(sampling.grammar, tokenizer)
            if self.skips_forced and len(opening) < sampling.max_tokens:
                for token in opening:  # read with the prompt, which saves a step
                    self.append(token)

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - (len(self.tokens) - self.prompt_length)

    @property
    def unscored(self) -> int:
        """The index of the first prompt token that is still to be scored."""
        return self._results[-1][0] if self._results else self.score_from

    @property
    def skips_forced(self) -> bool:
        """Whether tokens that a grammar forces can do without their logits."""
        return self.alternatives is None and self.unscored >= self.prompt_length

    @property
    def results(self) -> list[Any]:
        """What the reader made of each chunk of the prompt."""
        return [result for _, result in self._results]

    @property
    def logprobs(self) -> list[TokenLogprob]:
        """The scored prompt tokens', then the generated tokens'."""
        if not (self._results and isinstance(self.reader, LogprobReader)):
            return self._logprobs
        return [entry for chunk in self.results for entry in chunk] + self._logprobs

    def cancel(self) -> None:
        """Stop the work, from any thread. The scheduler frees the slot at its next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    # The rest is for the scheduler. A change takes effect in one append, and `repair` completes what follows.

    def add_result(self, count: int, result: Any) -> None:
        self._results.append((self.unscored + count, result))
        self._finish_if_scored()

    def append(self, token: int, row: Floats | None = None, completes: bool = False) -> None:
        """`row` is the whole row that the token was drawn from. It is needed only with `alternatives`."""
        if row is not None and self.alternatives is not None:
            self._logprobs.append(TokenLogprob.of(token, row, self.alternatives))
        if completes:
            self._complete_at = len(self.tokens) + 1
        self.tokens.append(token)
        self._release(len(self.tokens))

    def fail(self, error: GlassGPTError) -> None:
        self.error = error
        self.finish_reason = "error"

    def repair(self) -> None:
        """After an interrupt, work out again all that follows from `tokens` and the results."""
        del self._logprobs[len(self.generated) :]
        self._text = TextStream(self.sampling.stops)
        for length in range(self.prompt_length + 1, len(self.tokens) + 1):
            self._release(length)
        self._finish_if_scored()

    def _release(self, length: int) -> None:
        """Pass the last of the first `length` tokens to the text, and see whether it is the end."""
        token, written = self.tokens[length - 1], length - self.prompt_length
        by_eos = token in self.tokenizer.eos_ids and not self.sampling.ignore_eos
        whole = by_eos or length == self._complete_at
        last = whole or written == self.sampling.max_tokens
        piece = self._text.add(b"" if by_eos else self.tokenizer.token_bytes(token), last)
        if written > len(self.pieces):
            self.pieces.append(piece)
        if last or self._text.stopped:
            self.ended_by_eos = by_eos
            self.finish_reason = "stop" if whole or self._text.stopped else "length"

    def _finish_if_scored(self) -> None:
        if self.sampling.max_tokens == 0 and self.unscored >= self.prompt_length:
            self.finish_reason = "length"
