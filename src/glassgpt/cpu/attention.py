"""Causal attention over the cache, on the same tile as the matrix products.

A slot's cache is [layers × heads, (keys, values), words]. Both halves are laid out as panels: keys with a column for
each position, values with a column for each channel. A word is one float32 or, beside int8 weights, two int16s; then
each half ends with a scale for each position.
"""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import copy, softmax, to_shorts
from glassgpt.cpu.simd import as_floats, at, first, floats_at, load, shorts_at, store
from glassgpt.cpu.target import BLOCK, PANEL, ROWS
from glassgpt.cpu.team import Member, claim, share
from glassgpt.cpu.tile import RUN, STEP_BYTES, float_tile, int16_tile

# The columns of the table that describes a call's segments. CACHE is an address, and HALF a size in bytes.
FIRST_ROW, COUNT, START, FIRST_WANTED_ROW, WANTED, CACHE, CAPACITY, HALF = range(8)
# int16 limits on the largest entry and on the sum of magnitudes, which keep any dot product inside 32 bits.
CACHED, INPUT = (4095.0, np.inf), (32767.0, 2.0**18)


class Heads(NamedTuple):
    width: int
    per_word: int  # 1 for a float32 cache, 2 for int16
    scales: np.ndarray  # [layers]: multiplies the scores
    gains: np.ndarray  # [layers, heads]: multiplies the output, so 0 switches a head off
    watch: np.ndarray  # [layers, heads]: where in `watched` to record the attention, or -1
    watched: np.ndarray  # [any, T, T]


class Memory(NamedTuple):
    """The addresses of one head's cache."""

    keys: int
    key_scales: int
    values: int
    value_scales: int
    capacity: int


def scratch_floats(width: int, context: int) -> int:
    return 16 + 2 * ROWS * (max(width, context) + 2 * BLOCK)


