"""Replaying a training step as a CUDA graph.

A step is hundreds of kernels, and for a small model Python takes longer to launch each than the GPU takes to run it.
A graph records them once, with the addresses of their tensors, and then launches them all in one call.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from glassgpt.training.batches import Batch


class Replay:
    """Every step must have a batch of the same shape, and take all else that changes from tensors on the GPU."""

    def __init__(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.inputs: Batch | None = None  # what the graph reads
        self.loss = torch.zeros(())  # and what it writes
        self.finished = torch.cuda.Event()

    def run(self, step: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """`step(batch)`, whose result holds until the next call."""
        if self.inputs is None:
            self.inputs = batch.map(Tensor.cuda)
            return self._run_and_record(step, self.inputs)
        for held, new in zip(self.inputs, batch, strict=True):
            if held is not None and new is not None:
                held.copy_(new, non_blocking=True)
        self.graph.replay()
        # Wait for the step before. The GPU always has work, and the clock that ends a run is only one step ahead of it.
        self.finished.synchronize()
        self.finished.record()
        return self.loss

    def _run_and_record(self, step: Callable[[Batch], Tensor], inputs: Batch) -> Tensor:
        """Recording runs nothing, and allows no compiling or setting up, so the first step is taken as usual."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss = step(inputs)
        # By default, it would be an error that another thread pins the next batch meanwhile.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.loss = step(inputs)
        return loss
