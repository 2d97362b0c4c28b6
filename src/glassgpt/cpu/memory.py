"""Arrays that start on a cache line."""

import math

import numpy as np
from numpy.typing import DTypeLike


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Zeros. NumPy asks for huge pages for large arrays, and memory is not used until it is touched."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
