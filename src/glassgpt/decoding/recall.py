"""Free guesses (n-gram lookup): after the same few tokens, the model will probably think much as it did last time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassgpt.backend import Backend, Floats, Ids
from glassgpt.decoding.controller import Acceptance
from glassgpt.decoding.sampler import Sampler
from glassgpt.decoding.sampling import Options

KEYS, SAMPLE_KEYS = (8, 3, 2, 1), (2, 1)  # how many last tokens to match, best first
WIDEST = 256  # options; of a wider choice, only the outcome is kept

Kind = tuple[str, int, bool]  # of a guess: what it was made from, how many tokens matched, and whether it is greedy


class Guess(NamedTuple):
    token: int
    kind: Acceptance | None  # None if a grammar forces it
    chance: float  # that this guess and all those before it are right


class Guesswork:
    """What all sequences share. It holds nobody's text, which the speed of another's answer could reveal."""

    def __init__(self) -> None:
        self.kinds: dict[Kind, Acceptance] = defaultdict(Acceptance)
        self.samples: dict[tuple[int, ...], tuple[Ids, Floats]] = {}  # predictions in text that it wrote unprompted
        self._source: Backend | None = None

    def use_samples_of(self, backend: Backend) -> None:
        if backend is not self._source:
            if samples := backend.samples():
                keys = (tuple(token for token in key if token >= 0) for key in samples.keys.tolist())
                predictions = zip(samples.ids.astype(np.int64), samples.logits, strict=True)
                self.samples = dict(zip(keys, predictions, strict=True))
            self._source = backend


class Recall:
    """One sequence's guesses. It maps runs of its own tokens to what came next: a token, or the model's options.

    Drawing from remembered options with the present noise is right far more often than repeating the token that was
    drawn then.
    """

    def __init__(self, shared: Guesswork, sampler: Sampler, window: list[int]) -> None:
        self._shared, self._sampler, self._tokens = shared, sampler, sampler.request.tokens
        self._own: dict[tuple[int, ...], Options | int] = {}
        for length in KEYS[:2]:
            runs = zip(*(window[i:] for i in range(length)), strict=False)
            self._own.update(zip(runs, window[length:], strict=False))

    def add(self, options: Options, outcome: int) -> None:
        """Note what follows the sequence, before it is appended."""
        value = options if 1 < len(options[0]) <= WIDEST else outcome
        for length in KEYS:
            self._own[tuple(self._tokens[-length:])] = value

    def guess(self, drafts: Sequence[int], limit: int, floor: float) -> list[Guess]:
        """Up to `limit` tokens to follow the drafts, for as long as the chance of all being right is over `floor`."""
        constraint, chain, guesses, chance = self._sampler.constraint, list(drafts), list[Guess](), 1.0
        recent = (*self._tokens[-KEYS[0] :], *drafts)
        while len(guesses) < limit:
            if constraint and (forced := constraint.after(chain).forced):
                token, kind = forced[0], None
            else:
                if not (match := self._look_up(recent)):
                    break
                found, kind = match
                chance *= kind.rate
                if chance < floor:
                    if not guesses:
                        kind.forgive()
                    break
                token = found if isinstance(found, int) else self._sampler.draw(found, chain)
                if constraint and not constraint.after(chain).allows(token):
                    break
            guesses.append(Guess(token, kind, chance))
            chain.append(token)
            recent += (token,)
        return guesses

    def _look_up(self, recent: tuple[int, ...]) -> tuple[Options | int, Acceptance] | None:
        """The longest match in its own text or that in the samples, whichever kind has been right more often."""
        shared, sampling, match = self._shared, self._sampler.sampling, None
        for length in KEYS:
            if (found := self._own.get(recent[-length:])) is not None:
                source = "token" if isinstance(found, int) else "options"
                match = found, shared.kinds[source, length, sampling.greedy]
                break
        for length in SAMPLE_KEYS:
            if prediction := shared.samples.get(recent[-length:]):
                kind = shared.kinds["samples", length, sampling.greedy]
                if match and match[1].rate >= kind.rate:
                    kind.forgive()
                    return match
                if match:
                    match[1].forgive()
                return sampling.filter(*prediction), kind
        return match


def record(guesses: list[Guess], right: int) -> None:
    """Note that the first `right` guesses were right, and so that the next was wrong."""
    for i, guess in enumerate(guesses[: right + 1]):
        if guess.kind:
            guess.kind.record(i < right, 1)
