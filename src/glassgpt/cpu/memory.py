"""Arrays that start on a cache line or, if they are large, on a huge page."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

HUGE_PAGE = 2**21


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Zeros. A large array takes no memory until it is touched, and gives it all back when it is dropped."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    if size < HUGE_PAGE:
        raw = np.zeros(size + 64, np.uint8)
        start = -raw.ctypes.data % 64
    else:
        try:
            mapping = mmap.mmap(-1, size + HUGE_PAGE, access=mmap.ACCESS_COPY)  # private, so a fork gets its own
        except OSError:
            raise MemoryError(f"cannot allocate {size:,} bytes") from None
        raw = np.frombuffer(mapping, np.uint8)
        start = -raw.ctypes.data % HUGE_PAGE
        ask_for_huge_pages(mapping, start, size - size % HUGE_PAGE)
    return raw[start : start + size].view(dtype).reshape(shape)


def ask_for_huge_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    with suppress(AttributeError, OSError):  # Linux only
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
