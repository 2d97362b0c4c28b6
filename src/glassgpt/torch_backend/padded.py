"""Decoding's short segments, padded to one of a few shapes so that a GPU can replay each as a graph."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glassgpt.backend import Segment
from glassgpt.nn import GPTModel
from glassgpt.torch_backend.attention import CachedAttention, Group, causal_mask
from glassgpt.torch_backend.cache import BLANK, PAGE, SPARE, Cache
from glassgpt.torch_backend.graphs import Graphs

PADDING = -1  # the position of a token that only fills the shape


class Shape(NamedTuple):
    lanes: int  # sequences
    width: int  # tokens of each
    reach: int  # positions that they can attend to


class PaddedSteps:
    def __init__(self, model: GPTModel, cache: Cache, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.cache, self.dtype, self.device = model, cache, dtype, device
        gpu = device.type == "cuda"
        self.widest = 64 if gpu else 1  # the longest segment worth padding, which is nearly free on a GPU
        self.most_bytes = 2**30 if gpu else 2**25  # of keys and values that a layer may gather
        self.graphs = Graphs() if gpu else None
        self.fused: Callable[[Tensor, Tensor], Tensor] | None = None  # runs the blocks for a width of 1

    def shape(self, segments: Sequence[Segment], ahead: int = 0) -> Shape:
        width = _round_up(max(len(segment.tokens) for segment in segments), 1, 4)
        end = max(segment.start + len(segment.tokens) for segment in segments) + ahead
        # The fused kernels read no padding, so a long reach costs them nothing.
        reach = _round_up(end, 16 * PAGE, 8) if self.fused and width == 1 else _round_up(end, 2 * PAGE, 2)
        return Shape(_round_up(len(segments), 1, 2), width, reach)

    def suits(self, shape: Shape) -> bool:
        if self.fused and shape.width == 1:
            return True
        return shape.width <= self.widest and shape.lanes * shape.reach * self.cache.cell_bytes <= self.most_bytes

    def lay_out(self, segments: Sequence[Segment], shape: Shape, ahead: int = 0) -> tuple[Tensor, Tensor]:
        """The ids [lanes, width], and their places: each lane's positions, then the first cell of each of its pages."""
        lanes, width, reach = shape
        ids, places = np.zeros((lanes, width), np.int64), np.zeros((lanes, width + reach // PAGE), np.int64)
        places[:, :width] = PADDING
        for lane, (slot, start, tokens, *_) in enumerate(segments):
            length = len(tokens)
            pages = self.cache.reserve(slot, start + length + ahead)[::PAGE]
            ids[lane, :length], places[lane, :length] = tokens, range(start, start + length)
            places[lane, width : width + len(pages)] = pages
        return torch.from_numpy(ids), torch.from_numpy(places)

    def read(self, shape: Shape, ids: Tensor, places: Tensor) -> Tensor:
        """The last block's output [lanes × width, D], in memory that the next step may overwrite."""
        return self.run(shape, partial(self.step, shape.width), ids, places)

    def run(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self.graphs:
            return self.graphs.run(self.cache.moves, key, function, inputs)
        return function(*(one.to(self.device) for one in inputs))

    def step(self, width: int, ids: Tensor, places: Tensor) -> Tensor:
        """No shape depends on a value, and nothing waits for the host."""
        positions = places[:, :width].clamp(min=0)
        x = self.model.embed(ids.flatten(), positions.flatten())
        if self.fused and width == 1:
            return self.fused(x, places)
        cells = (places[:, width:, None] + torch.arange(PAGE, device=x.device)).flatten(1)
        writes = torch.where(places[:, :width] == PADDING, SPARE, cells.gather(1, positions))
        held = torch.arange(cells.shape[1], device=x.device) <= positions.amax(1, keepdim=True)
        group = Group(ids.numel(), torch.where(held, cells, BLANK), causal_mask(positions, cells.shape[1], self.dtype))
        attend = CachedAttention(self.cache, writes.flatten(), [group])
        return self.model.trf_blocks(x[None].to(self.dtype), positions.flatten(), attend)[0]


def _round_up(size: int, smallest: int, factor: int) -> int:
    while smallest < size:
        smallest *= factor
    return smallest
