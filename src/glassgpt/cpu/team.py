"""Threads that run one kernel together.

Every thread runs the whole kernel, which is a series of stages cut into pieces. Pieces are numbered through all stages
and taken from one counter; a piece starts when all pieces of earlier stages are done. So nobody waits for a thread that
has not arrived, and the caller alone can finish the job. Numba's own pools are not used: depending on the one that is
installed, they abort when two threads call at once, die after a fork, or change PyTorch's thread count.
"""

import math
import os
import threading
import weakref
from collections import defaultdict
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from glassgpt.cpu.compiling import Kernel, routine
from glassgpt.cpu.lookahead import Lookahead
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.simd import at, increment, pause, peek, prefetch, yield_cpu
from glassgpt.cpu.target import ROWS

TAKEN, DONE, BEGUN, JOB = 0, 16, 32, 33  # a job's counters; the busy ones have their own cache lines
# A member's state. STAGE is the number of the stage's first piece; FROM and TO bound the items in hand.
STAGE, TICKET, WORKING, FROM, TO, LEADER = range(6)
STATE = 8
LINGER = 2000  # about a millisecond, in which the next job usually comes; waking a sleeper takes far longer
# Threads join a job one by one, as each needs the interpreter's lock, and one reads this many bytes of weights in the
# time that takes. So the best number of threads is the root of a job's size in these units.
JOINING = 2**19


class Member(NamedTuple):
    """One thread's view of a job."""

    size: int
    lookahead: int  # bytes: see lookahead.py
    counters: np.ndarray
    latest_job: np.ndarray  # [1]: the number of the last job to begin
    state: np.ndarray
    scratch: np.ndarray  # this thread's own float32 memory


@routine
def begin(me: Member) -> bool:
    """Whether to do the job. None starts before its caller is in compiled code, where Ctrl-C cannot cut it short."""
    me.state[STAGE], me.state[TICKET], me.state[WORKING] = 0, -1, 0
    if me.state[LEADER]:
        me.latest_job[0] = me.counters[JOB]
        increment(at(me.counters, BEGUN))
    for _ in range(LINGER):
        if peek(at(me.counters, BEGUN)):
            return True
        yield_cpu()
    return False


@routine
def claim(me: Member, count: int, rounds: int) -> bool:
    """Take my next share of a stage's `count` items, if any is left. Call it until it returns False."""
    found = take(me, count, rounds)
    if found:
        wait_for_stage(me, 0, 0)
    return found


@routine
def take(me: Member, count: int, rounds: int) -> bool:
    """`claim`, without waiting for the stage to open.

    Each round has a piece for every thread, half as large as in the round before, so that a slow core holds up the
    others for a small piece at most.
    """
    state, size = me.state, me.size
    if state[WORKING]:
        increment(at(me.counters, DONE))
        state[WORKING] = 0
    while rounds > 1 and count < size << (rounds - 1):
        rounds -= 1
    pieces = min(count, size * rounds)
    if state[TICKET] < 0:
        state[TICKET] = increment(at(me.counters, TAKEN))
    piece = state[TICKET] - state[STAGE]
    if piece >= pieces:  # keep the ticket for the stage that it belongs to
        state[STAGE] += pieces
        return False
    state[TICKET], state[WORKING] = -1, 1
    for edge in range(2):
        turn, place = divmod(piece + edge, min(size, count))
        parts = min(size, count) << (rounds - 1)  # of the last round's size
        left = (parts >> turn) - place * max(1, 1 << rounds >> (turn + 2)) if turn < rounds else 0
        state[FROM + edge] = count - count * left // parts
    return True


@routine
def by_myself(me: Member) -> Member:
    """A team of one, to run several stages on my share without meeting the others."""
    own = me.state[STATE:]
    own[:] = 0
    own[TICKET] = -1
    return Member(1, me.lookahead, own[STATE:], me.latest_job, own, me.scratch)


@routine
def share(me: Member) -> range:
    return range(me.state[FROM], me.state[TO])


@routine
def wait_for_stage(me: Member, ahead: int, amount: int) -> None:
    """Meanwhile, fetch up to `amount` bytes from address `ahead`."""
    spins, stop = 0, ahead + amount
    while peek(at(me.counters, DONE)) < me.state[STAGE]:
        spins += 1
        if ahead < stop:
            prefetch(ahead, 1024)
            ahead += 1024
        elif spins < 2000:
            pause()
        else:  # the thread that we wait for may need this CPU
            yield_cpu()


@routine
def end(me: Member) -> None:
    wait_for_stage(me, 0, 0)
    if not me.state[LEADER]:
        for _ in range(LINGER):
            if peek(at(me.latest_job, 0)) > me.counters[JOB]:
                break
            yield_cpu()


class Team:
    def __init__(self, size: int, scratch_floats: int) -> None:
        self.size, self._scratch_floats = size, scratch_floats
        self._latest_job = np.zeros(16, np.int64)
        self._leader = self._equipment(leader=True)
        self._inboxes: list[SimpleQueue[Any]] = []
        self._process = 0
        self._lookaheads: dict[tuple[Kernel, int, int], Lookahead] = defaultdict(Lookahead)

    def run(self, kernel: Kernel, weight_bytes: int, rows: int, *arguments: Any) -> None:
        """Call kernel(member, *arguments) on as many threads as a product of that size can use."""
        size = max(1, min(self.size, math.isqrt(weight_bytes * (8 + rows) // 8 // JOINING)))
        counters = np.zeros(JOB + 1, np.int64)  # new for each job, so that a latecomer finds its own job finished
        counters[JOB] = self._latest_job[0] + 1
        lookahead = self._lookaheads[kernel, weight_bytes, rows] if rows <= ROWS else Lookahead()
        me = Member(size, lookahead.distance, counters, *self._leader)
        function = kernel.compiled_for((me, *arguments))
        if size > 1:
            if self._process != os.getpid():  # threads do not survive a fork
                self._start()
            for inbox in self._inboxes[: size - 1]:
                inbox.put((function, (size, me.lookahead, counters), arguments))
        began = perf_counter()
        function(me, *arguments)
        lookahead.record(perf_counter() - began)

    def _equipment(self, leader: bool) -> tuple[np.ndarray, ...]:
        state = allocate(2 * STATE + JOB + 1, np.int64)  # with room for `by_myself`
        state[LEADER] = leader
        return self._latest_job, state, allocate(self._scratch_floats, np.float32)

    def _start(self) -> None:
        self._inboxes = [SimpleQueue() for _ in range(self.size - 1)]
        for inbox in self._inboxes:
            weakref.finalize(self, inbox.put, None)
            equipment = self._equipment(leader=False)
            threading.Thread(target=_serve, args=(inbox, equipment), name="glassgpt-cpu", daemon=True).start()
        self._process = os.getpid()


def _serve(inbox: SimpleQueue[Any], equipment: tuple[np.ndarray, ...]) -> None:
    while job := inbox.get():
        function, shared, arguments = job
        if inbox.empty():  # otherwise this job is already over
            function(Member(*shared, *equipment), *arguments)
        del job, arguments  # an idle thread must not keep large results alive
