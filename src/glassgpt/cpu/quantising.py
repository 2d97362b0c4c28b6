"""int8 weights that do not hurt GPT-2.

A few of its channels are huge and nearly constant, and plain rounding spends all 8 bits on them. So x @ Wᵀ is first
rewritten, with no change to its value, into a product of two evenly spread factors:

1. The input's mean is subtracted, and its effect folded into the bias. So is the mean row of W, which only shifts all
   outputs alike; the kernel adds that shift back in float32.
2. Each channel is divided by √(input deviation / weight deviation), and W multiplied by the same.
3. Both are rotated, 64 channels at a time, by a Hadamard matrix, which spreads what outliers remain.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from glassgpt.backend import Floats
from glassgpt.cpu.head import Head
from glassgpt.cpu.linear import BIAS, SCALE, Matrix
from glassgpt.cpu.target import BLOCK
from glassgpt.cpu.weights import lay_out

HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6)
NIBBLE_STEP = 0.34  # in standard deviations: the best spacing of 16 levels for a normal distribution
PIECE = 4096  # rows at a time, so that the head needs no second float32 copy


class Statistics(NamedTuple):
    """Of each input channel of a matrix, on sample text."""

    mean: Floats
    deviation: Floats

    @classmethod
    def of(cls, inputs: Floats) -> "Statistics":
        return cls(inputs.mean(axis=0), inputs.std(axis=0))


def pack_bytes(matrix: Matrix, layer: int, weight: Floats, bias: Floats, inputs: Statistics, head: Head | None) -> None:
    """Fill one layer of an int8 matrix and, for a screened head, its other two copies."""
    width = weight.shape[1]
    mean, mean_row = inputs.mean[:width], weight.mean(axis=0)
    gain = np.sqrt(_floored(weight[:: 1 + len(weight) // PIECE].std(axis=0)) / _floored(inputs.deviation[:width]))
    matrix.inputs[layer, :, :width] = mean, gain, mean_row
    matrix.outputs[layer, BIAS, : len(bias)] = bias + weight @ mean
    for start in range(0, len(weight), PIECE):
        piece = weight[start : start + PIECE]
        rotated = np.zeros((len(piece), matrix.inputs.shape[2]), np.float32)
        rotated[:, :width] = (piece - mean_row) / (gain * BLOCK)  # rotating both sides multiplies by 64
        rotated = (rotated.reshape(-1, BLOCK) @ HADAMARD).reshape(rotated.shape)
        levels = _round(matrix, layer, start, rotated, np.abs(rotated).max(axis=1) / 127)
        if head is not None:
            head.rows[start : start + len(piece)] = levels
            head.screen.outputs[0, BIAS] = matrix.outputs[0, BIAS]
            _round(head.screen, 0, start, rotated, rotated.std(axis=1) * NIBBLE_STEP)


def _floored(deviation: Floats) -> Floats:
    """A channel that hardly varied in the sample may vary in other text."""
    return np.maximum(deviation, 0.05 * np.median(deviation) + 1e-3 * deviation.mean() + 1e-12)


def _round(matrix: Matrix, layer: int, start: int, rows: Floats, scales: Floats) -> np.ndarray:
    half = 1 << (matrix.bits - 1)
    levels = np.clip(np.rint(rows / np.maximum(scales, 1e-30)[:, None]), -half, half - 1)
    stored = (levels + half).astype(np.uint8)
    if matrix.bits == 4:
        pairs = stored.reshape(len(rows), -1, 2, 4)
        stored = (pairs[:, :, 0] | pairs[:, :, 1] << 4).reshape(len(rows), -1)
    lay_out(stored.view(np.uint32), matrix.blocks[layer, start // BLOCK :], np.uint32)
    matrix.outputs[layer, SCALE, start : start + len(rows)] = scales
    return levels
