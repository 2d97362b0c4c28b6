"""int8 weights that do not hurt the model.

A few of its channels are huge and nearly constant, and plain rounding spends all 8 bits on them. So x @ Wᵀ is first
rewritten, with no change to its value, into a product of two evenly spread factors:

1. The input's mean is subtracted, and its effect folded into the bias. So is the mean row of the head, which only
   shifts all outputs alike; the kernel adds that shift back in float32. Position 0, where attention rests when it has
   nothing to look at, is unlike any other and has a mean of its own.
2. Each channel is divided by √(input deviation / weight deviation), and W multiplied by the same.
3. Both are rotated by a Hadamard matrix, or the like of one, which spreads what outliers remain.
"""

from typing import Any

import numpy as np

from glassgpt.backend import Floats
from glassgpt.cpu.calibration import Statistics, deviation, moments
from glassgpt.cpu.head import ReadOut
from glassgpt.cpu.linear import SCALE, Matrix
from glassgpt.cpu.rounding import MEAN_ROW, MIXERS, rotation_factors
from glassgpt.cpu.target import BLOCK, SHORT_SUMS
from glassgpt.cpu.tile import BYTE_ZERO, LENGTH_LIMIT, SHORT_STEPS
from glassgpt.cpu.weights import Pieces, lay_out


def pack_bytes(
    matrix: Matrix, layer: int, pieces: Pieces, bias: Floats, inputs: Statistics, head: ReadOut | None
) -> None:
    """Fill one layer of an int8 matrix and, for a screened head, its other two copies."""
    width, centres = len(inputs.mean), np.stack([inputs.mean, inputs.first_mean])
    mean, squares = sum(moments(piece) for _, piece in pieces()) / np.float64(len(bias))  # type: ignore[misc]
    gain = np.sqrt(_floored(deviation(mean, squares)) / _floored(inputs.deviation))
    matrix.inputs[layer, :MEAN_ROW, :width], mean_row = (*centres, gain), np.zeros(width, np.float32)
    if len(matrix.inputs[layer]) > MEAN_ROW:
        matrix.inputs[layer, MEAN_ROW, :width] = mean_row[:] = mean
    for start, piece in pieces():
        stop = start + len(piece)
        matrix.outputs[layer, :SCALE, start:stop] = bias[start:stop] + centres @ piece.T
        rotated = np.zeros((len(piece), matrix.inputs.shape[2]), np.float32)
        rotated[:, :width] = (piece - mean_row) / gain
        rotated = rotate(rotated)
        scales = row_scales(rotated)
        levels = np.rint(rotated / scales[:, None])
        write_rows(matrix, layer, start, (levels + BYTE_ZERO).astype(np.int16).astype(np.uint8), scales)
        if head is not None:
            head.rows[start:stop] = levels
            _pack_screen(head.screen, start, rotated)
            head.screen.outputs[0, :SCALE, start:stop] = matrix.outputs[0, :SCALE, start:stop]


def row_scales(rows: Floats) -> Floats:
    """The finest steps that tile.py's limits allow."""
    scales = np.maximum(np.maximum(rows.max(axis=1), -rows.min(axis=1)) / 127, 1e-30)
    if not SHORT_SUMS:
        return scales
    meets = np.eye(2, dtype=np.float32)[np.arange(4 * SHORT_STEPS) % 4 // 2]  # which int16 each weight goes to
    squares = np.square(rows / scales[:, None]).reshape(-1, len(meets)) @ meets
    return scales * np.maximum(1, np.sqrt(squares.reshape(len(rows), -1).max(axis=1)) / LENGTH_LIMIT)


def _pack_screen(screen: Matrix, start: int, rows: Floats) -> None:
    """Four levels a standard deviation apart, which is best for a normal distribution, scaled to have no bias."""
    codes = np.clip(np.floor(rows / np.maximum(rows.std(axis=1, keepdims=True), 1e-30)) + 2, 0, 3)
    scales = (rows * rows).sum(axis=1) / np.maximum((rows * (2 * codes - 3)).sum(axis=1), 1e-30)
    fields = codes.astype(np.uint8).reshape(len(rows), -1, 4, 4)
    write_rows(screen, 0, start, sum(fields[:, :, i] << 2 * i for i in range(4)), scales)


def rotate(rows: Floats) -> Floats:
    """The inverse of the kernel's rotation, as two small factors."""
    span, parts = rotation_factors(rows.shape[1])
    across = np.kron(MIXERS[parts, :parts, :parts], _hadamard(span // BLOCK)) / (parts * span)
    return (across @ (rows.reshape(-1, BLOCK) @ _hadamard(BLOCK)).reshape(-1, len(across), BLOCK)).reshape(rows.shape)


def _hadamard(size: int) -> Floats:
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(np.float32)


def _floored(spread: Floats) -> Floats:
    """A channel that hardly varied in the sample may vary in other text."""
    return np.maximum(spread, 0.05 * np.median(spread) + 1e-3 * spread.mean() + 1e-12)


def write_rows(matrix: Matrix, layer: int, start: int, stored: Any, scales: Floats) -> None:
    lay_out(stored.reshape(len(scales), -1).view(np.uint32), matrix.blocks[layer, start // BLOCK :], np.uint32)
    matrix.outputs[layer, SCALE, start : start + len(scales)] = scales
