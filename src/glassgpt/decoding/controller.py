"""How many drafts to make.

Drafts never change the text, so the choice can follow the clock: whatever has been giving the most tokens a second.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter

TILE_ROWS = 6  # rows that the CPU engine multiplies at a time
LENGTHS = (1, 2, 3, 4, 5, 8, 10, 11, 17)  # of a chain of drafts; with its newest token, best just within whole tiles
MAX_ROWS = 64  # a check this large is bound by arithmetic on any CPU, so drafts cannot pay
LEAST_CHANCE = 0.12  # below this, a guess is not worth even a nearly free row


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

    def forgive(self) -> None:
        """Raise the rate of a kind that was passed over, so that it gets another try one day."""
        self.right += 0.002 * (1 - self.rate)


class Timings:
    """Recent seconds for a call, by its size."""

    TRUSTED, MEMORY = 2, 500  # samples, and steps

    def __init__(self) -> None:
        self.step = 0
        self._samples: dict[int, list[float]] = defaultdict(list)
        self._latest: dict[int, tuple[int, int]] = {}  # in which step, and at what size

    def record(self, size: int, seconds: float) -> None:
        bucket = self._bucket(size)
        self._latest[bucket] = self.step, size
        self._samples[bucket] = [*self._samples[bucket][-3:], max(seconds, 1e-9)]

    def nearest(self, size: int) -> tuple[int, float]:
        """The largest size up to this one that has been timed lately, and its time. So untried sizes seem cheap."""
        for bucket in range(self._bucket(size), -1, -1):
            if len(self._samples[bucket]) >= self.TRUSTED and self.step - self._latest[bucket][0] < self.MEMORY:
                return self._latest[bucket][1], min(self._samples[bucket])  # noise only ever adds time
        return 0, 1e-6

    @staticmethod
    def _bucket(size: int) -> int:
        return round(3 * math.log2(size))


class Controller:
    """A step is `begin`, then `drafted` if the draft model ran, then `checked`."""

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.model = Acceptance(0.95)  # the draft model's
        self._clock = clock
        self._checks, self._drafts = Timings(), Timings()
        self._lap = 0.0

    def begin(self) -> None:
        self._checks.step = self._drafts.step = self._checks.step + 1
        self._lap = self._clock()

    def drafted(self, sequences: int, length: int) -> None:
        self._drafts.record(sequences, self._seconds() / length)

    def checked(self, rows: int) -> None:
        self._checks.record(rows, self._seconds())

    def longest(self, sequences: int) -> int:
        """The most drafts that each sequence of a batch may have."""
        return min(LENGTHS[-1], MAX_ROWS // sequences - 1)

    def price_of_a_row(self, sequences: int) -> float:
        """What one more row costs, as a fraction of what a token costs: the least chance worth a guess."""
        (few, base), (many, more) = self._checks.nearest(sequences), self._checks.nearest(2 * sequences + 2)
        if few == 0 or many < 1.2 * few:
            return max(LEAST_CHANCE, sequences / (sequences + 16))  # typical, until both have been timed
        return min(0.9, max(LEAST_CHANCE, (more - base) / (many - few) / (base / few)))

    def model_length(self, limits: Sequence[int], chances: Sequence[float]) -> int:
        """How many tokens the draft model should write for each sequence, up to that one's limit.

        0 if the batch's free guesses, which have these chances, are a better bet.
        """
        size, rate = len(limits), min(self.model.rate, 0.999)
        each = self._drafts.nearest(size)[1]

        def speed(length: int) -> float:
            if length == 0:
                return (size + sum(chances)) / self._checks.nearest(size + len(chances))[1]
            counts = [min(length, limit) for limit in limits]
            tokens = sum((1 - rate ** (count + 1)) / (1 - rate) for count in counts)
            return tokens / (max(counts) * each + self._checks.nearest(size + sum(counts))[1])

        return max((0, *LENGTHS), key=speed)

    def _seconds(self) -> float:
        began, self._lap = self._lap, self._clock()
        return self._lap - began
