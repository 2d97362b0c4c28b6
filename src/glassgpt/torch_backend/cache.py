"""Keys and values, in one tensor whose address never changes, as CUDA graphs require."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from glassgpt.config import ModelConfig

GPU_SLOTS, OTHER_SLOTS = 65, 17  # a full batch, and the slot that the scheduler keeps free
OTHER_BYTES = 4 << 30


class Cache:
    """Each slot lives in a lane of the tensor. Slots change lanes, so that a batch can be a slice and not a copy."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.spare = config.context_length  # a position that padding writes to and nothing reads
        lane_shape = (config.n_heads, config.context_length + 1, config.head_dim)
        lane_bytes = config.n_layers * 2 * math.prod(lane_shape) * dtype.itemsize
        if device.type == "cuda":
            slots = min(GPU_SLOTS, torch.cuda.mem_get_info(device)[0] // 2 // lane_bytes)
        else:
            slots = min(OTHER_SLOTS, OTHER_BYTES // lane_bytes)
        self.lanes = list(range(max(slots, 2)))  # by slot
        self.filled = [0] * len(self.lanes)  # positions in use, by slot

        # Zeros, because a masked position is still multiplied by its weight of 0, and leftover memory may be NaN.
        shape = (config.n_layers, 2, len(self.lanes), *lane_shape)  # [layers, keys and values, lanes, H, T, d]
        if device.type == "cpu":  # NumPy's zeros take no memory until they are written
            self.tensor = torch.from_numpy(np.zeros(len(self.lanes) * lane_bytes, np.uint8)).view(dtype).view(shape)
        else:
            self.tensor = torch.zeros(shape, dtype=dtype, device=device)

    def span(self, slot: int, length: int) -> torch.Tensor:
        """A view of a slot's first positions: [layers, 2, 1, H, length, d]."""
        lane = self.lanes[slot]
        return self.tensor[:, :, lane : lane + 1, :, :length]

    def copy(self, source: int, target: int, length: int) -> None:
        if source != target:
            self.span(target, length).copy_(self.span(source, length))
            self.filled[target] = length

    def gather(self, slots: Sequence[int], lanes: int) -> None:
        """Move these slots into the first `lanes` lanes. A batch that goes on decoding moves only once."""
        free = set(range(lanes)) - {self.lanes[slot] for slot in slots}
        for slot in slots:
            if self.lanes[slot] >= lanes:
                self._swap(slot, self.lanes.index(free.pop()))

    def _swap(self, one: int, other: int) -> None:
        length = max(self.filled[one], self.filled[other])
        kept = self.span(one, length).clone()
        self.span(one, length).copy_(self.span(other, length))
        self.span(other, length).copy_(kept)
        self.lanes[one], self.lanes[other] = self.lanes[other], self.lanes[one]
