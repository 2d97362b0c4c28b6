"""Which tokens each cache slot holds, so that a shared prefix is read only once."""

from bisect import bisect_left
from collections.abc import Sequence

from glassgpt.backend import Backend

MIN_SHARED = 4  # reading fewer tokens again costs less than copying them


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of two lists' common prefix, or 0 if it is too short to be worth reusing."""
    if len(a) < MIN_SHARED or a[:MIN_SHARED] != b[:MIN_SHARED]:
        return 0
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[: i + 1] != b[: i + 1])


class Slots:
    """A slot keeps its tokens after its request ends, until another request takes it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.held: list[list[int]] = [[] for _ in range(backend.slots)]

    def take(self, tokens: list[int], busy: set[int]) -> int:
        """Choose a slot that is not busy, and leave in it the longest prefix of `tokens` that any slot holds."""
        source, length = self._best(tokens)
        # The lowest free slot, so that memory follows the number of sequences that have run at once.
        slot = source if length and source not in busy else next(s for s in range(len(self.held)) if s not in busy)
        self._fill(slot, source, length)
        return slot

    def catch_up(self, slot: int, tokens: list[int]) -> None:
        """Copy in a longer prefix of `tokens`, if another slot has read one since."""
        source, length = self._best(tokens)
        if length > len(self.held[slot]):
            self._fill(slot, source, length)

    def _best(self, tokens: list[int]) -> tuple[int, int]:
        lengths = [shared_length(held, tokens) if held else 0 for held in self.held]
        return lengths.index(max(lengths)), max(lengths)

    def _fill(self, slot: int, source: int, length: int) -> None:
        prefix = self.held[source][:length]
        if length and slot != source:
            self.held[slot] = []  # true even if the copy is interrupted
            self.backend.copy(source, slot, length)
        self.held[slot] = prefix
