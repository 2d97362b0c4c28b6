"""Causal attention over the cache, on the same tile as the matrix products.

An item of work is a key-value head, and the tile's rows are its queries: every token's, for each head of its group.
"""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.cache import PAGE, Layout, locate, look_up, remember
from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import Norm, apply_norm, copy, rotate, softmax, to_shorts
from glassgpt.cpu.simd import as_floats, at, first, load, prefetch, prefetch_to_write, store
from glassgpt.cpu.target import BLOCK, PANEL, ROWS, padded
from glassgpt.cpu.team import Member, claim, share
from glassgpt.cpu.tile import RUN, float32_tile, int16_tile

# The columns of the table that describes a call's segments. PAGES is an address, and so is WATCHED, unless it is 0:
# that of float32 [tokens, heads, START + COUNT], to record the attention in. A draft model's cache lacks the
# positions from COPIED to START, and takes them from the float32 cache at SOURCE.
FIRST_ROW, COUNT, START, FIRST_WANTED_ROW, WANTED, PAGES, WATCHED, COPIED, SOURCE = range(9)
SOON = ROWS  # how many tokens ahead to fetch queries, keys and values, which another core may have made
INPUT = 32767.0, 2.0**18  # limits on the largest int16 and on their sum, which keep a product with the cache in 32 bits


class Heads(NamedTuple):
    queries: int  # how many heads there are
    shared: int  # and how many key-value heads
    layout: Layout
    source_layout: Layout
    scales: np.ndarray  # [layers]: multiplies the scores
    q_norm: Norm  # with no layers, if there is none
    k_norm: Norm
    key_centres: np.ndarray  # [layers or none, key-value heads, width]: see weights.py
    turns: np.ndarray  # [positions, (cosine, sine), pairs of channels], for rotary positions


def scratch_floats(width: int, context: int) -> int:
    return 16 + 2 * ROWS * (padded(max(width, context)) + 16)


