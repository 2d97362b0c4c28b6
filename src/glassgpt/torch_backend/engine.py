"""The model's own blocks, given an attention that keeps a cache.

Long segments are laid end to end, without padding. Short ones go to padded.py.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from glassgpt.backend import Backend, Filters, Floats, Segment, token_numbers
from glassgpt.checkpoint import Checkpoint
from glassgpt.errors import check_choice, warn
from glassgpt.nn import GPTModel
from glassgpt.torch_backend.attention import CachedAttention, Group, causal_mask
from glassgpt.torch_backend.cache import Cache
from glassgpt.torch_backend.drawing import candidates_for, draw, write_orders
from glassgpt.torch_backend.logits import TorchLogits
from glassgpt.torch_backend.padded import PaddedSteps
from glassgpt.torch_backend.runtime import Runtime, find_device, runs_fused
from glassgpt.torch_backend.sites import Sites

DTYPES = {"exact": torch.float32, "bfloat16": torch.bfloat16}
# Without cuDNN's attention, which builds a plan for every new length.
ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchBackend(Backend):
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        precision: str = "exact",
        threads: int | None = None,
        context: int | None = None,
        model: GPTModel | None = None,
    ) -> None:
        """model: run this one as it is, on that device and in eval mode, and take only the config from `checkpoint`."""
        check_choice(f"precision on device {device}", precision, tuple(DTYPES))
        self.config, self.context = checkpoint.config, context or checkpoint.config.context_length
        self.device, self.dtype = find_device(device), DTYPES[precision]
        self.runtime = Runtime(self.device, threads)
        gpu = self.device.type == "cuda"
        self.slots = 65 if gpu else 16  # one is kept to lend
        self.step_tokens = 4096 if gpu else 512
        self.model = self.runtime.call(self._build, checkpoint) if model is None else model
        self.weight_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        self.cache = self.runtime.call(Cache, self.config, self.slots, self.dtype, self.device)
        self.padded = self.runtime.call(PaddedSteps, self.model, self.cache, self.dtype, self.device)
        self._numbers = torch.tensor(token_numbers(self.config.output_size).view(np.int64), device=self.device)
        if model is None and runs_fused(self.device):
            self.runtime.call(self._fuse)
        if gpu:  # the cache grows by doubling, and activations need room too
            self.cache_budget = torch.cuda.mem_get_info(self.device)[0] // 3
        self.sites: Sites | None = None  # made for the first hook

    def _build(self, checkpoint: Checkpoint) -> GPTModel:
        model = GPTModel.from_checkpoint(checkpoint).requires_grad_(False)
        # The head stays float32: GPT-2's logits lie near -100, where bfloat16 counts in steps of 0.5.
        model.trf_blocks.to(self.dtype)
        return model.to(self.device)

    def _fuse(self) -> None:
        try:
            import triton

            triton.runtime.driver.active.get_current_target()  # which compiles its launcher, with a C compiler
        except Exception as error:
            warn(f"generation will be slower, as Triton cannot run here: {error}")
            return
        from glassgpt.torch_backend.fused.blocks import FusedBlocks

        self.padded.fused, self.most_steps = FusedBlocks(self.model, self.cache), 16

    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> TorchLogits:
        return self._logits(self.runtime.call(self._read, segments, first_layer))

    def write(
        self, segments: Sequence[Segment], filters: Sequence[Filters], keys: Callable[[], list[int]], steps: int
    ) -> Iterator[list[int | None]]:
        padded, call, count = self.padded, self.runtime.call, len(segments)
        shape, candidates = padded.shape(segments, steps - 1), candidates_for(filters, self.config.output_size)
        ids, places = call(padded.lay_out, segments, shape, steps - 1)
        orders, positions = write_orders(filters, shape.lanes), places.numpy()[:count, 0]

        def choose(hidden: Tensor, orders: Tensor) -> Tensor:
            return draw(self._head(hidden), self._numbers, orders, candidates)

        def advance(hidden: Tensor, last: bool) -> tuple[Tensor, Tensor]:
            drawn = padded.run((shape.lanes, candidates), choose, hidden, torch.from_numpy(orders))
            on_host, arrived = drawn.to("cpu", non_blocking=True), self.runtime.mark()
            if not last:  # the device goes straight on, while the caller deals with these tokens
                positions[:] += 1
                hidden = padded.read(shape, drawn[0, :, None], places)
            arrived()
            return hidden, on_host

        self._set_hooks(())
        hidden = call(padded.read, shape, ids, places)
        for step in range(1, steps + 1):
            if candidates > 1:
                orders.view(np.uint64)[:count, 0] = keys()
            hidden, drawn = call(advance, hidden, step == steps)
            yield [token if sure else None for token, sure in zip(*drawn[:, :count].tolist(), strict=True)]

    def cache_bytes(self, length: int) -> int:
        return self.cache.bytes_for(length)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        if not self.padded.graphs:  # moving the cache would mean recording them all again
            self.runtime.call(self.cache.shrink)

    def copy(self, source: int, target: int, length: int) -> None:
        self.runtime.call(self.cache.copy, source, target, length)

    def read_out(self, hidden: Floats) -> TorchLogits:
        return self._logits(torch.tensor(np.ascontiguousarray(hidden), device=self.device))

    def _logits(self, hidden: Tensor) -> TorchLogits:
        return TorchLogits(self.runtime, self._head, self.config.output_size, hidden)

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.out_head(self.model.final_norm(hidden.float()))

    def _read(self, segments: Sequence[Segment], first_layer: int) -> Tensor:
        """The hidden states of the wanted rows, before the final norm."""
        hooked = any(segment.hooks for segment in segments)
        self._set_hooks(segments if hooked else ())
        shape = self.padded.shape(segments)
        if self.padded.suits(shape) and not hooked and not first_layer:
            hidden = self.padded.read(shape, *self.padded.lay_out(segments, shape))
            ends = [lane * shape.width + len(one.tokens) for lane, one in enumerate(segments)]
            return _wanted_rows(hidden, segments, ends)
        with sdpa_kernel(ANY_SHAPE_KERNELS) if self.device.type == "cuda" else nullcontext():
            return self._read_packed(segments, first_layer)

    def _set_hooks(self, segments: Sequence[Segment]) -> None:
        if segments or self.sites:
            self.sites = self.sites or Sites(self.model)
            self.sites.segments = segments

    def _read_packed(self, segments: Sequence[Segment], first_layer: int) -> Tensor:
        groups, positions, writes = [], [], []
        for segment in segments:
            start, end = segment.start, segment.start + len(segment.tokens)
            cells = self.cache.index(self.cache.reserve(segment.slot, end))
            positions.append(torch.arange(start, end, device=self.device))
            writes.append(cells[start:])
            mask = causal_mask(positions[-1][None], end, self.dtype) if start else None
            groups.append(Group(end - start, cells[None], mask, segment))
        ids = torch.from_numpy(np.concatenate([segment.tokens for segment in segments], dtype=np.int64))
        attend = CachedAttention(self.cache, torch.cat(writes), groups)
        hidden = self._run_blocks(ids.to(self.device), torch.cat(positions), attend, first_layer)
        return _wanted_rows(hidden, segments, list(accumulate(group.tokens for group in groups)))

    def _run_blocks(self, ids: Tensor, positions: Tensor, attend: CachedAttention, first_layer: int) -> Tensor:
        blocks = self.model.trf_blocks[first_layer:] if first_layer else self.model.trf_blocks
        x = blocks(self.model.embed(ids[None], positions).to(self.dtype), positions, attend)  # [1, tokens, D]
        if self.sites:
            self.sites.visit("residual", self.config.n_layers, x)
        return x[0]


def _wanted_rows(hidden: Tensor, segments: Sequence[Segment], ends: Sequence[int]) -> Tensor:
    """A copy of each segment's last rows. Slices, because sending an index would make the host wait for the device."""
    return torch.cat([hidden[end - segment.rows : end] for segment, end in zip(segments, ends, strict=True)])
