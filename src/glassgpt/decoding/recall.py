"""Free guesses (n-gram lookup): after the same few tokens, the model will probably think much as it did last time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from glassgpt.decoding.controller import Acceptance
from glassgpt.decoding.sampler import Sampler
from glassgpt.decoding.sampling import Options

KEYS = (8, 3, 2, 1)  # how many last tokens to match, best first
WIDEST = 256  # options; of a wider choice, only the outcome is kept

# From a run of tokens to what came next: a token, or the options that the model drew from. Drawing from remembered
# options with the present noise is right far more often than repeating the token that was drawn then.
Table = Mapping[tuple[int, ...], Options | int]


class Guess(NamedTuple):
    token: int
    kind: Acceptance | None  # None if a grammar forces it
    chance: float  # that this guess and all those before it are right


class Guesswork:
    """What all sequences share. It holds nobody's text, which the speed of another's answer could reveal."""

    def __init__(self) -> None:
        self.samples: Table = {}  # from text that the model wrote unprompted; read only
        self.kinds: dict[tuple[int, bool, bool, bool], Acceptance] = defaultdict(Acceptance)


class Recall:
    """One sequence's guesses, from the text in its own window."""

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
        own, samples = self._own, self._shared.samples
        for length in KEYS:
            key = recent[-length:]
            if key in own or key in samples:
                found = own[key] if key in own else samples[key]
                kind = length, key in own, isinstance(found, int), self._sampler.sampling.greedy
                return found, self._shared.kinds[kind]
        return None


def record(guesses: list[Guess], right: int) -> None:
    """Note that the first `right` guesses were right, and so that the next was wrong."""
    for i, guess in enumerate(guesses[: right + 1]):
        if guess.kind:
            guess.kind.record(i < right, 1)
