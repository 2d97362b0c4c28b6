"""CUDA graphs. A decoding step is a long run of tiny kernels, and launching them takes longer than running them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

WARM_UP_RUNS = 2


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]  # a graph reads and writes fixed addresses
    output: Tensor


class Graphs:
    """Records a function's kernels once for each shape, and replays them with one launch."""

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self._pool, self._version = torch.cuda.graph_pool_handle(), 0

    def run(self, version: int, shape: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Return function(*inputs), in memory that the next run may overwrite. Repeating the call must be harmless.

        version: changes whenever a tensor that the function uses has moved, which voids the recordings.
        """
        if version != self._version:
            self.recordings, self._pool, self._version = {}, torch.cuda.graph_pool_handle(), version
        if shape not in self.recordings:
            self.recordings[shape] = self._record(function, [one.to("cuda", copy=True) for one in inputs])
        recording = self.recordings[shape]
        for fixed, given in zip(recording.inputs, inputs, strict=True):
            # From pinned memory, the copy joins the device's queue and the host goes on.
            fixed.copy_(given if given.is_cuda else given.pin_memory(), non_blocking=True)
        recording.graph.replay()
        return recording.output

    def _record(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Recording:
        stream, lasting = _recording_place(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on first use, which cannot be recorded
            # A graph keeps the address of cuBLAS's working memory, which torch.compile frees before it records one of
            # its own. In a pool that lasts, that memory stays valid.
            with torch.cuda.use_mem_pool(lasting):
                square = torch.zeros(16, 16, device="cuda")
                torch.addmm(square[0], square, square @ square)
            for _ in range(WARM_UP_RUNS):
                function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            output = function(*inputs)
        return Recording(graph, inputs, output)


@cache
def _recording_place(device: int) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    return torch.cuda.Stream(device), torch.cuda.MemPool()
