"""Attention for one new token of each sequence, read straight from the cache's pages.

A program is one head or, if heads are too few to fill the GPU, a share of its pages (flash decoding).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from glassgpt.config import ModelConfig
from glassgpt.torch_backend.cache import PAGE
from glassgpt.torch_backend.fused.launching import overlapping, wait

PROGRAMS, MOST_SHARES = 256, 16


def attend(qkv: Tensor, places: Tensor, stored: Tensor, config: ModelConfig, module: Any) -> Tensor:
    """Normalise and rotate the queries and keys, add the keys and values to `stored`, and mix.

    places: for each sequence, its token's position (-1 for padding), and then the first cell of each of its pages.
    """
    lanes, heads, dim, options = len(qkv), config.n_heads, config.head_dim, overlapping(qkv)
    shares = min(MOST_SHARES, triton.next_power_of_2(triton.cdiv(PROGRAMS, lanes * heads)))
    out = qkv.new_empty(lanes, heads * dim)
    parts = out if shares == 1 else qkv.new_empty(lanes * heads * shares, dim + 2, dtype=torch.float32)
    norms = (module.q_norm.scale, module.k_norm.scale) if config.qk_norm else (None, None)
    frequencies = module.rotary.frequency_bits.view(torch.float32) if config.rotary_dim else None
    sizes = dim, triton.next_power_of_2(dim), shares
    _attend[heads, lanes, shares](
        qkv, places, places.stride(0), stored, parts, module.scale, *norms, config.norm_eps, frequencies,
        heads, config.n_kv_heads, config.rotary_dim // 2, PAGE, *sizes, **options,
    )  # fmt: skip
    if shares > 1:
        _join[(lanes * heads,)](parts, out, *sizes, num_warps=1, **options)
    return out


@triton.jit(do_not_specialize=["stride"])
def _attend(
    qkv: tensor, places: tensor, stride: tensor, stored: tensor, out: tensor, scale: tensor, q_norm: tensor,
    k_norm: tensor, eps: tensor, frequencies: tensor, HEADS: constexpr, KV_HEADS: constexpr, PAIRS: constexpr,
    PAGE: constexpr, DIM: constexpr, WIDTH: constexpr, SHARES: constexpr, EARLY: constexpr,
) -> None:  # fmt: skip
    head, lane, share, channel = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.arange(0, WIDTH)
    kv_head, real = head // (HEADS // KV_HEADS), channel < DIM
    position, pages = tl.load(places + lane * stride).to(tl.int32), places + lane * stride + 1
    VALUES: constexpr = KV_HEADS * DIM  # a cell's values follow its keys
    keys = stored + kv_head * DIM + channel  # of cell 0
    own = keys + (tl.load(pages + position // PAGE, position >= 0, 0) + position % PAGE) * (2 * VALUES)
    angles = 0.0
    if frequencies is not None:
        angles = position.to(tl.float32) * tl.load(frequencies + channel % PAIRS, channel < 2 * PAIRS, 0.0)
    cos, sin = tl.cos(angles), tl.sin(angles)
    page = share
    their_keys, their_values = _read_page(keys, real, pages, page, position, VALUES, PAGE)

    wait(EARLY)
    qkv += lane * (HEADS + 2 * KV_HEADS) * DIM
    query = _place(qkv + head * DIM, q_norm, eps, cos, sin, DIM, PAIRS, WIDTH) * scale
    key = _place(qkv + (HEADS + kv_head) * DIM, k_norm, eps, cos, sin, DIM, PAIRS, WIDTH).to(stored.dtype.element_ty)
    value = tl.load(qkv + (HEADS + KV_HEADS + kv_head) * DIM + channel, real, 0.0)
    writes = real & (head % (HEADS // KV_HEADS) == 0) & (share == 0) & (position >= 0)  # the others have their own copy
    tl.store(own, key, writes)
    tl.store(own + VALUES, value, writes)

    # A softmax in one pass. Scores are relative to the token's own, which keeps them accurate if all keys share much.
    best, total = 0.0, (share == 0).to(tl.float32)
    mixed = total * value.to(tl.float32)
    while page * PAGE < position:
        scores = tl.sum((their_keys.to(tl.float32) - key.to(tl.float32)[None, :]) * query[None, :], 1)
        scores = tl.where(page * PAGE + tl.arange(0, PAGE) < position, scores, -float("inf"))
        values, page = their_values, page + SHARES
        their_keys, their_values = _read_page(keys, real, pages, page, position, VALUES, PAGE)
        new_best = tl.maximum(best, tl.max(scores))
        weights, kept = tl.exp(scores - new_best), tl.exp(best - new_best)
        best, total = new_best, total * kept + tl.sum(weights)
        mixed = mixed * kept + tl.sum(weights[:, None] * values.to(tl.float32), 0)

    if SHARES == 1:
        tl.store(out + (lane * HEADS + head) * DIM + channel, mixed / total, real)
    else:
        out += ((lane * HEADS + head) * SHARES + share) * (DIM + 2)
        tl.store(out + channel, mixed, real)
        tl.store(out + DIM, best)
        tl.store(out + DIM + 1, total)


@triton.jit
def _join(parts: tensor, out: tensor, DIM: constexpr, WIDTH: constexpr, SHARES: constexpr, EARLY: constexpr) -> None:
    """Add up a head's shares. Each holds its mixed values, its best score and its total weight."""
    channel = tl.arange(0, WIDTH)
    parts += (tl.program_id(0) * SHARES + tl.arange(0, SHARES)) * (DIM + 2)
    wait(EARLY)
    mixed = tl.load(parts[:, None] + channel[None, :], (channel < DIM)[None, :], 0.0)
    best, total = tl.load(parts + DIM), tl.load(parts + DIM + 1)
    weights = tl.exp(best - tl.max(best))
    joined = tl.sum(mixed * weights[:, None], 0) / tl.sum(total * weights)
    tl.store(out + tl.program_id(0) * DIM + channel, joined, channel < DIM)


@triton.jit
def _read_page(
    keys: tensor, real: tensor, pages: tensor, page: tensor, position: tensor, VALUES: constexpr, PAGE: constexpr
) -> tuple[tensor, tensor]:
    """A page's keys and values, with zeros from `position` on."""
    cells = tl.load(pages + page, page * PAGE < position, 0) + tl.arange(0, PAGE)
    where = keys[None, :] + cells[:, None] * (2 * VALUES)
    held = (page * PAGE + tl.arange(0, PAGE) < position)[:, None] & real[None, :]
    return tl.load(where, held, 0.0), tl.load(where + VALUES, held, 0.0)


@triton.jit
def _place(
    source: tensor, norm: tensor, eps: tensor, cos: tensor, sin: tensor, DIM: constexpr, PAIRS: constexpr,
    WIDTH: constexpr,
) -> tensor:  # fmt: skip
    """Give a head's query or key its norm and its position. A channel that has no partner turns by an angle of 0."""
    channel = tl.arange(0, WIDTH)
    partner, paired = tl.where(channel < PAIRS, channel + PAIRS, channel - PAIRS), channel < 2 * PAIRS
    x = tl.load(source + channel, channel < DIM, 0.0).to(tl.float32)
    other = tl.load(source + partner, paired, 0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= factor * tl.load(norm + channel, channel < DIM, 0.0).to(tl.float32)
        other *= factor * tl.load(norm + partner, paired, 0.0).to(tl.float32)
    return x * cos + tl.where(channel < PAIRS, -other, other) * sin
