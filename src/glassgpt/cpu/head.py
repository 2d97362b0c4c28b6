"""The final norm and the head, with the reductions that spare callers the whole row of logits."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.compiling import Kernel, routine
from glassgpt.cpu.functions import FLOOR, Norm, exp
from glassgpt.cpu.linear import GROUP, STORE, Matrix, linear, multiply, normalise
from glassgpt.cpu.rounding import Quantised
from glassgpt.cpu.shortlist import Shortlists, make_shortlist
from glassgpt.cpu.simd import at, count_bits, fma, lanes_below, larger, largest, load, splat, total
from glassgpt.cpu.target import BLOCK
from glassgpt.cpu.team import Member, begin, claim, end, share

CHUNK, CHUNK_ROWS = 4 * BLOCK, 2 * GROUP  # the logits that scoring holds at a time
PEAK, SUM, WEIGHTED, ABOVE, MARKED = range(5)  # what it keeps of each chunk
TILE_FLOATS = GROUP * BLOCK


class ReadOut(NamedTuple):
    size: int  # how many logits a row has
    norm: Norm
    matrix: Matrix
    screen: Matrix  # a 2-bit copy of an int8 matrix, or else `matrix` itself
    rows: np.ndarray  # with a screen: the int8 weights again, one token's together


@Kernel
def project(
    me: Member, head: ReadOut, x: np.ndarray, normed: np.ndarray, q: Quantised, out: np.ndarray, lists: Shortlists
) -> None:
    """out = the logits of x. If `lists` has wishes, each row is then cut down to its shortlist."""
    if not begin(me):
        return
    normalise(me, range(len(x)), x, head.norm, 0, normed, head.matrix, q)
    linear(me, range(len(x)), normed, q, head.screen if len(lists.wishes) else head.matrix, 0, STORE, out)
    while claim(me, len(lists.wishes), 2):
        for r in share(me):
            make_shortlist(out[r], head.size, lists, r, (head.rows, head.matrix.outputs[0], q), me.scratch)
    end(me)


@Kernel
def score(
    me: Member,
    head: ReadOut,
    x: np.ndarray,
    normed: np.ndarray,
    q: Quantised,
    targets: np.ndarray,
    mask: np.ndarray,
    chosen: np.ndarray,
    parts: np.ndarray,
) -> None:
    """chosen = the targets' logits; parts[chunk, row] = the statistics of one chunk of the vocabulary."""
    if not begin(me):
        return
    normalise(me, range(len(x)), x, head.norm, 0, normed, head.matrix, q)
    logits, blocks = me.scratch[TILE_FLOATS:], head.matrix.blocks.shape[1]
    while claim(me, len(x), 2):
        for r in share(me):
            multiply(me, normed, q, r, r + 1, head.matrix, 0, targets[r] // BLOCK, STORE, at(logits, 0), 0)
            chosen[r] = logits[targets[r] % BLOCK]
    while claim(me, len(parts), 6):
        for chunk in share(me):
            offset = chunk * CHUNK
            width = min(CHUNK, blocks * BLOCK - offset)
            for start in range(0, len(x), CHUNK_ROWS):
                stop = min(len(x), start + CHUNK_ROWS)
                for i in range(0, width, BLOCK):
                    block = (offset + i) // BLOCK
                    multiply(me, normed, q, start, stop, head.matrix, 0, block, STORE, at(logits, i), 4 * CHUNK)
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
