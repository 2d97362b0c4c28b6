"""Free guesses (n-gram lookup): after the same few tokens, the model will probably think much as it did last time."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassgpt.backend import Backend, Floats, Ids
from glassgpt.decoding.controller import Acceptance
from glassgpt.decoding.sampler import Sampler
from glassgpt.decoding.sampling import Options

KEYS, SAMPLE_KEYS = (8, 3, 2, 1), (2, 1)  # how many last tokens to match, best first
LEADS = 0.7, 2, 4  # in nats
WIDEST = 256  # options; of a wider choice, only the outcome is kept

# Of a guess: what it was made from, how many tokens matched, how clearly it won, and whether it is greedy.
Kind = tuple[str, int, int, bool]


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
                if not (candidates := self._candidates(recent, chain)):
                    break
                token, kind = max(candidates, key=lambda candidate: candidate[1].rate)
                for _, other in candidates:
                    if other is not kind:
                        other.forgive()
                chance *= kind.rate
                if chance < floor:
                    if not guesses:
                        kind.forgive()
                    break
                if constraint and not constraint.after(chain).allows(token):
                    break
            guesses.append(Guess(token, kind, chance))
            chain.append(token)
            recent += (token,)
        return guesses

    def _candidates(self, recent: tuple[int, ...], chain: list[int]) -> list[tuple[int, Acceptance]]:
        """A token from the longest match in its own text, and one from that in the samples, each with its kind."""
        sampling, matches, candidates = self._sampler.sampling, list[tuple[str, int, Options | int]](), []
        if length := next((n for n in KEYS if recent[-n:] in self._own), 0):
            matches.append(("own", length, self._own[recent[-length:]]))
        if length := next((n for n in SAMPLE_KEYS if recent[-n:] in self._shared.samples), 0):
            matches.append(("samples", length, sampling.filter(*self._shared.samples[recent[-length:]])))
        for source, length, found in matches:
            token, lead = (found, -1) if isinstance(found, int) else self._draw(found, chain)
            candidates.append((token, self._shared.kinds[source, length, lead, sampling.greedy]))
        return candidates

    def _draw(self, options: Options, chain: list[int]) -> tuple[int, int]:
        """The winner, and how many of LEADS it is ahead by. One that wins by far would also win if the odds moved."""
        ids, scores = self._sampler.noise.add_to(options, chain)
        best = scores.argmax()
        lead = scores[best] - np.partition(scores, -2)[-2] if len(ids) > 1 else np.inf
        return int(ids[best]), bisect(LEADS, lead)


def record(guesses: list[Guess], right: int) -> None:
    """Note that the first `right` guesses were right, and so that the next was wrong."""
    for i, guess in enumerate(guesses[: right + 1]):
        if guess.kind:
            guess.kind.record(i < right, 1)
