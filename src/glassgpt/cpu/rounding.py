"""Rounding a matrix's input to 8 bits. quantising.py gives the reasons, and does the same to the weights."""

from typing import NamedTuple

import numpy as np

from glassgpt.cpu.compiling import routine
from glassgpt.cpu.simd import at, fma, hadamard, larger, largest, load, magnitude, splat, store, store_bytes, total
from glassgpt.cpu.target import BLOCK, SHORT_SUMS
from glassgpt.cpu.tile import LENGTH_LIMIT, PAIR_LIMIT, pair_sums, squared_lengths, store_starts

CENTRE, FIRST_CENTRE, GAIN, MEAN_ROW = range(4)  # the rows of `Matrix.inputs`; only a head has the last
MOST_PARTS = 20


def _hartley(size: int) -> np.ndarray:
    angles = 2 * np.pi / max(1, size) * np.outer(range(MOST_PARTS), range(MOST_PARTS))
    return np.cos(angles) + np.sin(angles)


# MIXERS[n, :n, :n] does for any n what a Hadamard matrix does for powers of two: its square is n times the identity.
MIXERS = np.array([_hartley(size) for size in range(MOST_PARTS + 1)], np.float32)


class Quantised(NamedTuple):
    """Rows of input to an integer matrix."""

    values: np.ndarray  # int8 [rows, the widest input and then the tiles' starts]
    starts: int  # the column where those begin
    sums: np.ndarray  # int32 [rows]
    scales: np.ndarray
    offsets: np.ndarray  # what the mean row, which the matrix lacks, would add to every output
    is_first: np.ndarray  # uint8: 1 for a row at position 0, which has a centre and a bias of its own


@routine
def rotation_factors(depth: int) -> tuple[int, int]:
    """How many channels a Hadamard matrix mixes, and how many such parts are then mixed with each other."""
    span = 1024 if depth % 1024 == 0 else 256 if depth % 256 == 0 else BLOCK
    parts = min(depth // span, MOST_PARTS)
    while depth // span % parts:
        parts -= 1
    return span, parts


@routine
def quantise(x: int, inputs: np.ndarray, scratch: np.ndarray, q: Quantised, row: int) -> None:
    """Centre, scale and rotate one row as the matrix expects, then round it to 8 bits."""
    depth, offset = inputs.shape[1], splat(0.0)
    centre, mixed, rotated = at(inputs, CENTRE + q.is_first[row]), at(scratch, 0), at(scratch, depth)
    for i in range(0, depth, BLOCK):
        centred = load(x + 4 * i) - load(centre + 4 * i)
        if len(inputs) > MEAN_ROW:
            offset = fma(centred, load(at(inputs, MEAN_ROW, i)), offset)
        store(mixed + 4 * i, hadamard(centred * load(at(inputs, GAIN, i))))
    (span, parts), distance = rotation_factors(depth), BLOCK
    while distance < span:
        for group in range(0, depth, 4 * distance):
            for i in range(group, group + distance, BLOCK):
                rotate_four(mixed + 4 * i, 4 * distance)
        distance *= 4

    peaks, lengths = splat(1e-20), splat(0.0)
    for group in range(0, depth, parts * span):
        for i in range(group, group + span, BLOCK):
            for part in range(parts):
                v = splat(0.0)
                for other in range(parts):
                    v = fma(load(mixed + 4 * (i + other * span)), MIXERS[parts, part, other], v)
                store(rotated + 4 * (i + part * span), v)
    for i in range(0, depth, BLOCK):
        sizes = magnitude(load(rotated + 4 * i))
        peaks = larger(peaks, pair_sums(sizes) if SHORT_SUMS else sizes)
        if SHORT_SUMS:
            lengths = larger(lengths, squared_lengths(sizes))
    scale = max(largest(peaks) / np.float32(PAIR_LIMIT), np.sqrt(largest(lengths)) / np.float32(LENGTH_LIMIT))

    sums = splat(0.0)
    for i in range(0, depth, BLOCK):
        rounded = store_bytes(at(q.values, row, i), load(rotated + 4 * i) * (np.float32(1) / scale))
        sums = sums + rounded
        if SHORT_SUMS:
            store_starts(at(q.values, row, q.starts + i // 8), rounded)
    q.scales[row], q.offsets[row], q.sums[row] = scale, total(offset), total(sums)


@routine
def rotate_four(address: int, stride: int) -> None:
    a, b, c, d = load(address), load(address + stride), load(address + 2 * stride), load(address + 3 * stride)
    a, b, c, d = a + b, a - b, c + d, c - d
    store(address, a + c)
    store(address + stride, b + d)
    store(address + 2 * stride, a - c)
    store(address + 3 * stride, b - d)
