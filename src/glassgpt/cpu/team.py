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
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from glassgpt.cpu.compiling import Kernel, routine
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.simd import at, increment, pause, peek, yield_cpu

TAKEN, DONE, JOB = 0, 16, 32  # a job's counters, on separate cache lines
# A member's state. STAGE is the number of the stage's first piece; FROM and TO bound the items in hand.
STAGE, TICKET, WORKING, FROM, TO, LEADER = range(6)
LINGER = 2000  # about a millisecond, in which the next job usually comes; waking a sleeper takes far longer


class Member(NamedTuple):
    """One thread's view of a job."""

    size: int
    counters: np.ndarray
    bell: np.ndarray  # counts the jobs that have started
    state: np.ndarray
    scratch: np.ndarray  # this thread's own float32 memory


@routine
def begin(me: Member) -> None:
    me.state[STAGE], me.state[TICKET], me.state[WORKING] = 0, -1, 0
    if me.state[LEADER]:
        me.bell[0] = me.counters[JOB]


@routine
def claim(me: Member, count: int, pieces_each: int) -> bool:
    """Take my next share of a stage's `count` items, if any is left. Call it until it returns False."""
    state, pieces = me.state, min(count, me.size * pieces_each)
    if state[WORKING]:
        increment(at(me.counters, DONE))
        state[WORKING] = 0
    if state[TICKET] < 0:
        state[TICKET] = increment(at(me.counters, TAKEN))
    piece = state[TICKET] - state[STAGE]
    if piece >= pieces:  # keep the ticket for the stage that it belongs to
        state[STAGE] += pieces
        return False
    wait_for_stage(me)
    state[TICKET], state[WORKING] = -1, 1
    state[FROM], state[TO] = count * piece // pieces, count * (piece + 1) // pieces
    return True


@routine
def share(me: Member) -> range:
    return range(me.state[FROM], me.state[TO])


@routine
def wait_for_stage(me: Member) -> None:
    spins = 0
    while peek(at(me.counters, DONE)) < me.state[STAGE]:
        spins += 1
        if spins < 2000:
            pause()
        else:  # the thread that we wait for may need this CPU
            yield_cpu()


@routine
def end(me: Member) -> None:
    wait_for_stage(me)
    if not me.state[LEADER]:
        for _ in range(LINGER):
            if peek(at(me.bell, 0)) > me.counters[JOB]:
                break
            yield_cpu()


class Team:
    def __init__(self, size: int, scratch_floats: int) -> None:
        self.size, self._scratch_floats = size, scratch_floats
        self._bell = np.zeros(16, np.int64)
        self._leader = self._equipment(leader=True)
        self._inboxes: list[SimpleQueue[Any]] = []
        self._process = 0

    def run(self, kernel: Kernel, *arguments: Any, alone: bool = False) -> None:
        """Call kernel(member, *arguments) on every thread, or on this one `alone`."""
        counters = np.zeros(JOB + 1, np.int64)  # new for each job, so that a latecomer finds its own job finished
        counters[JOB] = self._bell[0] + 1
        me = Member(1 if alone else self.size, counters, *self._leader)
        function = kernel.compiled_for((me, *arguments))
        if not alone and self._process != os.getpid():  # threads do not survive a fork
            self._start()
        try:
            for inbox in () if alone else self._inboxes:
                inbox.put((function, self.size, counters, arguments))
            function(me, *arguments)
        except KeyboardInterrupt:  # see the job through, or the others would still be writing when the next begins
            function(me, *arguments)
            raise

    def _equipment(self, leader: bool) -> tuple[np.ndarray, ...]:
        state = allocate(16, np.int64)
        state[LEADER] = leader
        return self._bell, state, allocate(self._scratch_floats, np.float32)

    def _start(self) -> None:
        self._process, self._inboxes = os.getpid(), [SimpleQueue() for _ in range(self.size - 1)]
        for inbox in self._inboxes:
            equipment = self._equipment(leader=False)
            threading.Thread(target=_serve, args=(inbox, equipment), name="glassgpt-cpu", daemon=True).start()
            weakref.finalize(self, inbox.put, None)


def _serve(inbox: SimpleQueue[Any], equipment: tuple[np.ndarray, ...]) -> None:
    while job := inbox.get():
        function, size, counters, arguments = job
        if inbox.empty():  # otherwise this job is already over
            function(Member(size, counters, *equipment), *arguments)
        del job, arguments  # an idle thread must not keep large results alive


def usable_cpus() -> int:
    """The CPUs that this process may run on, or its container's quota if that is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in (CGROUP / file).read_text().split())
            if quota > 0:
                return min(count, math.ceil(quota / period))
    return count


CGROUP = Path("/sys/fs/cgroup")
