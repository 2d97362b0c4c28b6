"""The model's own blocks, given an attention that keeps a cache.

Long segments are laid end to end, without padding. Short ones, which is what decoding sends, are padded to one of a few
fixed shapes, so that a GPU can replay each shape as a graph.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from glassgpt.backend import Backend, Floats, Segment
from glassgpt.checkpoint import Checkpoint
from glassgpt.errors import check_choice
from glassgpt.nn import GPTModel
from glassgpt.torch_backend.attention import CachedAttention, Group, causal_mask
from glassgpt.torch_backend.cache import BLANK, SPARE, Cache
from glassgpt.torch_backend.graphs import Graphs
from glassgpt.torch_backend.logits import TorchLogits
from glassgpt.torch_backend.runtime import Runtime, find_device
from glassgpt.torch_backend.sites import Sites

DTYPES = {"exact": torch.float32, "bfloat16": torch.bfloat16}
SHORTEST_REACH = 128  # how many positions a padded step attends to, at least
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
        self.slots = 64 if gpu else 16
        self.step_tokens = 4096 if gpu else 512
        self.padded_width = 64 if gpu else 1  # the longest segment worth padding, which is nearly free on a GPU
        self.padded_bytes = 2**30 if gpu else 2**25  # the most keys and values that a padded layer may gather
        self.model = self.runtime.call(self._build, checkpoint) if model is None else model
        self.weight_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        self.cache = self.runtime.call(Cache, self.config, self.slots, self.dtype, self.device)
        self.graphs = self.runtime.call(Graphs) if gpu else None
        if gpu:  # the cache grows by doubling, and activations need room too
            self.cache_budget = torch.cuda.mem_get_info(self.device)[0] // 3
        self.sites: Sites | None = None  # made for the first hook

    def _build(self, checkpoint: Checkpoint) -> GPTModel:
        model = GPTModel.from_checkpoint(checkpoint).requires_grad_(False)
        # The head stays float32: GPT-2's logits lie near -100, where bfloat16 counts in steps of 0.5.
        model.trf_blocks.to(self.dtype)
        return model.to(self.device)

    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> TorchLogits:
        return self._logits(self.runtime.call(self._read, segments, first_layer))

    def cache_bytes(self, length: int) -> int:
        return self.cache.bytes_for(length)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        if not self.graphs:  # moving the cache would mean recording them all again
            self.runtime.call(self.cache.shrink)

    def copy(self, source: int, target: int, length: int) -> None:
        self.runtime.call(self.cache.copy, source, target, length)

    def read_out(self, hidden: Floats) -> TorchLogits:
        return self._logits(torch.tensor(np.ascontiguousarray(hidden), device=self.device))

    def _logits(self, hidden: Tensor) -> TorchLogits:
        return TorchLogits(self.runtime, self._head, self.config.output_size, hidden)

    @torch.no_grad()
    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.out_head(self.model.final_norm(hidden.float()))

    @torch.no_grad()
    def _read(self, segments: Sequence[Segment], first_layer: int) -> Tensor:
        """The hidden states of the wanted rows, before the final norm."""
        hooked = any(segment.hooks for segment in segments)
        if hooked or self.sites:
            self.sites = self.sites or Sites(self.model)
            self.sites.segments = segments if hooked else ()
        lanes = _round_up(len(segments), 1, 2)
        width = _round_up(max(len(segment.tokens) for segment in segments), 1, 4)
        end = max(segment.start + len(segment.tokens) for segment in segments)
        reach = min(_round_up(end, SHORTEST_REACH, 2), self.context)
        small = width <= self.padded_width and lanes * reach * self.cache.cell_bytes <= self.padded_bytes
        if small and not hooked and not first_layer:
            return self._read_padded(segments, lanes, width, reach)
        with sdpa_kernel(ANY_SHAPE_KERNELS) if self.device.type == "cuda" else nullcontext():
            return self._read_packed(segments, first_layer)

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

    def _read_padded(self, segments: Sequence[Segment], lanes: int, width: int, reach: int) -> Tensor:
        table = np.zeros((lanes, 3 * width + reach), np.int64)  # one array, so one copy to the device
        ids, positions, writes, reads = np.split(table, [width, 2 * width, 3 * width], axis=1)
        writes[:], reads[:] = SPARE, BLANK
        for lane, (slot, start, tokens, *_) in enumerate(segments):
            cells, length = self.cache.reserve(slot, start + len(tokens)), len(tokens)
            ids[lane, :length], positions[lane, :length] = tokens, range(start, start + length)
            writes[lane, :length], reads[lane, : len(cells)] = cells[start:], cells
        inputs, step = torch.from_numpy(table), partial(self._step, width)
        if self.graphs:
            hidden = self.graphs.run(self.cache.capacity, (lanes, width, reach), step, inputs)
        else:
            hidden = step(inputs.to(self.device))
        return _wanted_rows(hidden, segments, [lane * width + len(one.tokens) for lane, one in enumerate(segments)])

    def _step(self, width: int, inputs: Tensor) -> Tensor:
        """Read [lanes, width] tokens. No shape depends on a value, and nothing waits for the host."""
        ids, positions, writes, reads = inputs.tensor_split([width, 2 * width, 3 * width], dim=1)
        group = Group(ids.numel(), reads.contiguous(), causal_mask(positions, reads.shape[1], self.dtype))
        attend = CachedAttention(self.cache, writes.flatten(), [group])
        return self._run_blocks(ids.flatten(), positions.flatten(), attend)

    def _run_blocks(self, ids: Tensor, positions: Tensor, attend: CachedAttention, first_layer: int = 0) -> Tensor:
        blocks = self.model.trf_blocks[first_layer:] if first_layer else self.model.trf_blocks
        x = blocks(self.model.embed(ids[None], positions).to(self.dtype), positions, attend)  # [1, tokens, D]
        if self.sites:
            self.sites.visit("residual", self.config.n_layers, x)
        return x[0]


def _wanted_rows(hidden: Tensor, segments: Sequence[Segment], ends: Sequence[int]) -> Tensor:
    """A copy of each segment's last rows. Slices, because sending an index would make the host wait for the device."""
    return torch.cat([hidden[end - segment.rows : end] for segment, end in zip(segments, ends, strict=True)])


def _round_up(size: int, smallest: int, factor: int) -> int:
    while smallest < size:
        smallest *= factor
    return smallest
