"""The key-value cache. attention.py describes its layout."""

import numpy as np

from glassgpt.config import ModelConfig
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.target import BLOCK, PANEL, padded

MAX_SLOTS = 65
BUDGET = 6 * 2**30  # bytes, if every slot were full


class Cache:
    """A slot takes no memory until it is used, and then doubles as its sequence grows."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.padded_width = -(-config.head_dim // PANEL) * PANEL
        full = 8 * config.n_layers * config.n_heads * self.padded_width * padded(config.context_length)
        self.arrays = [np.empty(0, np.float32)] * max(2, min(MAX_SLOTS, BUDGET // full))
        self.places = [(0, 0)] * len(self.arrays)  # each slot's address and capacity

    def reserve(self, slot: int, keep: int, length: int) -> tuple[int, int]:
        """Make room for `length` positions, keeping the first `keep`. Returns the address and the capacity."""
        if length > self.places[slot][1]:
            capacity = min(max(BLOCK, 1 << (length - 1).bit_length()), padded(self.config.context_length))
            array = allocate((self.config.n_layers * self.config.n_heads, 2, capacity * self.padded_width))
            self._copy(self.arrays[slot], array, keep)
            self.arrays[slot], self.places[slot] = array, (array.ctypes.data, capacity)
        return self.places[slot]

    def copy(self, source: int, target: int, length: int) -> None:
        self.reserve(target, 0, length)
        self._copy(self.arrays[source], self.arrays[target], length)

    def _copy(self, source: np.ndarray, target: np.ndarray, length: int) -> None:
        if length:
            keys = -(-length // PANEL) * PANEL * self.config.head_dim
            target[:, 0, :keys] = source[:, 0, :keys]
            old, new = (array[:, 1].reshape(len(array), self.padded_width // PANEL, -1) for array in (source, target))
            new[:, :, : length * PANEL] = old[:, :, : length * PANEL]
