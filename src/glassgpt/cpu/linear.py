"""Matrix products, with the bias and what follows it applied while the sums are still in the first-level cache."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import Norm, activate, apply_norm
from glassgpt.cpu.rounding import Quantised, quantise
from glassgpt.cpu.simd import at, load, prefetch, prefetch_to_write, store
from glassgpt.cpu.target import BLOCK, BYTE_ROWS, PANEL, ROWS
from glassgpt.cpu.team import Member, claim, share, take, wait_for_stage
from glassgpt.cpu.tile import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT2,
    INT8,
    RUN,
    SHORT_STEPS,
    bfloat16_tile,
    float16_tile,
    float32_tile,
    int2_tile,
    int8_tile,
    true_sums,
)

STORE, ADD, MULTIPLY = -1, -2, -3  # what becomes of a product, if not an activation
BIAS, FIRST_BIAS, SCALE = range(3)
GROUP = 8 * ROWS  # rows whose sums are held at a time
WHILE_WAITING = 2**18  # bytes of weights to fetch while the stage before ends: half a small second-level cache


class Matrix(NamedTuple):
    """One weight matrix of every layer."""

    kind: int  # of panel
    gated: bool  # the blocks alternate between a gate and what it multiplies
    blocks: np.ndarray  # uint8 [layers, outputs / 64, bytes]: the panels of 64 output columns
    outputs: np.ndarray  # [layers, (BIAS, FIRST_BIAS, SCALE), outputs]
    inputs: np.ndarray  # for integer weights, what rounding.py needs


@routine
def normalise(
    me: Member, rows: range, x: np.ndarray, norm: Norm, layer: int, out: np.ndarray, matrix: Matrix, q: Quantised
) -> None:
    """out = norm(x), made ready for `matrix`."""
    while claim(me, len(rows), 1):
        for i in share(me):
            row = rows.start + i
            apply_norm(at(x, row), norm, layer, at(out, row))
            if matrix.kind >= INT8:
                quantise(at(out, row), matrix.inputs[layer], me.scratch, q, row)


@routine
def prepare(me: Member, rows: range, x: np.ndarray, matrix: Matrix, layer: int, q: Quantised) -> None:
    """Make x ready for `matrix`."""
    while matrix.kind >= INT8 and claim(me, len(rows), 1):
        for i in share(me):
            row = rows.start + i
            prefetch(at(x, row + 1), x.strides[0] * (row + 1 < rows.stop))
            quantise(at(x, row), matrix.inputs[layer], me.scratch, q, row)


@routine
def linear(
    me: Member, rows: range, x: np.ndarray, q: Quantised, matrix: Matrix, layer: int, then: int, out: np.ndarray
) -> None:
    """out = x @ matrix + bias, `then` stored, added to out, or passed through an activation.

    An item of work is a group of rows and 64 columns of `out`.
    """
    groups, each, size = (len(rows) + GROUP - 1) // GROUP, 1 + matrix.gated, matrix.blocks.shape[2]
    while take(me, matrix.blocks.shape[1] // each * groups, 1 if me.size == 1 else 2 if groups == 1 else 5):
        items = share(me)
        wait_for_stage(
            me, at(matrix.blocks, layer, items.start // groups * each), min(WHILE_WAITING, len(items) * size)
        )
        for column in range(items.start // groups, (items.stop - 1) // groups + 1):
            start = rows.start + max(0, items.start - column * groups) * GROUP
            stop = min(rows.stop, rows.start + (items.stop - column * groups) * GROUP)
            for part in range(each):
                block, target, step = column * each + part, at(out, start, column * BLOCK), MULTIPLY if part else then
                multiply(me, x, q, start, stop, matrix, layer, block, step, target, out.strides[0])


@routine
def multiply(
    me: Member,
    x: np.ndarray,
    q: Quantised,
    start: int,
    stop: int,
    matrix: Matrix,
    layer: int,
    block: int,
    then: int,
    out: int,
    out_stride: int,
) -> None:
    """Rows `start` to `stop` times one block of 64 columns, written from address `out` on."""
    kind, weights, size = matrix.kind, at(matrix.blocks, layer, block), matrix.blocks.shape[2]
    for first in range(start, stop, GROUP):
        rows = min(GROUP, stop - first)
        inputs, stride = (at(x, first), x.strides[0]) if kind < INT8 else (at(q.values, first), q.values.strides[0])
        starts, results = at(q.values, first, q.starts), (out + (first - start) * out_stride, out_stride)
        sum_products(me, inputs, stride, starts, rows, weights, size, kind, first == start, results)
        for r in range(rows):
            row, bias, v = first + r, BIAS, load(at(me.scratch, r * BLOCK))
            if kind >= INT8:
                bias += q.is_first[row]
                v = true_sums(v, q.sums[row], kind == INT2)
                v = v * load(at(matrix.outputs, layer, SCALE, block * BLOCK)) * q.scales[row] + q.offsets[row]
            v, target = v + load(at(matrix.outputs, layer, bias, block * BLOCK)), out + (row - start) * out_stride
            if then == ADD:
                v = v + load(target)
            elif then == MULTIPLY:
                v = v * load(target)
            elif then != STORE:
                v = activate(v, then)
            store(target, v)


@routine
def sum_products(
    me: Member,
    x: int,
    stride: int,
    starts: int,
    rows: int,
    weights: int,
    size: int,
    kind: int,
    cold: bool,
    results: tuple[int, int],
) -> None:
    """Go through a block's weights once, in order, giving each run to all the rows. The sums go in `scratch`."""
    step_bytes = PANEL * (2 if kind in (BFLOAT16, FLOAT16) else 4)
    steps = size // (BLOCK // PANEL * step_bytes)
    height, run = (ROWS, RUN) if kind < INT8 else (BYTE_ROWS, 2 * RUN)
    # While the tiles work on one run, each fetches its part of the next, so that memory is never idle.
    tiles = (rows + height - 1) // height
    rate = (step_bytes + tiles - 1) // tiles if cold else 0
    for column in range(0, BLOCK, PANEL):
        for step in range(0, steps, run):
            count = min(run, steps - step)
            ahead = weights + (me.lookahead if tiles == 1 else count * step_bytes)
            for row in range(0, rows, height):
                if step == 0 and column == 0:  # another core may hold the lines that the results are for
                    for r in range(row, min(rows, row + height)):
                        prefetch_to_write(results[0] + r * results[1], 4 * BLOCK)
                inputs = x + row * stride + step * (16 if kind == INT2 else 4)
                left = min(height, rows - row), inputs, stride, starts + row * stride + step // SHORT_STEPS * 4
                right = weights, step_bytes, count, ahead, rate
                result = at(me.scratch, row * BLOCK + column), 4 * BLOCK, step > 0
                arguments = left + right + result
                if kind == FLOAT32:
                    float32_tile(*arguments)
                elif kind == BFLOAT16:
                    bfloat16_tile(*arguments)
                elif kind == FLOAT16:
                    float16_tile(*arguments)
                elif kind == INT8:
                    int8_tile(*arguments)
                else:
                    int2_tile(*arguments)
                ahead += rate * count
            weights += count * step_bytes
