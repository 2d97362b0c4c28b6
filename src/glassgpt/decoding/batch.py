"""Who runs in a step: admission by slots and bytes, fair shares between callers, and preemption."""

from collections import Counter
from operator import attrgetter

from glassgpt.backend import Backend
from glassgpt.decoding.running import Caller, Running, Window, Work
from glassgpt.decoding.slots import Slot, Slots, shared_length

TURN = 1024  # tokens that a sequence may write before it must make way for a caller who has nothing running
LONGEST_FORCED = 32  # tokens; a longer run that a grammar forces is read like a prompt


class Batch:
    """A request is among its caller's waiting ones or running. It joins one before it leaves the other."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.capacity = backend.slots - 1  # so that there is one to lend
        self.slots = Slots(backend)
        self.callers: list[Caller] = []  # any thread may append
        self.running: list[Running] = []  # oldest first
        self.lent: list[Slot] = []
        self.steps = 0

    @property
    def busy_slots(self) -> set[Slot]:
        return {*self.lent, *(one.slot for one in self.running)}

    @property
    def waiting_callers(self) -> list[Caller]:
        return [caller for caller in self.callers.copy() if caller.waiting and caller.last_step >= self.steps]

    def plan(self) -> tuple[list[Work], list[Running]]:
        """Chunks of prompts, up to the step's tokens, and the sequences that are decoding."""
        self.steps += 1
        self.sweep()
        for one in self.running:
            one.drafts = []
            if one.window.length > one.slot.room and one in self.running:
                self._grow(one)
        # Smaller chunks while anyone is decoding, so that a long prompt does not stall their streams.
        tokens = self.backend.step_tokens
        if any(one.decoding for one in self.running):
            tokens = max(1, tokens // 2)
        self._admit(tokens)
        decoding, reading = [], []
        for one in self.running:
            if one.decoding and one.unread <= LONGEST_FORCED:
                decoding.append(one)
            elif not (one.leader or one.request.finish_reason):
                reading.append(one)
        chunks = []
        for one in sorted(reading, key=attrgetter("caller.served")):
            if tokens > 0:
                chunks.append(one.work(tokens))
                tokens -= len(chunks[-1].segment.tokens)
                one.caller.served = self.steps
        return chunks, decoding

    def sweep(self) -> None:
        """Take out the sequences that have finished or paused, and the callers who have none left."""
        for one in self.running:
            if one.request.finish_reason or one.caller.last_step < self.steps:
                self._suspend(one)
        for one in self.running:
            if (leader := one.leader) and (len(leader.slot.tokens) >= one.shared or leader not in self.running):
                self.slots.catch_up(one.slot, one.window.reusable)
                one.leader = None
        served = {one.caller for one in self.running}
        for caller in self.callers.copy():
            closed = not caller.open  # read first: its thread may add requests, and then close it
            while caller.waiting and caller.waiting[0].finish_reason:
                caller.waiting.popleft()
            if closed and not caller.waiting and caller not in served:
                self.callers.remove(caller)

    def repair(self) -> None:
        """After an interrupt, trust only the requests' tokens and the slots'. All start again from those."""
        for one in reversed(self.running):
            if not one.request.finish_reason:
                one.request.repair()
            self._suspend(one)

    def trim(self) -> None:
        self.slots.trim(self.busy_slots)

    def lend(self, room: int, least: int, most: int) -> list[Slot]:
        """Sequences make way for the `least`. The rest must be free, and leave others half of everything."""
        room, mine, budget = min(room, self.backend.context), list[Slot](), self.slots.budget
        while len(mine) < most:
            fits = self.slots.fits(room, self.busy_slots)
            if len(mine) < least:
                if not fits and self.running:
                    self._suspend(self._most_favoured())
                    continue
            elif not fits or 2 * len(mine) >= self.capacity or 2 * sum(slot.bytes for slot in mine) >= budget > 0:
                break
            mine.append(self.slots.take([], room, self.busy_slots, caller=-1))
            self.lent = [*self.lent, mine[-1]]
        return mine

    def _admit(self, tokens: int) -> None:
        """Start a request of the caller with the fewest running, for as long as it has under `tokens` to read."""
        callers = self.waiting_callers
        if not callers:
            return
        shares, unread = Counter(one.caller for one in self.running), Counter[Caller]()
        for one in self.running:
            if not (one.decoding or one.leader):
                unread[one.caller] += one.unread
        while callers := [caller for caller in callers if caller.waiting and unread[caller] < tokens]:
            caller = min(callers, key=lambda caller: (shares[caller], caller.served))
            if caller.waiting[0].finish_reason:
                caller.waiting.popleft()
                continue
            window = Window(caller.waiting[0], self.backend.context)
            if len(self.running) < self.capacity and self.slots.fits(window.room, self.busy_slots):
                new = self._start(caller, window)
                shares[caller] += 1
                if not new.leader:
                    unread[caller] += new.unread
            elif other := self._gives_way(shares[caller], shares):
                self._suspend(other)
                shares[other.caller] -= 1
                other.caller.served = self.steps
            else:
                return  # nobody overtakes, or a long prompt might never find room

    def _start(self, caller: Caller, window: Window) -> Running:
        request, prefix = window.request, window.reusable
        answers = request.sampling.max_tokens > 0 and not request.started
        slot = self.slots.take(prefix, window.room, self.busy_slots, caller.number, replaces=answers)
        new = Running(caller, window, slot, self.backend.config.vocab_size)
        slot.private, slot.prompt_length = bool(new.hooks), min(request.prompt_length, window.length)
        for other in self.running:
            if prefix and not (other.decoding or other.leader or other.hooks):
                shared = shared_length(prefix, other.window.tokens(0, min(len(prefix), other.window.length)))
                if shared > max(new.shared, len(slot.tokens)):
                    new.leader, new.shared = other, shared
        self.running = [*self.running, new]
        caller.waiting.popleft()
        request.started = True
        return new

    def _grow(self, one: Running) -> None:
        """Find room for a sequence that has outgrown its slot or its window."""
        window = Window(one.request, self.backend.context)
        if window.offset != one.window.offset:
            one.slot.tokens, one.slot.prompt_length = [], window.length
            one.use(window)
        while not self.slots.fits(window.room, self.busy_slots - {one.slot}):
            self._suspend(other := self._most_favoured())
            if other is one:
                return
        self.slots.reserve(one.slot, window.room, self.busy_slots)

    def _gives_way(self, share: int, shares: Counter[Caller]) -> Running | None:
        """The sequence, if any, that must give its place to a caller who has `share` running."""
        if self.running and max(shares.values()) > share + 1:
            return self._most_favoured()
        if share == 0:
            return next((one for one in self.running if len(one.request.tokens) - one.began >= TURN), None)
        return None

    def _most_favoured(self) -> Running:
        """The newest sequence of the caller who has the most."""
        shares = Counter(one.caller for one in self.running)
        return max(reversed(self.running), key=lambda one: shares[one.caller])

    def _suspend(self, one: Running) -> None:
        """Its slot keeps its tokens, so if it goes on soon it reads nothing again."""
        if not one.request.finish_reason and one.request not in one.caller.waiting:
            one.caller.waiting.appendleft(one.request)
        self.slots.touch(one.slot)
        self.running = [other for other in self.running if other is not one]
