"""Keys and values, in cells that slots take as they grow and give back when they are released (a paged cache).

Ctrl-C may land anywhere, so the only record is each slot's list of cells: a cell is free if no list names it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from glassgpt.backend import Ids
from glassgpt.config import ModelConfig

PAGE = 64  # how many cells a slot takes at a time
# The cells that padding reads and writes. A masked value is still multiplied by its weight of 0, so it must be finite.
BLANK, SPARE = 0, 1
RESERVED = 2
NO_CELLS = np.zeros(0, np.int64)


class Cache:
    def __init__(self, config: ModelConfig, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        shape = (2, config.n_kv_heads, config.head_dim)
        self.layers = [torch.zeros((RESERVED, *shape), dtype=dtype, device=device) for _ in range(config.n_layers)]
        self.cells: list[Ids] = [NO_CELLS] * slots  # for each slot, the cell of each position
        self.cell_bytes = math.prod(shape) * dtype.itemsize  # in one layer
        self.capacity = RESERVED  # cells that every layer has, even after an interrupted resize
        self.moves = 0  # how often the layers may have moved in memory

    def bytes_for(self, length: int) -> int:
        return _whole_pages(length) * self.cell_bytes * len(self.layers)

    def reserve(self, slot: int, length: int) -> Ids:
        """The cells of a slot's first `length` positions. New ones are the lowest that are free."""
        if (lacking := _whole_pages(length) - len(self.cells[slot])) > 0:
            free = np.ones(self.capacity + lacking, np.bool_)
            free[:RESERVED] = free[np.concatenate(self.cells)] = False
            new = np.flatnonzero(free)[:lacking]
            if new[-1] >= self.capacity:
                self._resize(2 * int(new[-1]))  # on a CPU, the half that is not written takes no memory
            self.cells[slot] = np.concatenate([self.cells[slot], new])
        return self.cells[slot][:length]

    def copy(self, source: int, target: int, length: int) -> None:
        if source != target:
            sources, targets = self.index(self.cells[source][:length]), self.index(self.reserve(target, length))
            for layer in self.layers:
                layer[targets] = layer[sources]

    def release(self, slot: int) -> None:
        self.cells[slot] = NO_CELLS

    def shrink(self) -> None:
        """Give memory back to the system if most of it, at the end, is free."""
        if 4 * self._end() < self.capacity:
            self._resize(self._end())

    def index(self, cells: Ids) -> Tensor:
        return torch.from_numpy(cells).to(self.layers[0].device)

    def _end(self) -> int:
        """No cell from here on is in use."""
        return int(np.concatenate(self.cells).max(initial=RESERVED - 1)) + 1

    def _resize(self, capacity: int) -> None:
        """A layer at a time, so that there are never two copies of the cache."""
        end = self._end()
        self.capacity, self.moves = min(self.capacity, capacity), self.moves + 1
        for number, layer in enumerate(self.layers):
            resized = layer.new_empty((capacity, *layer.shape[1:]))
            resized[:end] = layer[:end]
            self.layers[number] = resized
        self.capacity = capacity


def _whole_pages(length: int) -> int:
    return -(-length // PAGE) * PAGE
