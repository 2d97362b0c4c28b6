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
from glassgpt.cpu.calibration import Statistics
from glassgpt.cpu.head import ReadOut
from glassgpt.cpu.linear import SCALE, Matrix
from glassgpt.cpu.rounding import MEAN_ROW, MIXERS, rotation_factors
from glassgpt.cpu.target import BLOCK, SHORT_SUMS
from glassgpt.cpu.tile import BYTE_ZERO, LENGTH_LIMIT, SHORT_STEPS
from glassgpt.cpu.weights import lay_out

PIECE = 4096  # rows at a time, so that the head needs no second float32 copy


def pack_bytes(
    matrix: Matrix, layer: int, weight: Floats, bias: Floats, inputs: Statistics, head: ReadOut | None
) -> None:
    """Fill one layer of an int8 matrix and, for a screened head, its other two copies."""
    width = weight.shape[1]
    centres, mean_row = np.stack([inputs.mean, inputs.first_mean])[:, :width], np.float32(0)
    if len(matrix.inputs[layer]) > MEAN_ROW:
        matrix.inputs[layer, MEAN_ROW, :width] = mean_row = weight.mean(axis=0)
    gain = np.sqrt(_floored(weight[:: 1 + len(weight) // PIECE].std(axis=0)) / _floored(inputs.deviation[:width]))
    matrix.inputs[layer, :MEAN_ROW, :width] = *centres, gain
    matrix.outputs[layer, :SCALE, : len(bias)] = bias + centres @ weight.T
    for start in range(0, len(weight), PIECE):
        piece = weight[start : start + PIECE]
        rotated = np.zeros((len(piece), matrix.inputs.shape[2]), np.float32)
        rotated[:, :width] = (piece - mean_row) / gain
        rotated = _rotate(rotated)
        scales = row_scales(rotated)
        levels = np.rint(rotated / scales[:, None])
        _write(matrix, layer, start, (levels + BYTE_ZERO).astype(np.int16).astype(np.uint8), scales)
        if head is not None:
            head.rows[start : start + len(piece)] = levels
            _pack_screen(head.screen, start, rotated)
            head.screen.outputs[0, :SCALE] = matrix.outputs[0, :SCALE]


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
    _write(screen, 0, start, sum(fields[:, :, i] << 2 * i for i in range(4)), scales)


def _rotate(rows: Floats) -> Floats:
    """The inverse of the kernel's rotation, as two small factors."""
    span, parts = rotation_factors(rows.shape[1])
    across = np.kron(MIXERS[parts, :parts, :parts], _hadamard(span // BLOCK)) / (parts * span)
    return (across @ (rows.reshape(-1, BLOCK) @ _hadamard(BLOCK)).reshape(-1, len(across), BLOCK)).reshape(rows.shape)


def _hadamard(size: int) -> Floats:
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(np.float32)


def _floored(deviation: Floats) -> Floats:
    """A channel that hardly varied in the sample may vary in other text."""
    return np.maximum(deviation, 0.05 * np.median(deviation) + 1e-3 * deviation.mean() + 1e-12)


def _write(matrix: Matrix, layer: int, start: int, stored: Any, scales: Floats) -> None:
    lay_out(stored.reshape(len(scales), -1).view(np.uint32), matrix.blocks[layer, start // BLOCK :], np.uint32)
    matrix.outputs[layer, SCALE, start : start + len(scales)] = scales
