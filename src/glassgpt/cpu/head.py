"""The final norm and the head, with the reductions that spare callers the whole row of logits."""

from typing import NamedTuple

import numpy as np

from glassgpt.backend import SHORTLIST
from glassgpt.cpu.compiling import Kernel, routine
from glassgpt.cpu.functions import FLOOR, exp
from glassgpt.cpu.linear import BIAS, GROUP, SCALE, STORE, Matrix, Quantised, linear, multiply, normalise
from glassgpt.cpu.simd import at, count_bits, fma, lanes_below, larger, largest, load, prefetch, splat, store, total
from glassgpt.cpu.target import BLOCK
from glassgpt.cpu.team import Member, begin, claim, end, share

NOTHING = -1e30  # the logit of a padding column
SCREENED = 384  # tokens that the 2-bit head passes on; the int8 head's top 64 are nearly always among them
GROUPS = 1024
CHUNK, CHUNK_ROWS = 4 * BLOCK, 2 * GROUP  # the logits that scoring holds at a time
PEAK, SUM, WEIGHTED, ABOVE, MARKED = range(5)  # what it keeps of each chunk
TILE_FLOATS = GROUP * BLOCK


class Head(NamedTuple):
    width: int
    eps: float
    vocabulary: int
    norm: np.ndarray  # [(scale, shift), width]
    matrix: Matrix
    screen: Matrix  # a 2-bit copy of an int8 matrix, or else `matrix` itself
    rows: np.ndarray  # with a screen: the int8 weights again, one token's together


@Kernel
def project(
    me: Member,
    head: Head,
    x: np.ndarray,
    normed: np.ndarray,
    q: Quantised,
    out: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
) -> None:
    """out = the logits of x. If `counts` has rows, row r is then cut down to a shortlist of counts[r] `ids`."""
    begin(me)
    normalise(me, x, head.norm, head.width, head.eps, normed, head.matrix, 0, q)
    linear(me, normed[: len(x)], q, head.screen if len(counts) else head.matrix, 0, STORE, out)
    screened = head.screen.bits != head.matrix.bits
    while claim(me, len(counts), 2):
        for r in share(me):
            threshold = cutoff(out[r], SCREENED if screened else SHORTLIST, me.scratch)
            counts[r] = keep_from(out[r], threshold, head.vocabulary, ids[r])
            if screened:
                rescore(head, q, r, ids[r, : counts[r]], out[r])
    end(me)


@routine
def cutoff(row: np.ndarray, count: int, peaks: np.ndarray) -> np.float32:
    """A value that `count` entries reach, and not many more: the count-th largest of the peaks of strided groups."""
    if len(row) <= GROUPS:
        return np.float32(NOTHING)
    for group in range(0, GROUPS, BLOCK):
        store(at(peaks, group), load(at(row, group)))
    for i in range(GROUPS, len(row), BLOCK):
        store(at(peaks, i % GROUPS), larger(load(at(peaks, i % GROUPS)), load(at(row, i))))
    highest, lowest = splat(-np.inf), splat(-np.inf)
    for group in range(0, GROUPS, BLOCK):
        highest, lowest = larger(highest, load(at(peaks, group))), larger(lowest, 0.0 - load(at(peaks, group)))
    low, high = -largest(lowest), largest(highest)
    for _ in range(12):
        middle, reached = np.float32((low + high) / 2), GROUPS
        for group in range(0, GROUPS, BLOCK):
            reached -= count_bits(lanes_below(load(at(peaks, group)), middle))
        low, high = (middle, high) if reached >= count else (low, middle)
    return low


@routine
def keep_from(row: np.ndarray, threshold: np.float32, size: int, ids: np.ndarray) -> int:
    """Move the entries that reach the threshold to the front, note their ids, and return how many there are."""
    count = 0
    for i in range(0, size, BLOCK):
        lanes = ~lanes_below(load(at(row, i)), threshold)
        while lanes:
            token = i + count_bits(~lanes & (lanes - 1))
            lanes &= lanes - 1
            if token < size:
                ids[count], row[count] = token, row[token]
                count += 1
    return count


@routine
def rescore(head: Head, q: Quantised, r: int, ids: np.ndarray, out: np.ndarray) -> None:
    """The logits of a few tokens, to the bit as the whole int8 head gives them."""
    depth, outputs, inputs = head.rows.shape[1], head.matrix.outputs[0], q.values[r]
    for i in range(-8, len(ids)):
        for line in range(0, depth if i + 8 < len(ids) else 0, 64):
            prefetch(at(head.rows, ids[i + 8], line))
        if i >= 0:
            weights, product = head.rows[ids[i]], np.int32(0)
            for k in range(depth):
                product = np.int32(product + np.int32(weights[k]) * np.int32(inputs[k]))
            out[i] = np.float32(product) * outputs[SCALE, ids[i]] * q.scales[r] + q.offsets[r] + outputs[BIAS, ids[i]]


@Kernel
def score(
    me: Member,
    head: Head,
    x: np.ndarray,
    normed: np.ndarray,
    q: Quantised,
    targets: np.ndarray,
    mask: np.ndarray,
    chosen: np.ndarray,
    parts: np.ndarray,
) -> None:
    """chosen = the targets' logits; parts[chunk, row] = the statistics of one chunk of the vocabulary."""
    begin(me)
    normalise(me, x, head.norm, head.width, head.eps, normed, head.matrix, 0, q)
    logits, blocks = me.scratch[TILE_FLOATS:], head.matrix.blocks.shape[1]
    while claim(me, len(x), 2):
        for r in share(me):
            multiply(normed, q, r, r + 1, head.matrix, 0, targets[r] // BLOCK, STORE, at(logits, 0), 0, me.scratch)
            chosen[r] = logits[targets[r] % BLOCK]
    while claim(me, len(parts), 12):
        for chunk in share(me):
            offset = chunk * CHUNK
            width = min(CHUNK, blocks * BLOCK - offset)
            for start in range(0, len(x), CHUNK_ROWS):
                stop = min(len(x), start + CHUNK_ROWS)
                for i in range(0, width, BLOCK):
                    block = (offset + i) // BLOCK
                    multiply(normed, q, start, stop, head.matrix, 0, block, STORE, at(logits, i), 4 * CHUNK, me.scratch)
                for r in range(start, stop):
                    row = logits[(r - start) * CHUNK : (r - start) * CHUNK + width]
                    summarise(row, chosen[r], mask[offset:], parts[chunk, r])
    end(me)


@routine
def summarise(row: np.ndarray, chosen: float, mask: np.ndarray, out: np.ndarray) -> None:
    peaks, above = splat(-np.inf), 0
    for i in range(0, len(row), BLOCK):
        peaks = larger(peaks, load(at(row, i)))
        above += count_bits(lanes_below(chosen, load(at(row, i))))
    peak, sums, weighted, marked = largest(peaks), splat(0.0), splat(0.0), splat(0.0)
    for i in range(0, len(row), BLOCK):
        shifted = larger(load(at(row, i)) - peak, FLOOR)
        weights = exp(shifted)
        sums, weighted, marked = (
            sums + weights,
            fma(weights, shifted, weighted),
            fma(weights, load(at(mask, i)), marked),
        )
    out[PEAK], out[SUM], out[WEIGHTED], out[ABOVE], out[MARKED] = (
        peak,
        total(sums),
        total(weighted),
        above,
        total(marked),
    )
