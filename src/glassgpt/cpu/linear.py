"""Matrix products, with the bias and what follows it applied while the sums are still in the first-level cache."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import activate, layer_norm
from glassgpt.cpu.simd import at, fma, hadamard, larger, largest, load, magnitude, splat, store, store_bytes, total
from glassgpt.cpu.target import BLOCK, INT_ROWS, PANEL, ROWS
from glassgpt.cpu.team import Member, claim, share
from glassgpt.cpu.tile import STEP_BYTES, float_tile, int4_tile, int8_tile

STORE, ADD = -1, -2  # what becomes of a product, if not an activation
BIAS, SCALE = range(2)
CENTRE, GAIN, MEAN_ROW = range(3)
import os
NEAR = int(os.environ.get("NEAR", 4096))  # how many bytes ahead to fetch weights that are used only once


class Matrix(NamedTuple):
    """One weight matrix of every layer."""

    bits: int
    blocks: np.ndarray  # uint8 [layers, outputs / 64, bytes]: the panels of 64 output columns
    outputs: np.ndarray  # [layers, (BIAS, SCALE), outputs]
    inputs: np.ndarray  # [layers, (CENTRE, GAIN, MEAN_ROW), inputs]: see quantising.py


class Quantised(NamedTuple):
    """Rows of input to a whole-number matrix."""

    values: np.ndarray  # int8 [rows, widest input]
    sums: np.ndarray  # int32 [rows]
    scales: np.ndarray
    offsets: np.ndarray  # what the mean row, which the matrix lacks, would add to every output


@routine
def quantise(x: np.ndarray, matrix: Matrix, layer: int, scratch: np.ndarray, q: Quantised, row: int) -> None:
    """Centre, scale and rotate one row as the matrix expects, then round it to 8 bits."""
    inputs = matrix.inputs[layer]
    peak, offset = splat(1e-20), splat(0.0)
    for i in range(0, inputs.shape[1], BLOCK):
        centred = load(at(x, i)) - load(at(inputs, CENTRE, i))
        offset = fma(centred, load(at(inputs, MEAN_ROW, i)), offset)
        rotated = hadamard(centred * load(at(inputs, GAIN, i)))
        peak = larger(peak, magnitude(rotated))
        store(at(scratch, i), rotated)
    scale = largest(peak) / 127
    q.scales[row], q.offsets[row], q.sums[row] = scale, total(offset), 0
    for i in range(0, inputs.shape[1], BLOCK):
        q.sums[row] += store_bytes(at(q.values, row, i), load(at(scratch, i)) * (1 / scale))


@routine
def normalise(
    me: Member, x: np.ndarray, norm: np.ndarray, width: int, eps: float, out: np.ndarray, matrix: Matrix, layer: int, q: Quantised
) -> None:
    """out = norm(x), made ready for `matrix`."""
    while claim(me, len(x), 2):
        for row in share(me):
            layer_norm(x[row], norm, width, eps, out[row])
            if matrix.bits < 32:
                quantise(out[row], matrix, layer, me.scratch, q, row)


@routine
def prepare(me: Member, x: np.ndarray, matrix: Matrix, layer: int, q: Quantised) -> None:
    """Make x ready for `matrix`."""
    while matrix.bits < 32 and claim(me, len(x), 2):
        for row in share(me):
            quantise(x[row], matrix, layer, me.scratch, q, row)


@routine
def linear(me: Member, x: np.ndarray, q: Quantised, matrix: Matrix, layer: int, then: int, out: np.ndarray) -> None:
    """out = x @ matrix + bias, `then` stored, added to out, or passed through an activation."""
    while claim(me, matrix.blocks.shape[1], 1 if len(x) <= 4 * ROWS else 6):
        for block in share(me):
            multiply(x, q, 0, len(x), matrix, layer, block, then, at(out, 0, block * BLOCK), out.strides[0], me.scratch)


@routine
def multiply(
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
    sums: np.ndarray,
) -> None:
    """Rows `start` to `stop` times one block of 64 columns, written from address `out` on."""
    bits, size = matrix.bits, matrix.blocks.shape[2]
    weights, panel_bytes = at(matrix.blocks, layer, block), size // (BLOCK // PANEL)
    steps, height = panel_bytes // STEP_BYTES, ROWS if bits == 32 else INT_ROWS
    # While the tiles work on this block, each fetches its part of the next, so that memory is never idle.
    tiles = (stop - start + height - 1) // height
    ahead, ahead_step = weights + (NEAR if tiles == 1 else size), (STEP_BYTES + tiles - 1) // tiles
    for row in range(start, stop, height):
        rows = min(height, stop - row)
        for p in range(BLOCK // PANEL):
            rest = weights + p * panel_bytes, steps, at(sums, p * PANEL), 4 * BLOCK, ahead, ahead_step
            if bits == 32:
                float_tile(rows, at(x, row), x.strides[0], 0, *rest)
            elif bits == 8:
                int8_tile(rows, at(q.values, row), q.values.strides[0], at(q.sums, row), *rest)
            else:
                int4_tile(rows, at(q.values, row), q.values.strides[0], at(q.sums, row), *rest)
            ahead += ahead_step * steps
        for r in range(rows):
            v, target = load(at(sums, r * BLOCK)), out + (row - start + r) * out_stride
            if bits < 32:
                v = v * load(at(matrix.outputs, layer, SCALE, block * BLOCK)) * q.scales[row + r] + q.offsets[row + r]
            v = v + load(at(matrix.outputs, layer, BIAS, block * BLOCK))
            if then == ADD:
                v = v + load(target)
            elif then != STORE:
                v = activate(v, then)
            store(target, v)
