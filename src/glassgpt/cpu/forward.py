"""The transformer blocks, step for step as in nn/. Each line is a stage that all threads share."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.attention import COUNT, FIRST_ROW, FIRST_WANTED_ROW, WANTED, Heads, attention
from glassgpt.cpu.compiling import Kernel, routine
from glassgpt.cpu.functions import Norm, copy
from glassgpt.cpu.linear import ADD, GROUP, STORE, Matrix, linear, normalise, prepare
from glassgpt.cpu.rounding import Quantised
from glassgpt.cpu.simd import at
from glassgpt.cpu.target import ROWS
from glassgpt.cpu.team import Member, begin, by_myself, claim, end, share

# A block's steps. They are numbered on through the layers, and a call may stop after any, for a hook to run.
PROJECT, ATTEND, MERGE, WIDEN, NARROW = range(STEPS := 5)


class Blocks(NamedTuple):
    activation: int
    parallel: bool
    norm1: Norm
    norm2: Norm
    qkv: Matrix
    out_proj: Matrix
    widen: Matrix
    narrow: Matrix


class Activations(NamedTuple):
    """One row for each token being read."""

    x: np.ndarray  # the residual stream
    normed1: np.ndarray
    qkv: np.ndarray
    mixed: np.ndarray
    normed2: np.ndarray
    widened: np.ndarray
    branch: np.ndarray  # what would have been added to x
    quantised: Quantised  # the input of the next product, if its matrix is int8


@Kernel
def run_blocks(
    me: Member, w: Blocks, heads: Heads, a: Activations, segments: np.ndarray, start: int, stop: int, hooked: bool
) -> None:
    """Run steps `start` to `stop`.

    If a hook is to follow, a last step that would add to x leaves its result in `branch`. Otherwise x ends with the
    wanted rows only, as the others have given their keys and values to the last layer and nothing else needs them.
    """
    if not begin(me):
        return
    rows = segments[-1, FIRST_ROW] + segments[-1, COUNT]
    while start < stop:
        layer, step = divmod(start, STEPS)
        if step == ATTEND:
            last = not hooked and layer == len(heads.scales) - 1
            attention(me, a.qkv[:rows], segments, heads, layer, last, a.mixed)
            if last:
                rows = keep_wanted(me, a, segments)
            start += 1
            continue
        # Until the next attention, no row needs another. Given enough, each thread keeps its own in its own cache.
        steps = range(start, min(stop, start + (ATTEND - step) % STEPS))
        apart = stop - 1 if hooked else -1
        if rows < GROUP * me.size:
            run_rows(me, w, a, range(rows), steps, apart)
        else:
            while claim(me, (rows + ROWS - 1) // ROWS, 1 + (rows >= 2 * GROUP * me.size)):
                mine = range(share(me).start * ROWS, min(rows, share(me).stop * ROWS))
                run_rows(by_myself(me), w, a, mine, steps, apart)
        start = steps.stop
    end(me)


@routine
def run_rows(me: Member, w: Blocks, a: Activations, rows: range, steps: range, apart: int) -> None:
    q = a.quantised
    for index in steps:
        layer, step = divmod(index, STEPS)
        then, result = (STORE, a.branch) if index == apart else (ADD, a.x)
        if step == PROJECT:
            normalise(me, rows, a.x, w.norm1, layer, a.normed1, w.qkv, q)
            linear(me, rows, a.normed1, q, w.qkv, layer, STORE, a.qkv)
        elif step == MERGE:
            if w.parallel:  # the feed-forward layer reads x as it is before attention adds to it
                normalise(me, rows, a.x, w.norm2, layer, a.normed2, w.widen, q)
            prepare(me, rows, a.mixed, w.out_proj, layer, q)
            linear(me, rows, a.mixed, q, w.out_proj, layer, then, result)
        elif step == WIDEN:
            if w.parallel:
                prepare(me, rows, a.normed2, w.widen, layer, q)
            else:
                normalise(me, rows, a.x, w.norm2, layer, a.normed2, w.widen, q)
            linear(me, rows, a.normed2, q, w.widen, layer, w.activation, a.widened)
        else:
            prepare(me, rows, a.widened, w.narrow, layer, q)
            linear(me, rows, a.widened, q, w.narrow, layer, then, result)


@routine
def keep_wanted(me: Member, a: Activations, segments: np.ndarray) -> int:
    """Move the wanted rows to the top, and return how many there are."""
    while claim(me, 1, 1):
        for segment in segments:
            for i in range(segment[WANTED]):
                source = segment[FIRST_ROW] + segment[COUNT] - segment[WANTED] + i
                target = segment[FIRST_WANTED_ROW] + i
                copy(at(a.x, source), at(a.x, target), a.x.shape[1], np.float32(1))
                a.quantised.is_first[target] = a.quantised.is_first[source]
    return segments[-1, FIRST_WANTED_ROW] + segments[-1, WANTED]
