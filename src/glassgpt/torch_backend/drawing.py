"""Drawing tokens on the device, by the rule of the sampler in decoding/, so that the next step need not wait for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glassgpt.backend import SHORTLIST, Filters
from glassgpt.torch_backend.logits import TIE_ROOM


def candidates_for(filters: Sequence[Filters], vocabulary: int) -> int:
    """How many of each row's likeliest tokens `draw` must look at."""
    most = max(one.top_k if one.temperature else 0 for one in filters)
    return 1 if most == 0 else min(vocabulary, SHORTLIST + TIE_ROOM) if most <= SHORTLIST else vocabulary


def write_orders(filters: Sequence[Filters], lanes: int) -> np.ndarray:
    """int64 [lanes, 5]: room for a key, then the bits of the filters as float64. One array takes one copy."""
    orders = np.ones((lanes, 5))
    orders[: len(filters), 1:] = filters
    return orders.view(np.int64)


def draw(logits: Tensor, numbers: Tensor, orders: Tensor, candidates: int) -> Tensor:
    """int64 [2, lanes]: each row's token, and whether the sampler would surely have drawn the same.

    numbers: `token_numbers`, as int64.
    """
    if candidates == 1:
        best, tokens = logits.max(1)
        return torch.stack([tokens, best.abs() < torch.inf])
    whole = candidates == logits.shape[1]
    values, ids = logits.sort(dim=1, descending=True, stable=True) if whole else logits.topk(candidates)
    temperature, top_k, top_p, min_p = orders[:, 1:].view(torch.float64).T[:, :, None]
    gaps = values.double() - values[:, :1]
    kept = gaps >= gaps.gather(1, top_k.long() - 1)
    weights = (gaps / temperature.clamp(min=1e-30)).exp() * kept
    reached = weights.cumsum(1)
    allowed = kept & (reached - weights <= top_p * reached[:, -1:]) & (weights >= min_p)

    uniform = ((numbers[ids] * orders[:, :1]).double() * 2.0**-64) % 1
    scores = torch.where(allowed, gaps - temperature * (-uniform.log()).log(), -torch.inf)
    best, winners = scores.max(1)
    sure = best.abs() < torch.inf
    if not whole:  # `topk` may have cut a tie, and leaves ties in any order
        sure &= ~kept[:, -1] & (gaps[:, 1] < 0)
    return torch.stack([ids.gather(1, winners[:, None])[:, 0], sure])
