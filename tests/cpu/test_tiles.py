"""The integer products against NumPy, on the worst inputs that rounding can give. Needs no torch."""

import numba
import numpy as np
import pytest

from glassgpt.cpu import quantising, target, tile
from glassgpt.cpu.linear import SCALE, STORE, Matrix, multiply
from glassgpt.cpu.memory import allocate
from glassgpt.cpu.rounding import GAIN, Quantised, quantise
from glassgpt.cpu.simd import at
from glassgpt.cpu.team import Member

DEPTH = 1280


@numba.njit
def products(me, x, matrix, q, out):
    for row in range(len(x)):
        quantise(at(x, row), matrix.inputs[0], me.scratch, q, row)
    multiply(me, x, q, 0, len(x), matrix, 0, 0, STORE, at(out, 0), out.strides[0])


def worst_rows():
    """Rows that put all their size into one pair, one int16 or everywhere, with like and unlike signs."""
    place, rng = np.arange(DEPTH), np.random.default_rng(0)
    supports = [place < 1, place < 2, place < 4, (place < 32) & (place % 4 < 2), place % 32 < 2, place >= 0]
    signs = [1, -1, (-1) ** place, rng.choice([-1, 1], DEPTH)]
    rows = [support * sign for support in supports for sign in signs]
    return np.array(rows + list(rng.normal(size=(64 - len(rows), DEPTH))), np.float32)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 64])
def test_int8_sums_neither_saturate_nor_overflow(count):
    rows = worst_rows()
    levels = np.rint(rows / quantising.row_scales(rows)[:, None]).astype(np.int64)
    blocks = allocate((1, 1, 64 * DEPTH), np.uint8)
    matrix = Matrix(tile.INT8, False, blocks, allocate((1, 3, 64)), allocate((1, 3, DEPTH)))
    quantising.write_rows(matrix, 0, 0, (levels + tile.BYTE_ZERO).astype(np.uint8), np.ones(64))
    matrix.inputs[0, GAIN] = matrix.outputs[0, SCALE] = 1
    flags, floats = allocate(count, np.uint8), [allocate(count) for _ in range(2)]
    q = Quantised(allocate((count, 2 * DEPTH), np.int8), DEPTH, allocate(count, np.int32), *floats, flags)
    out = allocate((count, 64))
    alone = Member(1, 0, *[np.empty(0, np.int64)] * 3, scratch=allocate(4 * DEPTH))
    products(alone, quantising.rotate(rows[-count:]), matrix, q, out)  # the kernel rotates them back

    inputs = q.values[:, :DEPTH].astype(np.int64)
    np.testing.assert_allclose(inputs * q.scales[:, None], rows[-count:], atol=0.51 * q.scales.max())
    np.testing.assert_array_equal(out, (inputs @ levels.T).astype(np.float32) * q.scales[:, None])
    if target.SHORT_SUMS and count == 64:  # these rows do go to the limits
        assert np.abs(inputs).reshape(-1, 2).sum(1).max() >= 127
        assert (inputs[12, :32] * levels[12, :32]).sum() > 32_000
