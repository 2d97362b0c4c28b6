"""Causal attention over the cache, on the same tile as the matrix products.

A slot's cache is [layers, heads, (keys, values), capacity × padded head width]. Both halves are laid out as panels:
keys with a column for each position, values with a column for each channel.
"""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import exp
from glassgpt.cpu.simd import at, first, floats_at, larger, largest, load, splat, store, total
from glassgpt.cpu.target import BLOCK, PANEL, ROWS
from glassgpt.cpu.team import Member, claim, share
from glassgpt.cpu.tile import STEP_BYTES, float_tile

# The columns of the table that describes a call's segments. CACHE is an address.
FIRST_ROW, COUNT, START, FIRST_WANTED_ROW, WANTED, CACHE, CAPACITY = range(7)


class Heads(NamedTuple):
    width: int
    padded_width: int
    scales: np.ndarray  # [layers]: multiplies the scores
    gains: np.ndarray  # [layers, heads]: multiplies the output, so 0 switches a head off
    watch: np.ndarray  # [layers, heads]: where in `watched` to record the attention, or -1
    watched: np.ndarray  # [any, T, T]


@routine
def attention(
    me: Member, qkv: np.ndarray, segments: np.ndarray, heads: Heads, layer: int, only_wanted: bool, out: np.ndarray
) -> None:
    """Add the rows' keys and values to the cache, and attend from all rows or, closing the gaps, the wanted ones."""
    count = heads.gains.shape[1]
    while claim(me, len(segments) * count, 1 if len(qkv) == 1 else 6):
        for item in share(me):
            segment, head = segments[item // count], item % count
            half = 4 * segment[CAPACITY] * heads.padded_width
            keys = segment[CACHE] + 2 * half * (layer * count + head)
            remember(qkv, segment, heads, head, keys, keys + half)
            skipped = segment[COUNT] - segment[WANTED] if only_wanted else 0
            target = segment[FIRST_WANTED_ROW if only_wanted else FIRST_ROW] - skipped
            for i in range(skipped, segment[COUNT], ROWS):
                rows, position = min(ROWS, segment[COUNT] - i), segment[START] + i
                queries = qkv[segment[FIRST_ROW] + i : segment[FIRST_ROW] + i + rows]
                attend(queries, position, heads, layer, head, keys, half, i == skipped, me.scratch, out[target + i :])


@routine
def remember(qkv: np.ndarray, segment: np.ndarray, heads: Heads, head: int, keys: int, values: int) -> None:
    width, all_heads = heads.width, heads.width * heads.gains.shape[1]
    for i in range(segment[COUNT]):
        position, source = segment[START] + i, at(qkv, segment[FIRST_ROW] + i, all_heads + head * width)
        key, column = floats_at(source), floats_at(keys + 4 * (position // PANEL * PANEL * width + position % PANEL))
        for channel in range(width):
            column[channel * PANEL] = key[channel]
        for start in range(0, width, PANEL):
            target = values + 4 * (start * segment[CAPACITY] + position * PANEL)
            copy(source + 4 * (all_heads + start), target, min(PANEL, width - start), np.float32(1))


@routine
def copy(source: int, target: int, count: int, factor: float) -> None:
    whole = count - count % BLOCK
    for i in range(0, whole, BLOCK):
        store(target + 4 * i, load(source + 4 * i) * factor)
    for i in range(whole, count):
        floats_at(target)[i] = floats_at(source)[i] * factor


@routine
def attend(
    queries: np.ndarray,
    position: int,
    heads: Heads,
    layer: int,
    head: int,
    keys: int,
    half: int,
    cold: bool,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """One head for up to ROWS queries, the first at `position`. A `cold` head's cache has yet to come from memory."""
    rows, width, values = len(queries), heads.width, keys + half
    length, fetch = position + rows, STEP_BYTES if cold else 0
    stride = (length + BLOCK - 1) // BLOCK * BLOCK + 16  # the 16 spreads the rows over the cache's sets
    sums, mixed = at(scratch, 0), at(scratch, 16)
    scores = mixed + 4 * ROWS * heads.padded_width

    for start in range(0, length, PANEL):
        panel, target = keys + 4 * start * width, scores + 4 * start
        float_tile(rows, at(queries, 0, head * width), queries.strides[0], 0, panel, width, target, 4 * stride, panel + half, fetch)
    for r in range(rows):
        floats_at(sums)[r] = softmax(scores + 4 * r * stride, position + r + 1, length, heads.scales[layer])
    for start in range(0, width, PANEL):
        panel = values + start * (half // heads.padded_width)
        float_tile(rows, scores, 4 * stride, 0, panel, length, mixed + 4 * start, 4 * heads.padded_width, panel + half, fetch)

    for r in range(rows):
        factor = np.float32(1) / floats_at(sums)[r]
        copy(mixed + 4 * r * heads.padded_width, at(out, r, head * width), width, factor * heads.gains[layer, head])
        if heads.watch[layer, head] >= 0:
            copy(scores + 4 * r * stride, at(heads.watched, heads.watch[layer, head], position + r), length, factor)


@routine
def softmax(scores: int, visible: int, length: int, scale: float) -> float:
    """Turn `visible` scores into weights, and the rest up to `length` into zeros. Returns the weights' sum."""
    last = (visible - 1) // BLOCK * BLOCK
    peaks = first(load(scores + 4 * last), visible - last, -np.inf)
    for i in range(0, last, BLOCK):
        peaks = larger(peaks, load(scores + 4 * i))
    peak, sums = largest(peaks), splat(0.0)
    for i in range(0, length, BLOCK):
        weights = exp((load(scores + 4 * i) - peak) * scale)
        if i >= last:
            weights = first(weights, visible - i, 0.0)
        store(scores + 4 * i, weights)
        sums = sums + weights
    return total(sums)
