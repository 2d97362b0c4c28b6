"""Which tokens each cache slot holds and how much memory it takes: prefix caching, within a budget of bytes."""

import weakref
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from glassgpt import memory
from glassgpt.backend import Backend

MIN_SHARED = 4  # reading fewer tokens again costs less than copying them
IDLE_BYTES, IDLE_SLOTS = 2**30, 8  # past both, old prefixes make way although the budget has room

_alive: list["weakref.ref[Slots]"] = []  # every model's, as they share the process's budget


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of two lists' common prefix, or 0 if it is too short to be worth reusing."""
    if len(a) < MIN_SHARED or a[:MIN_SHARED] != b[:MIN_SHARED]:
        return 0
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[: i + 1] != b[: i + 1])


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # never more than it holds, wherever an interrupt lands
    private: bool = False  # hooks may have changed its keys and values, so they are nobody else's prefix
    room: int = 0  # the positions that it may hold, for which
    bytes: int = 0  # this much of the budget is set aside
    prompt_length: int = 0  # of the last sequence in it,
    caller: int = -1  # and whose that was
    used: int = 0  # when it was last taken, copied or left

    @property
    def is_blank(self) -> bool:
        return self.private or not self.tokens


class Slots:
    """A slot keeps its tokens after its sequence has left, and those least recently used are dropped first.

    The caller says which slots are `busy`. The others are idle.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.all = [Slot(index) for index in range(backend.slots)]
        self._full = backend.cache_bytes(backend.context)
        self._clock = count(1)
        _alive.append(weakref.ref(self, _alive.remove))

    @property
    def bytes(self) -> int:
        return sum(slot.bytes for slot in self.all)

    @property
    def budget(self) -> int:
        """This model's share of the process's budget. Every model gets room for equally many full windows."""
        if self.backend.cache_budget is not None:
            return self.backend.cache_budget
        models = [slots for ref in _alive.copy() if (slots := ref()) and slots.backend.cache_budget is None]
        whole = memory.cache_budget(sum(slots.backend.weight_bytes for slots in models))
        return whole * self._full // max(1, sum(slots._full for slots in models))

    def fits(self, room: int, busy: Collection[Slot]) -> bool:
        """Whether one more slot with this room can be had. The first always can, so that nothing waits for ever."""
        if not busy:
            return True
        needed = self.backend.cache_bytes(room) + sum(slot.bytes for slot in busy)
        return len(busy) < len(self.all) and needed <= self.budget

    def take(self, prefix: list[int], room: int, busy: Collection[Slot], caller: int, replaces: bool = False) -> Slot:
        """An idle slot, holding as much of `prefix` as any slot does. It must `fit`.

        replaces: whether it may overwrite another answer to the same prompt.
        """
        source, length = self._find(prefix)
        if length:
            self.touch(source)
        nothing_lost = length >= (source.prompt_length if replaces else len(source.tokens)) - 1
        if length and source not in busy and (nothing_lost or source.caller == caller):
            slot = source
        else:
            slot = self._least_missed(room, busy, caller)
        if slot is source and length:
            del slot.tokens[length:]
        else:
            slot.tokens = []
            if slot.room > room and 2 * (slot.bytes + sum(other.bytes for other in busy)) > self.budget:
                self._release(slot)  # its memory would otherwise stay as large as its longest sequence made it
        slot.private, slot.caller = False, caller
        self.touch(slot)
        self.reserve(slot, room, busy)
        if slot is not source:
            self._copy(source, slot, length)
        return slot

    def reserve(self, slot: Slot, room: int, busy: Collection[Slot]) -> None:
        if room > slot.room:
            slot.bytes, slot.room = self.backend.cache_bytes(room), room
            self.trim({*busy, slot})

    def trim(self, busy: Collection[Slot]) -> None:
        """Release idle slots until the rest fit the budget."""
        excess = self.bytes - self.budget
        if excess > 0:
            for slot in sorted(self.all, key=lambda slot: (not slot.is_blank, slot.used)):
                if excess > 0 and slot.room and slot not in busy:
                    excess -= slot.bytes
                    self._release(slot)

    def forget(self, busy: Collection[Slot]) -> None:
        for slot in self.all:
            if slot not in busy:
                slot.tokens = []

    def catch_up(self, slot: Slot, prefix: list[int]) -> None:
        """Copy in more of `prefix`, if another slot has read it since."""
        source, length = self._find(prefix)
        if length > len(slot.tokens):
            self._copy(source, slot, length)

    def touch(self, slot: Slot) -> None:
        slot.used = next(self._clock)

    def _find(self, prefix: list[int]) -> tuple[Slot, int]:
        """The slot that holds the most of `prefix`, and least besides, and how much that is."""
        best, most = self.all[0], 0
        for slot in self.all:
            if slot.tokens and not slot.private and slot.tokens[:most] == prefix[:most]:
                goes_on = slot.tokens[most : most + 1] == prefix[most : most + 1]
                length = shared_length(slot.tokens, prefix) if goes_on else most  # the search is slow on a long prefix
                if length > most or (length == most and len(slot.tokens) < len(best.tokens)):
                    best, most = slot, length
        return best, most

    def _least_missed(self, room: int, busy: Collection[Slot], caller: int) -> Slot:
        """A caller reuses its own slots, so that a long job neither fills the memory nor drops others' prefixes."""
        idle = [slot for slot in self.all if slot not in busy]
        used = [slot for slot in idle if slot.room]
        if spent := [slot for slot in used if slot.is_blank or slot.caller == caller]:
            return min(spent, key=lambda slot: (not slot.is_blank, slot.used))
        plenty = len(used) >= IDLE_SLOTS and sum(slot.bytes for slot in used) > IDLE_BYTES
        if used and (len(used) == len(idle) or plenty or self.bytes + self.backend.cache_bytes(room) > self.budget):
            return min(used, key=attrgetter("used"))
        return next(slot for slot in idle if not slot.room)

    def _copy(self, source: Slot, target: Slot, length: int) -> None:
        if prefix := source.tokens[:length]:  # unless making room has just released it
            target.tokens = []
            self.backend.copy(source.index, target.index, length)
            target.tokens = prefix

    def _release(self, slot: Slot) -> None:
        slot.tokens = []
        self.backend.release(slot.index)
        slot.room = slot.bytes = 0
