"""Matrix products, with the bias and what follows it applied while the sums are still in the first-level cache."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.compiling import routine
from glassgpt.cpu.functions import activate, layer_norm
from glassgpt.cpu.simd import at, fma, hadamard, larger, largest, load, magnitude, splat, store, store_bytes, total
from glassgpt.cpu.target import BLOCK, INT_ROWS, PANEL, ROWS
from glassgpt.cpu.team import Member, claim, share
from glassgpt.cpu.tile import RUN, STEP_BYTES, float_tile, int2_tile, int8_tile, true_sums

STORE, ADD = -1, -2  # what becomes of a product, if not an activation
BIAS, OPENING_BIAS, SCALE = range(3)
CENTRE, OPENING_CENTRE, GAIN, MEAN_ROW = range(4)
GROUP = 8 * ROWS  # rows whose sums are held at a time
NEAR = 2048  # how many bytes ahead to fetch weights that are used only once


class Matrix(NamedTuple):
    """One weight matrix of every layer."""

    bits: int
    blocks: np.ndarray  # uint8 [layers, outputs / 64, bytes]: the panels of 64 output columns
    outputs: np.ndarray  # [layers, (BIAS, OPENING_BIAS, SCALE), outputs]
    inputs: np.ndarray  # [layers, (CENTRE, OPENING_CENTRE, GAIN and, in a head, MEAN_ROW), inputs]: see quantising.py


class Quantised(NamedTuple):
    """Rows of input to a whole-number matrix."""

    values: np.ndarray  # int8 [rows, widest input]
    sums: np.ndarray  # int32 [rows]
    scales: np.ndarray
    offsets: np.ndarray  # what the mean row, which the matrix lacks, would add to every output
    opening: np.ndarray  # uint8: 1 for a row at position 0, which has a centre and a bias of its own


@routine
def rotation_width(depth: int) -> int:
    """How many channels are mixed together: 64 times a power of four, as far as that divides them evenly."""
    return 1024 if depth % 1024 == 0 else 256 if depth % 256 == 0 else BLOCK


@routine
def quantise(x: np.ndarray, matrix: Matrix, layer: int, scratch: np.ndarray, q: Quantised, row: int) -> None:
    """Centre, scale and rotate one row as the matrix expects, then round it to 8 bits."""
    inputs = matrix.inputs[layer]
    depth, peak, offset = inputs.shape[1], splat(1e-20), splat(0.0)
    centre = inputs[CENTRE + q.opening[row]]
    for i in range(0, depth, BLOCK):
        centred = load(at(x, i)) - load(at(centre, i))
        if len(inputs) > MEAN_ROW:
            offset = fma(centred, load(at(inputs, MEAN_ROW, i)), offset)
        store(at(scratch, i), hadamard(centred * load(at(inputs, GAIN, i))))
    span = BLOCK
    while span < rotation_width(depth):
        for group in range(0, depth, 4 * span):
            for i in range(group, group + span, BLOCK):
                rotate_four(at(scratch, i), 4 * span)
        span *= 4
    for i in range(0, depth, BLOCK):
        peak = larger(peak, magnitude(load(at(scratch, i))))
    scale, sums = largest(peak) / np.float32(127), splat(0.0)
    for i in range(0, depth, BLOCK):
        sums = sums + store_bytes(at(q.values, row, i), load(at(scratch, i)) * (np.float32(1) / scale))
    q.scales[row], q.offsets[row], q.sums[row] = scale, total(offset), total(sums)


@routine
def rotate_four(address: int, stride: int) -> None:
    a, b, c, d = load(address), load(address + stride), load(address + 2 * stride), load(address + 3 * stride)
    a, b, c, d = a + b, a - b, c + d, c - d
    store(address, a + c)
    store(address + stride, b + d)
    store(address + 2 * stride, a - c)
    store(address + 3 * stride, b - d)


@routine
def normalise(
    me: Member,
    x: np.ndarray,
    norm: np.ndarray,
    width: int,
    eps: float,
    out: np.ndarray,
    matrix: Matrix,
    layer: int,
    q: Quantised,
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
    bits, weights, size = matrix.bits, at(matrix.blocks, layer, block), matrix.blocks.shape[2]
    for first in range(start, stop, GROUP):
        rows = min(GROUP, stop - first)
        inputs, stride = (at(x, first), x.strides[0]) if bits == 32 else (at(q.values, first), q.values.strides[0])
        sum_products(inputs, stride, rows, weights, size, bits, first == start, sums)
        for r in range(rows):
            row, bias, v = first + r, BIAS, load(at(sums, r * BLOCK))
            if bits < 32:
                bias += q.opening[row]
                v = true_sums(v, q.sums[row], bits == 2)
                v = v * load(at(matrix.outputs, layer, SCALE, block * BLOCK)) * q.scales[row] + q.offsets[row]
            v, target = v + load(at(matrix.outputs, layer, bias, block * BLOCK)), out + (row - start) * out_stride
            if then == ADD:
                v = v + load(target)
            elif then != STORE:
                v = activate(v, then)
            store(target, v)


@routine
def sum_products(
    x: int, stride: int, rows: int, weights: int, size: int, bits: int, cold: bool, sums: np.ndarray
) -> None:
    """Go through a block's weights once, in order, giving each run of them to all the rows."""
    steps = size // (4 * BLOCK)
    height, run = (ROWS, RUN) if bits == 32 else (INT_ROWS, 2 * RUN)
    # While the tiles work on one run, each fetches its part of the next, so that memory is never idle.
    tiles = (rows + height - 1) // height
    ahead_step = (STEP_BYTES + tiles - 1) // tiles if cold else 0
    for column in range(0, BLOCK, PANEL):
        for step in range(0, steps, run):
            count = min(run, steps - step)
            ahead = weights + (NEAR if tiles == 1 else count * STEP_BYTES)
            for row in range(0, rows, height):
                inputs, out = x + row * stride + step * (16 if bits == 2 else 4), at(sums, row * BLOCK + column)
                tall = min(height, rows - row)
                arguments = tall, inputs, stride, weights, count, ahead, ahead_step, out, step > 0, 4 * BLOCK
                if bits == 32:
                    float_tile(*arguments)
                elif bits == 8:
                    int8_tile(*arguments)
                else:
                    int2_tile(*arguments)
                ahead += ahead_step * count
            weights += count * STEP_BYTES
