"""CUDA graphs. A decoding step is some 200 tiny kernels, and launching them takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_RUNS = 2


class Graph:
    """Records the kernels of `function(inputs)` once, and replays them with one launch.

    The function runs several times on the first inputs, so running it twice must do no more than running it once.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], inputs: Tensor, pool: "torch.cuda._POOL_HANDLE") -> None:
        self.inputs = inputs.cuda()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on first use, which cannot be recorded
            for _ in range(WARM_UP_RUNS):
                function(self.inputs)
        torch.cuda.current_stream().wait_stream(stream)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
            self.output = function(self.inputs)

    def __call__(self, inputs: Tensor) -> Tensor:
        """The result lives in memory that the next replay of any graph in the pool may overwrite."""
        self.inputs.copy_(inputs)
        self.graph.replay()
        return self.output