@routine
def attention(
    me: Member, qkv: np.ndarray, segments: np.ndarray, heads: Heads, layer: int, only_wanted: bool, out: np.ndarray
) -> None:
    """Add the rows' keys and values to the cache, and attend from all rows or, closing the gaps, the wanted ones."""
    items, group = len(segments) * heads.shared, heads.queries // heads.shared
    # Too few heads to share evenly are cut into parts. Their keys must then all be written first.
    parts = me.size if items < 4 * me.size and len(qkv) * group > ROWS * len(segments) else 1
    while parts > 1 and claim(me, items, 1):
        for item in share(me):
            add_to_cache(qkv, segments[item // heads.shared], heads, layer, item % heads.shared, me.scratch)
    while claim(me, items * parts, 1 if len(qkv) == 1 else 4):
        for index in share(me):
            item, part = divmod(index, parts)
            segment, head = segments[item // heads.shared], item % heads.shared
            if parts == 1:
                add_to_cache(qkv, segment, heads, layer, head, me.scratch)
            skipped = segment[COUNT] - segment[WANTED] if only_wanted else 0
            target = segment[FIRST_WANTED_ROW if only_wanted else FIRST_ROW] - skipped
            start, stop = skipped * group + part * ROWS, segment[COUNT] * group
            for query in range(start, stop, parts * ROWS):
                queries = range(query, min(query + ROWS, stop))
                attend(qkv, queries, segment, heads, layer, head, query == start, me.scratch, out, target)


@routine
def add_to_cache(
    qkv: np.ndarray, segment: np.ndarray, heads: Heads, layer: int, head: int, scratch: np.ndarray
) -> None:
    width, cached = heads.layout.width, layer * heads.shared + head
    key, spare = at(scratch, 0), at(scratch, width + BLOCK)
    for position in range(segment[COPIED], segment[START] + segment[COUNT]):
        if position < segment[START]:
            value = look_up(segment[SOURCE], cached, position, heads.source_layout, key)
        else:
            source = at(qkv, segment[FIRST_ROW] + position - segment[START], (heads.queries + head) * width)
            if position + SOON < segment[START] + segment[COUNT]:
                prefetch(source + SOON * qkv.strides[0], 4 * width)
                prefetch(source + SOON * qkv.strides[0] + 4 * heads.shared * width, 4 * width)
            place(source, heads.k_norm, layer, heads.turns, position, key)
            if len(heads.key_centres):
                for channel in range(width):
                    scratch[channel] -= heads.key_centres[layer, head, channel]
            value = source + 4 * heads.shared * width
        remember(key, value, segment[PAGES], cached, position, heads.layout, spare)


@routine
def place(source: int, norm: Norm, layer: int, turns: np.ndarray, position: int, target: int) -> None:
    """Give a head's query or key its norm and its position."""
    if len(norm.weights):
        apply_norm(source, norm, layer, target)
    else:
        copy(source, target, norm.width, np.float32(1))
    if len(turns):
        rotate(target, turns[position])


@routine
def attend(
    qkv: np.ndarray,
    queries: range,
    segment: np.ndarray,
    heads: Heads,
    layer: int,
    head: int,
    cold: bool,
    scratch: np.ndarray,
    out: np.ndarray,
    target: int,
) -> None:
    """Up to ROWS queries of one key-value head. If its cache is `cold`, the tiles fetch the next part meanwhile."""
    layout, group = heads.layout, heads.queries // heads.shared
    pages, cached = segment[PAGES], layer * heads.shared + head
    rows, width, integer = len(queries), layout.width, layout.per_word == 2
    length = segment[START] + (queries.stop - 1) // group + 1
    stride = 4 * ((max(width, length) + BLOCK - 1) // BLOCK * BLOCK + 16)
    factors, scores = scratch[:ROWS], at(scratch, 16)
    x = scores + ROWS * stride  # the queries, and later the mixed values

    # scores = queries @ keysᵀ
    for r in range(rows):
        token, member = divmod(queries.start + r, group)
        source, row = at(qkv, segment[FIRST_ROW] + token, (head * group + member) * width), x + r * stride
        prefetch_to_write(at(out, target + token, (head * group + member) * width), 4 * width)
        if token + SOON < segment[COUNT]:
            prefetch(source + SOON * qkv.strides[0], 4 * width)
        place(source, heads.q_norm, layer, heads.turns, segment[START] + token, row)
        factors[r] = to_shorts(row, width, INPUT, row) if integer else 1.0
    for page in range(0, length, PAGE):
        keys, last = locate(pages, cached, page, layout) + layout.scales, page + PAGE >= length
        ahead = locate(pages, cached, 0 if last else page + PAGE, layout) + last * layout.half
        for start in range(0, min(PAGE, length - page), PANEL):
            offset, results = 4 * start * layout.depth, scores + 4 * (page + start)
            panel = keys + offset, 4 * PANEL, layout.depth, ahead + offset, cold * 4 * PANEL
            product(integer, rows, x, stride, panel, results, False)

    # weights = softmax(scores), with the division by their sum left until last
    for r in range(rows):
        token, member = divmod(queries.start + r, group)
        row, visible = scores + r * stride, segment[START] + token + 1
        if integer:
            for i in range(0, length, BLOCK):
                scales = load(locate(pages, cached, i, layout) + 4 * (i % PAGE))
                store(row + 4 * i, as_floats(load(row + 4 * i)) * scales)
        factors[r] = 1 / softmax(row, visible, length, heads.scales[layer] * factors[r])
        if segment[WATCHED]:
            index = token * heads.queries + head * group + member
            copy(row, segment[WATCHED] + 4 * index * (segment[START] + segment[COUNT]), length, factors[r])
        if integer:
            for i in range(0, length, BLOCK):
                scales = load(locate(pages, cached, i, layout) + layout.half + 4 * (i % PAGE))
                store(row + 4 * i, first(load(row + 4 * i) * scales, visible - i, 0.0))
            factors[r] *= to_shorts(row, length, INPUT, row)

    # out = weights @ values
    for page in range(0, length, PAGE):
        values, last = locate(pages, cached, page, layout) + layout.half + layout.scales, page + PAGE >= length
        ahead = locate(pages, cached, 0 if last else page + PAGE, layout) + (1 + last) * layout.half
        steps, weights = (min(PAGE, length - page) + integer) // layout.per_word, scores + 4 * page // layout.per_word
        for start in range(0, width, PANEL):
            panel = values + 4 * start, layout.row, steps, ahead + 4 * start * steps, cold * 4 * PANEL
            product(integer, rows, weights, stride, panel, x + 4 * start, page > 0)
    for r in range(rows):
        token, member = divmod(queries.start + r, group)
        row = x + r * stride
        if integer:
            for i in range(0, width, BLOCK):
                store(row + 4 * i, as_floats(load(row + 4 * i)))
        copy(row, at(out, target + token, (head * group + member) * width), width, factors[r])


@routine
def product(integer: bool, rows: int, x: int, stride: int, panel: tuple[int, ...], out: int, add: bool) -> None:
    """Rows times a panel of the cache: its address, stride and steps, and what to fetch meanwhile at what rate."""
    weights, step_bytes, steps, ahead, rate = panel
    for step in range(0, steps, RUN):
        right = weights + step * step_bytes, step_bytes, min(RUN, steps - step), ahead + step * rate, rate
        left, result = (rows, x + 4 * step, stride, 0), (out, stride, add or step > 0)
        arguments = left + right + result
        if integer:
            int16_tile(*arguments)
        else:
            float32_tile(*arguments)
