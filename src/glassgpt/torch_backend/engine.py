"""The model's own blocks, given an attention that keeps a cache.

Long segments are laid end to end, without padding. Short ones, which is what decoding sends, are padded to one of a few
fixed shapes, so that a GPU can replay each shape as a graph.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from glassgpt.backend import Backend, Floats, Segment, Trace
from glassgpt.checkpoint import Checkpoint
from glassgpt.errors import GlassGPTError, check_choice
from glassgpt.nn.model import GPTModel
from glassgpt.nn.weights import from_checkpoint
from glassgpt.torch_backend.cache import Cache
from glassgpt.torch_backend.graphs import Graphs
from glassgpt.torch_backend.logits import TorchLogits
from glassgpt.torch_backend.runtime import Runtime, find_device

DTYPES = {"exact": torch.float32, "bfloat16": torch.bfloat16}
SHORTEST_REACH = 128  # how many positions a padded step attends to, at least
# Without cuDNN's attention, which builds a plan for every new length.
ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

LayerAttend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # takes the layer, queries, keys and values


class TorchBackend(Backend):
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str = "exact", threads: int | None = None):
        check_choice(f"precision on device {device}", precision, tuple(DTYPES))
        self.config, self.context = checkpoint.config, checkpoint.config.context_length
        self.device, self.dtype = find_device(device), DTYPES[precision]
        self.runtime = Runtime(self.device, threads)
        gpu = self.device.type == "cuda"
        try:
            with self.runtime.active():
                self.model = from_checkpoint(checkpoint, GPTModel).requires_grad_(False)
                # The head stays float32: GPT-2's logits lie near -100, where bfloat16 counts in steps of 0.5.
                self.model.trf_blocks.to(self.dtype)
                self.model.to(self.device)
                self.cache = Cache(self.config, self.dtype, self.device)
                self.graphs = Graphs() if gpu else None
        except (torch.OutOfMemoryError, MemoryError):
            raise GlassGPTError(f"the model and its cache do not fit on {device}; free some memory there") from None
        self.slots = len(self.cache.lanes)
        self.step_tokens = 4096 if gpu else 512
        self.padded_width = 64 if gpu else 1  # the longest segment worth padding, which is nearly free on a GPU

    def forward(self, segments: Sequence[Segment], first_layer: int = 0) -> TorchLogits:
        short = all(len(segment.tokens) <= self.padded_width for segment in segments)
        with self.runtime.active():
            hidden = self._read_padded(segments) if short else self._read_packed(segments)
        for slot, start, tokens, *_ in segments:
            self.cache.filled[slot] = start + len(tokens)
        return TorchLogits(self.model, self.runtime, hidden)

    def copy(self, source: int, target: int, length: int) -> None:
        with self.runtime.active():
            self.cache.copy(source, target, length)

    def trace(
        self, slot: int, tokens: Sequence[int], watch: Sequence[tuple[int, int]], off: Sequence[tuple[int, int]]
    ) -> Trace:
        length = len(tokens)
        attention = np.empty((len(watch), length, length), np.float32)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            for index, (watched_layer, head) in enumerate(watch):
                if watched_layer == layer:
                    scores = queries[0, head].float() @ keys[0, head].float().T * self.config.attention_scale(layer)
                    attention[index] = (scores + self._mask(positions, length)).softmax(-1).cpu().numpy()
            mixed = self._attend_segment(Segment(slot, 0, tokens, 0), None, layer, queries, keys, values)
            mixed[:, [head for off_layer, head in off if off_layer == layer]] = 0
            return mixed

        with self.runtime.active(), sdpa_kernel(ANY_SHAPE_KERNELS):
            ids, positions = torch.tensor([tokens], device=self.device), torch.arange(length, device=self.device)
            states = torch.cat(list(self._states(ids, positions, attend))).float().cpu().numpy()
        self.cache.filled[slot] = length
        return Trace(states, attention)

    def read_out(self, hidden: Floats) -> TorchLogits:
        return TorchLogits(self.model, self.runtime, torch.tensor(np.ascontiguousarray(hidden), device=self.device))

    def _states(self, ids: Tensor, positions: Tensor, attend: LayerAttend) -> Iterator[Tensor]:
        """The input of the blocks, then each block's output: [B, T, D]."""
        x = self.model.embed(ids, positions).to(self.dtype)
        yield x
        for block in self.model.trf_blocks:
            x = block(x, positions, lambda attention, *projections: attend(attention.layer, *projections))
            yield x

    def _last_state(self, ids: Tensor, positions: Tensor, attend: LayerAttend) -> Tensor:
        return deque(self._states(ids, positions, attend), maxlen=1)[0].flatten(0, 1)  # [B × T, D]

    def _mask(self, positions: Tensor, reach: int) -> Tensor:
        """What to add to attention scores [..., T, reach] so that no token sees a later one."""
        later = torch.arange(reach, device=self.device) > positions[..., None]
        return torch.zeros_like(later, dtype=self.dtype).masked_fill_(later, -torch.inf)

    def _read_packed(self, segments: Sequence[Segment]) -> Tensor:
        lengths = [len(segment.tokens) for segment in segments]
        ids = np.concatenate([segment.tokens for segment in segments], dtype=np.int64)
        places = np.concatenate([np.arange(start, start + len(tokens)) for _, start, tokens, *_ in segments])
        inputs = torch.from_numpy(np.stack([ids, places])).to(self.device)
        masks = [
            self._mask(positions, segment.start + len(positions)) if segment.start else None
            for segment, positions in zip(segments, inputs[1].split(lengths), strict=True)
        ]

        def attend(layer: int, *projections: Tensor) -> Tensor:
            pieces = zip(segments, masks, *(projection.split(lengths, 2) for projection in projections), strict=True)
            return torch.cat([self._attend_segment(segment, mask, layer, *qkv) for segment, mask, *qkv in pieces], 2)

        with sdpa_kernel(ANY_SHAPE_KERNELS):
            hidden = self._last_state(inputs[:1], inputs[1:], attend)
        return _wanted_rows(hidden, segments, list(accumulate(lengths)))

    def _attend_segment(
        self, segment: Segment, mask: Tensor | None, layer: int, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """A segment that starts at 0 needs no mask, which lets PyTorch use its fastest kernels."""
        all_keys, all_values = self.cache.span(segment.slot, segment.start + len(segment.tokens))[layer]
        all_keys[:, :, segment.start :] = keys
        all_values[:, :, segment.start :] = values
        scale = self.config.attention_scale(layer)
        return F.scaled_dot_product_attention(queries, all_keys, all_values, mask, is_causal=mask is None, scale=scale)

    def _read_padded(self, segments: Sequence[Segment]) -> Tensor:
        lanes = min(_round_up(len(segments), 1, 2), self.slots)
        width = _round_up(max(len(segment.tokens) for segment in segments), 1, 4)
        end = max(segment.start + len(segment.tokens) for segment in segments)
        reach = min(_round_up(end, SHORTEST_REACH, 2), self.config.context_length)
        self.cache.gather([segment.slot for segment in segments], lanes)

        ids, positions, writes = table = np.zeros((3, lanes, width), np.int64)
        writes[:] = self.cache.spare
        ends = []
        for slot, start, tokens, *_ in segments:
            lane, length = self.cache.lanes[slot], len(tokens)
            ids[lane, :length] = tokens
            positions[lane, :length] = writes[lane, :length] = range(start, start + length)
            ends.append(lane * width + length)
        inputs, step = torch.from_numpy(table), partial(self._step, reach)
        hidden = self.graphs.run((lanes, width, reach), step, inputs) if self.graphs else step(inputs.to(self.device))
        return _wanted_rows(hidden, segments, ends)

    def _step(self, reach: int, inputs: Tensor) -> Tensor:
        """Read [lanes, width] tokens. No shape depends on a value, and nothing waits for the host."""
        ids, positions, writes = inputs
        lanes = torch.arange(len(ids), device=self.device)[:, None]
        mask = self._mask(positions, reach)[:, None]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            all_keys, all_values = self.cache.tensor[layer, :, : len(ids)]
            all_keys[lanes, :, writes] = keys.transpose(1, 2)
            all_values[lanes, :, writes] = values.transpose(1, 2)
            scale = self.config.attention_scale(layer)
            return F.scaled_dot_product_attention(
                queries, all_keys[:, :, :reach], all_values[:, :, :reach], mask, scale=scale
            )

        return self._last_state(ids, positions, attend)


def _wanted_rows(hidden: Tensor, segments: Sequence[Segment], ends: Sequence[int]) -> Tensor:
    """A copy of each segment's last rows. Slices, because sending an index would make the host wait for the device."""
    return torch.cat([hidden[end - segment.rows : end] for segment, end in zip(segments, ends, strict=True)])


def _round_up(size: int, smallest: int, factor: int) -> int:
    while smallest < size:
        smallest *= factor
    return smallest
