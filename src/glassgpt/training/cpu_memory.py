"""Keeping freed memory for the next step.

glibc hands each large block back to the system, and the next step then pays a page fault for every 4 KB that it
touches: about a third of the time of training on a CPU. With any other C library, nothing here has an effect.
"""

import ctypes
import platform
from pathlib import Path
from typing import Self

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
# The settings cannot be read. These are what the defaults grow to in a program with large arrays.
USUAL_TRIM_THRESHOLD, USUAL_MMAP_THRESHOLD, USUAL_MMAP_MAX = 2**26, 2**25, 2**16
SLACK = 1.15


class KeptMemory:
    def __init__(self, wanted: bool) -> None:
        self.libc = ctypes.CDLL(None) if wanted and platform.libc_ver()[0] == "glibc" else None
        self.needed = 0  # the most pages that a step has taken, starting with none to spare
        self.to_measure = 3  # steps; the first is smaller than the rest, as the optimiser has no state yet

    def __enter__(self) -> Self:
        if self.libc:
            self.libc.mallopt(M_MMAP_THRESHOLD, USUAL_MMAP_THRESHOLD)
            self.libc.mallopt(M_MMAP_MAX, 0)
            self.libc.mallopt(M_TRIM_THRESHOLD, -1)
        return self

    def __exit__(self, *_: object) -> None:
        if self.libc:
            self.libc.mallopt(M_MMAP_MAX, USUAL_MMAP_MAX)
            self.libc.mallopt(M_TRIM_THRESHOLD, USUAL_TRIM_THRESHOLD)
        self.release()

    def after_step(self) -> None:
        """Batches of changing shapes leave holes that nothing fits. Give them back before they add up."""
        if not self.libc:
            return
        resident = int(Path("/proc/self/statm").read_bytes().split()[1])
        if self.to_measure:
            self.needed, self.to_measure = max(self.needed, resident), self.to_measure - 1
        elif resident > SLACK * self.needed:
            self.libc.mallopt(M_MMAP_MAX, USUAL_MMAP_MAX)  # large blocks still reuse holes, but grow the heap no more
            self.release()

    def release(self) -> None:
        if self.libc:
            self.libc.malloc_trim(0)
            self.to_measure = max(1, self.to_measure)
