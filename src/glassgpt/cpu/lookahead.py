"""How far ahead a product of a few rows fetches its weights (the software prefetch distance).

Our fetches compete with the processor's own, and the wrong distance costs a third of the speed. The best one
depends on the processor, the weights and the number of rows. None changes a result, so each kind of job finds its own.
"""

from collections import deque

DISTANCES = 8192, 0, 4096, 2048  # bytes. The first is never far from the best, and 0 leaves it all to the processor
MARGIN, WINS = 0.97, 2  # a rival must take less than this share of the time, this many times running
LONGEST_REST = 64  # jobs between trials


class Lookahead:
    """Now and then a job tries a rival. It is compared with the job just before, as the machine's speed drifts."""

    def __init__(self) -> None:
        self._best, self._rivals = DISTANCES[0], deque(DISTANCES[1:])
        self._wins = self._losses = 0
        self._rest, self._seconds = 1, 0.0

    @property
    def distance(self) -> int:
        """For the next job."""
        return self._best if self._rest else self._rivals[0]

    def record(self, seconds: float) -> None:
        if self._rest:
            self._rest, self._seconds = self._rest - 1, seconds
            return
        if seconds < MARGIN * self._seconds:
            self._rest, self._wins = 1, self._wins + 1
            if self._wins < WINS:
                return
            self._best, self._rivals[0] = self._rivals[0], self._best
        else:
            self._losses += 1
            self._rest = min(LONGEST_REST, 2 * self._losses)
        self._wins = 0
        self._rivals.rotate(-1)
