"""Attention over the cache: the `attend` that the back end hands to the model's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from glassgpt.backend import ATTENTION, Segment
from glassgpt.nn.modern import share_heads
from glassgpt.torch_backend.cache import Cache


class Group(NamedTuple):
    """B sequences that read T tokens each, and attend to R positions each, in one call."""

    tokens: int  # B × T
    cells: Tensor  # [B, R]
    mask: Tensor | None  # [B, 1, T, R], added to the scores; None from position 0, which allows the fastest kernels
    segment: Segment | None = None  # if it is alone in the group


def causal_mask(positions: Tensor, reach: int, dtype: torch.dtype) -> Tensor:
    """For tokens at positions [B, T], what to add to their scores so that none sees a later one: [B, 1, T, reach]."""
    later = torch.arange(reach, device=positions.device) > positions[:, None, :, None]
    return torch.zeros_like(later, dtype=dtype).masked_fill_(later, -torch.inf)


@dataclass(frozen=True)
class CachedAttention:
    """For one forward pass, whose tokens lie end to end in a batch of one."""

    cache: Cache
    writes: Tensor  # the cell of each token
    groups: Sequence[Group]

    def __call__(self, attention: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        stored = self.cache.layers[attention.layer]  # [cells, 2, G, d]
        stored[self.writes] = torch.cat([keys, values]).permute(2, 0, 1, 3)
        mixed = []
        pieces = queries[0].transpose(0, 1).split([group.tokens for group in self.groups])  # each [B × T, H, d]
        for group, piece in zip(self.groups, pieces, strict=True):
            own_queries = piece.unflatten(0, (len(group.cells), -1)).transpose(1, 2)  # [B, H, T, d]
            held = stored.index_select(0, group.cells.flatten()).unflatten(0, group.cells.shape)
            own_keys, own_values = held.permute(2, 0, 3, 1, 4)  # each [B, G, R, d]
            if own_keys.dtype == torch.float32:
                # Softmax ignores what all keys share. In Pythia that part drives scores to 100,000, where float32 is
                # coarse: taking it out first makes the log-probabilities 20 times as accurate.
                own_keys -= own_keys[:, :, :1].clone()
            if group.segment:
                _show_weights(group.segment, attention, own_queries, own_keys)
            heads = _mix(own_queries, own_keys, own_values, group.mask, attention.scale)
            mixed.append(heads.transpose(1, 2).flatten(0, 1))
        return (mixed[0] if len(mixed) == 1 else torch.cat(mixed)).transpose(0, 1)[None]


def _mix(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    shape = queries.shape
    if shape[2] == 1 and mask is not None:  # one token: a group's heads can be rows, and the keys are not repeated
        queries = queries.reshape(*keys.shape[:2], -1, shape[3])
    keys, values = share_heads(keys, queries), share_heads(values, queries)
    mixed = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None, scale=scale)
    return mixed.reshape(shape)


def _show_weights(segment: Segment, attention: Any, queries: Tensor, keys: Tensor) -> None:
    """The fused call never stores its weights, so work them out for the hooks that want them."""
    if hooks := [hook for hook in segment.hooks if (hook.site, hook.layer) == (ATTENTION, attention.layer)]:
        scores = queries.float() @ share_heads(keys, queries).float().mT * attention.scale
        positions = torch.arange(segment.start, keys.shape[2], device=keys.device)[None]
        weights = (scores + causal_mask(positions, keys.shape[2], torch.float32)).softmax(-1)
        for hook in hooks:
            hook.function(segment.start, weights[0].transpose(0, 1).cpu().numpy())
