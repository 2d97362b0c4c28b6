"""int8 weights that do not hurt the model.

A few of its channels are huge and nearly constant, and plain rounding spends all 8 bits on them. So x @ Wᵀ is first
rewritten, with no change to its value, into a product of two evenly spread factors:

1. The input's mean is subtracted, and its effect folded into the bias. So is the mean row of the head, which only
   shifts all outputs alike; the kernel adds that shift back in float32. Position 0, where attention rests when it has
   nothing to look at, is unlike any other and has a mean of its own.
2. Each channel is divided by √(input deviation / weight deviation), and W multiplied by the same.
3. Both are rotated by a Hadamard matrix, or the like of one, which spreads what outliers remain.

The weights are then rounded a few columns at a time, and the later columns are moved to cancel what the earlier ones'
errors do to typical inputs (error feedback, as in GPTQ).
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

FEEDBACK_RUNS = 8
DAMPING = 2.0  # how much of an input is taken to be unlike the examples


def pack_bytes(
    matrix: Matrix, layer: int, pieces: Pieces, bias: Floats, inputs: Statistics, head: ReadOut | None
) -> None:
    """Fill one layer of an int8 matrix and, for a screened head, its other two copies."""
    width, centres = len(inputs.mean), np.stack([inputs.mean, inputs.first_mean])
    mean, squares = sum(moments(piece) for _, piece in pieces()) / np.float64(len(bias))  # type: ignore[misc]
    spread = deviation(mean, squares)
    gain = np.sqrt((spread + 0.05 * spread.mean() + 1e-12) / _floored(inputs.deviation))
    matrix.inputs[layer, :MEAN_ROW, :width], mean_row = (*centres, gain), np.zeros(width, np.float32)
    if len(matrix.inputs[layer]) > MEAN_ROW:
        matrix.inputs[layer, MEAN_ROW, :width] = mean_row[:] = mean
    examples = np.zeros((len(inputs.examples), matrix.inputs.shape[2]), np.float32)
    examples[:, :width] = inputs.examples * (inputs.deviation * gain)
    feedback = _feedback(rotate(examples))
    for start, piece in pieces():
        stop = start + len(piece)
        matrix.outputs[layer, :SCALE, start:stop] = bias[start:stop] + centres @ piece.T
        rotated = np.zeros((len(piece), matrix.inputs.shape[2]), np.float32)
        rotated[:, :width] = (piece - mean_row) / gain
        rotated = rotate(rotated)
        scales = row_scales(rotated)
        levels = _round(rotated / scales[:, None], feedback)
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
    return scales * np.maximum(1, _lengths(rows / scales[:, None]) / LENGTH_LIMIT)


def _lengths(rows: Floats) -> Floats:
    """For each row, the greatest length of the weights that meet in one int16."""
    meets = np.eye(2, dtype=np.float32)[np.arange(4 * SHORT_STEPS) % 4 // 2]
    return np.sqrt((np.square(rows).reshape(-1, len(meets)) @ meets).reshape(len(rows), -1).max(axis=1))


def _feedback(examples: Floats) -> list[tuple[slice, Floats]]:
    """Each run of columns, and the matrix that turns its errors into the best change to the later columns."""
    examples = examples / max(np.abs(examples).max(), 1e-30)
    gram, width = (examples @ examples.T).astype(np.float64), examples.shape[1] // FEEDBACK_RUNS
    damping = np.eye(len(gram)) * (DAMPING * np.trace(gram) / examples.shape[1] + 1e-9)
    steps = []
    for start in range(0, examples.shape[1], width):
        now, later = examples[:, start : start + width], examples[:, start + width :]
        gram -= now @ now.T
        steps.append((slice(start, start + width), np.linalg.solve(gram + damping, now).T.astype(np.float32) @ later))
    return steps


def _round(rows: Floats, feedback: list[tuple[slice, Floats]]) -> Floats:
    levels = rows.copy()
    for run, change in feedback:
        rounded = np.rint(levels[:, run]).clip(-127, 127)
        levels[:, run.stop :] += (levels[:, run] - rounded) @ change
        levels[:, run] = rounded
    if SHORT_SUMS:  # the limit allows for plain rounding only
        too_long = _lengths(levels) > LENGTH_LIMIT + 2
        levels[too_long] = np.rint(rows[too_long])
    return levels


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
    """A channel that hardly varied in the sample may vary in other text, so only large differences count."""
    return np.sqrt(spread**2 + 2 * np.median(spread) ** 2) + 1e-3 * spread.mean() + 1e-12


def write_rows(matrix: Matrix, layer: int, start: int, stored: Any, scales: Floats) -> None:
    lay_out(stored.reshape(len(scales), -1).view(np.uint32), matrix.blocks[layer, start // BLOCK :], np.uint32)
    matrix.outputs[layer, SCALE, start : start + len(scales)] = scales
