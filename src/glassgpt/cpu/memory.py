"""Arrays that start on a cache line or, if they are large, on a huge page."""

import math

import numpy as np
from numpy.typing import DTypeLike

HUGE_PAGE = 2**21


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Zeros. NumPy asks for huge pages for large arrays, and memory is not used until it is touched."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    alignment = HUGE_PAGE if size >= 2 * HUGE_PAGE else 64
    raw = np.zeros(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)
