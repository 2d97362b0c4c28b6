"""Free guesses: after the same few tokens, the model will probably think much as it did last time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from glassgpt.decoding.request import Options, Request

KEYS = (8, 3, 2, 1)  # how many last tokens to match, best first
CAPACITY = 40_000  # keys; about 15 MB
WIDEST = 256  # options; of a wider choice, only the outcome is kept


class Acceptance:
    """How often one kind of draft has lately been right."""

    def __init__(self, prior: float = 0.5) -> None:
        self.right, self.checked = 4 * prior, 4.0

    @property
    def rate(self) -> float:
        return self.right / self.checked

    def record(self, right: int, checked: int) -> None:
        decay = 0.997**checked
        self.right, self.checked = self.right * decay + right, self.checked * decay + checked


class Guess(NamedTuple):
    token: int
    kind: Acceptance
    chance: float  # that this guess and all those before it are right


class Recall:
    """Maps runs of tokens to what came next: a prompt's token, or the options that the model drew from.

    Drawing from remembered options with the present position's noise is right far more often than repeating the
    token that was drawn then.
    """

    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], Options | int] = {}
        self._kinds: dict[tuple[int, bool, bool], Acceptance] = defaultdict(Acceptance)

    def add_prompt(self, prompt: list[int]) -> None:
        self._make_room()
        for length in KEYS[:2]:
            self._next.update(
                zip(zip(*(prompt[i:] for i in range(length)), strict=False), prompt[length:], strict=False)
            )

    def add(self, tokens: list[int], options: Options, outcome: int) -> None:
        self._make_room()
        value = options if 1 < len(options[0]) <= WIDEST else outcome
        for length in KEYS:
            self._next[tuple(tokens[-length:])] = value

    def _make_room(self) -> None:
        if len(self._next) > CAPACITY:
            self._next.clear()

    def guess(self, request: Request, drafts: Sequence[int], limit: int, floor: float) -> list[Guess]:
        """Up to `limit` tokens to follow the drafts, for as long as the chance of all being right is over `floor`."""
        recent, guesses, chance = (*request.tokens[-KEYS[0] :], *drafts), list[Guess](), 1.0
        while len(guesses) < limit and (length := next((n for n in KEYS if recent[-n:] in self._next), 0)):
            found = self._next[recent[-length:]]
            kind = self._kinds[length, isinstance(found, int), request.sampling.greedy]
            chance *= kind.rate
            if chance < floor:
                kind.right += 0.002 * (not guesses) * (1 - kind.rate)  # so that a kind gets another try one day
                break
            token = found if isinstance(found, int) else request.draw(found, len(drafts) + len(guesses))
            guesses.append(Guess(token, kind, chance))
            recent += (token,)
        return guesses


def record(guesses: list[Guess], right: int) -> None:
    """Note that the first `right` guesses were right, and so that the next was wrong."""
    for i, guess in enumerate(guesses[: right + 1]):
        guess.kind.record(i < right, 1)