@routine
def attention(
    me: Member, qkv: np.ndarray, segments: np.ndarray, heads: Heads, layer: int, only_wanted: bool, out: np.ndarray
) -> None:
    """Add the rows' keys and values to the cache, and attend from all rows or, closing the gaps, the wanted ones."""
    count = heads.gains.shape[1]
    while claim(me, len(segments) * count, 1 if len(qkv) == 1 else 6):
        for item in share(me):
            segment, head = segments[item // count], item % count
            half, capacity = segment[HALF], segment[CAPACITY]
            keys = segment[CACHE] + 2 * half * (layer * count + head)
            memory = Memory(keys, keys + half - 4 * capacity, keys + half, keys + 2 * half - 4 * capacity, capacity)
            for i in range(segment[COUNT]):
                key = at(qkv, segment[FIRST_ROW] + i, (count + head) * heads.width)
                remember(key, key + 4 * count * heads.width, heads, memory, segment[START] + i, at(me.scratch, 0))

            skipped = segment[COUNT] - segment[WANTED] if only_wanted else 0
            target = segment[FIRST_WANTED_ROW if only_wanted else FIRST_ROW] - skipped
            for i in range(skipped, segment[COUNT], ROWS):
                queries = qkv[segment[FIRST_ROW] + i : segment[FIRST_ROW] + min(i + ROWS, segment[COUNT])]
                position, cold = segment[START] + i, i == skipped
                attend(queries, position, heads, layer, head, memory, cold, me.scratch, out[target + i :])


@routine
def remember(key: int, value: int, heads: Heads, memory: Memory, position: int, scratch: int) -> None:
    width, depth = heads.width, (heads.width + heads.per_word - 1) // heads.per_word
    if heads.per_word == 2:
        floats_at(memory.value_scales)[position] = to_shorts(value, width, CACHED, scratch)
        for start in range(0, width, PANEL):
            row = shorts_at(memory.values + 2 * start * memory.capacity + position // 2 * STEP_BYTES + position % 2 * 2)
            for channel in range(min(PANEL, width - start)):
                row[2 * channel] = shorts_at(scratch)[start + channel]
        floats_at(memory.key_scales)[position] = to_shorts(key, width, CACHED, scratch)
        key = scratch
    else:
        for start in range(0, width, PANEL):
            target = memory.values + 4 * start * memory.capacity + position * STEP_BYTES
            copy(value + 4 * start, target, min(PANEL, width - start), np.float32(1))
    column = floats_at(memory.keys + position // PANEL * depth * STEP_BYTES + position % PANEL * 4)
    for word in range(depth):
        column[word * PANEL] = floats_at(key)[word]


@routine
def attend(
    queries: np.ndarray,
    position: int,
    heads: Heads,
    layer: int,
    head: int,
    memory: Memory,
    cold: bool,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """One head for up to ROWS queries, the first at `position`.

    If the head's cache is `cold`, the keys' tiles fetch the values meanwhile, and those the next head's keys.
    """
    rows, width, length, whole = len(queries), heads.width, position + len(queries), heads.per_word == 2
    depth, steps = (width + whole) // heads.per_word, (length + whole) // heads.per_word
    half, stride = memory.values - memory.keys, 4 * ((max(width, length) + BLOCK - 1) // BLOCK * BLOCK + 16)
    factors, scores = scratch[:ROWS], at(scratch, 16)
    other = scores + ROWS * stride  # the queries as int16, and later the mixed values

    # scores = queries @ keysᵀ
    x, x_stride = at(queries, 0, head * width), queries.strides[0]
    for r in range(rows):
        factors[r] = to_shorts(x + r * x_stride, width, INPUT, other + r * stride) if whole else 1.0
    x, x_stride = (other, stride) if whole else (x, x_stride)
    for start in range(0, length, PANEL):
        panel, amount = memory.keys + 4 * start * depth, cold * 4 * depth * min(PANEL, length - start)
        product(whole, rows, x, x_stride, panel, depth, scores + 4 * start, stride, panel + half, amount)

    # weights = softmax(scores), with the division by their sum left until last
    for r in range(rows):
        row, visible = scores + r * stride, position + r + 1
        for i in range(0, length if whole else 0, BLOCK):
            store(row + 4 * i, as_floats(load(row + 4 * i)) * load(memory.key_scales + 4 * i))
        factors[r] = 1 / softmax(row, visible, length, heads.scales[layer] * factors[r])
        if heads.watch[layer, head] >= 0:
            copy(row, at(heads.watched, heads.watch[layer, head], position + r), length, factors[r])
        if whole:
            for i in range(0, length, BLOCK):
                store(row + 4 * i, first(load(row + 4 * i) * load(memory.value_scales + 4 * i), visible - i, 0.0))
            factors[r] *= to_shorts(row, length, INPUT, row)

    # out = weights @ values
    for start in range(0, width, PANEL):
        panel, amount = memory.values + 4 * start * memory.capacity // heads.per_word, cold * STEP_BYTES * steps
        product(whole, rows, scores, stride, panel, steps, other + 4 * start, stride, panel + half, amount)
    for r in range(rows):
        for i in range(0, width if whole else 0, BLOCK):
            store(other + r * stride + 4 * i, as_floats(load(other + r * stride + 4 * i)))
        copy(other + r * stride, at(out, r, head * width), width, factors[r] * heads.gains[layer, head])


@routine
def product(
    whole: bool,
    rows: int,
    x: int,
    x_stride: int,
    panel: int,
    steps: int,
    out: int,
    stride: int,
    ahead: int,
    amount: int,
) -> None:
    """Rows times one of the cache's panels, while fetching `amount` bytes from address `ahead`."""
    rate = (amount + steps - 1) // steps if amount else 0
    for step in range(0, steps, RUN):
        weights, count = panel + step * STEP_BYTES, min(RUN, steps - step)
        arguments = rows, x + 4 * step, x_stride, weights, count, ahead + step * rate, rate, out, step > 0, stride
        if whole:
            int16_tile(*arguments)
        else:
            float_tile(*arguments)
