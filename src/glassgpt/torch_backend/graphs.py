"""CUDA graphs. A decoding step is some 200 tiny kernels, and launching them takes longer than running them."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

WARM_UP_RUNS = 2


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # a graph reads and writes fixed addresses
    output: Tensor


class Graphs:
    """Records a function's kernels once for each shape, and replays them with one launch."""

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._version = 0

    def run(self, version: int, shape: Hashable, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return function(inputs), in memory that the next run may overwrite. Repeating the call must be harmless.

        version: changes whenever a tensor that the function uses has moved, which voids the recordings.
        """
        if version != self._version:
            self.recordings, self._pool, self._version = {}, torch.cuda.graph_pool_handle(), version
        if shape not in self.recordings:
            self.recordings[shape] = self._record(function, inputs.cuda())
        recording = self.recordings[shape]
        recording.inputs.copy_(inputs)
        recording.graph.replay()
        return recording.output

    def _record(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Recording:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # libraries set themselves up on first use, which cannot be recorded
            for _ in range(WARM_UP_RUNS):
                function(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            output = function(inputs)
        return Recording(graph, inputs, output)
