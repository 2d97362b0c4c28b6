"""The key-value cache. attention.py describes its layout."""

import os

import numpy as np

from glassgpt.config import ModelConfig
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.target import PANEL, padded

MAX_SLOTS = 65
MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16 * 2**30
BUDGET = min(MEMORY // 4, 16 * 2**30)  # bytes, if every slot were full


class Cache:
    """A slot takes no memory until it is used, and then grows with its sequence."""

    def __init__(self, config: ModelConfig, per_word: int) -> None:
        self.config, self.per_word = config, per_word
        self._heads, self._panels = config.n_layers * config.n_heads, -(-config.head_dim // PANEL)
        self._words = self._panels * PANEL // per_word + (per_word > 1)  # for each position, in each half
        full = 8 * self._heads * self._words * padded(config.context_length)
        self.arrays = [np.empty(0, np.uint32)] * max(2, min(MAX_SLOTS, BUDGET // full))
        self._places = [(0, 0, 0)] * len(self.arrays)

    def reserve(self, slot: int, keep: int, length: int) -> tuple[int, int, int]:
        """Make room for `length` positions, keeping the first `keep`. Returns CACHE, CAPACITY and HALF."""
        if length > self._places[slot][1]:
            capacity = 128
            while capacity < length:
                capacity *= 2 if capacity < 256 else 4  # a late doubling would hold two large copies at once
            capacity = min(capacity, padded(self.config.context_length))
            array = allocate((self._heads, 2, capacity * self._words), np.uint32)
            self._copy(self.arrays[slot], array, keep)
            self.arrays[slot], self._places[slot] = array, (array.ctypes.data, capacity, array.strides[1])
        return self._places[slot]

    def copy(self, source: int, target: int, length: int) -> None:
        self.reserve(target, 0, length)
        self._copy(self.arrays[source], self.arrays[target], length)

    def _copy(self, source: np.ndarray, target: np.ndarray, length: int) -> None:
        if length:
            for old, new in zip(self._parts(source, length), self._parts(target, length), strict=True):
                new[...] = old

    def _parts(self, array: np.ndarray, length: int) -> list[np.ndarray]:
        """Views of the keys, values and scales of the first `length` positions."""
        capacity = array.shape[2] // self._words
        words = capacity * self._panels * PANEL // self.per_word
        keys = array[:, 0, : -(-length // PANEL) * PANEL * -(-self.config.head_dim // self.per_word)]
        values = array[:, 1, :words].reshape(self._heads, self._panels, -1)[:, :, : -(-length // self.per_word) * PANEL]
        return [keys, values, array[:, :, words : words + length]]
