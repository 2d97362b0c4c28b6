"""The innermost loop of every matrix product: a few rows times one panel, with the sums held in registers.

A panel is PANEL output columns. For each step along the inputs it holds one 32-bit word a column: one float32, two
int16s, four 8-bit weights, or sixteen 2-bit weights (the first four in the bytes' lowest bits). VNNI multiplies
unsigned bytes by signed ones, so an 8-bit u stands for u - 128, and a 2-bit u for 2u - 3.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from glassgpt.cpu.simd import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    Vector,
    broadcast,
    call,
    emit_prefetch,
    primitive,
    read,
    shuffle,
    write,
)
from glassgpt.cpu.target import BLOCK, INT_ROWS, LANES, PANEL, ROWS, VECTORS, VNNI, X86

FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
STEP_BYTES = 4 * PANEL
RUN = 128  # steps to sum at a time: one long running sum of floats loses several times more to rounding


def _tile(bits: int) -> Any:
    def tile(b: Value, rows: Value, *arguments: Value) -> None:
        done = b.append_basic_block()
        switch = b.switch(rows, done)
        for count in range(1, (ROWS if bits >= 16 else INT_ROWS) + 1):
            switch.add_case(I64(count), case := b.append_basic_block())
            b.position_at_end(case)
            _emit(b, bits, count, *arguments)
            b.branch(done)
        b.position_at_end(done)

    return primitive(types.none, *[types.int64] * 8, types.boolean, types.int64)(tile)


def _emit(
    b: Value,
    bits: int,
    rows: int,
    x: Value,  # addresses and strides are in bytes
    x_stride: Value,
    panel: Value,
    steps: Value,
    ahead: Value,  # what to fetch from memory meanwhile,
    ahead_step: Value,  # and how many bytes of it at each step
    out: Value,  # float32, or int32 for whole-number weights
    add: Value,  # whether to add to what is there
    out_stride: Value,
) -> None:
    def offset(base: Value, index: Value, stride: Value, extra: int = 0) -> Value:
        return b.add(base, b.add(b.mul(index, stride), I64(extra)))

    kind, plus = (FLOATS, b.fadd) if bits == 32 else (INTS, b.add)
    multiply_add = {32: _float_product, 16: _short_product}.get(bits, _byte_product)
    words = 4 if bits == 2 else 1
    sums = {(r, v): cgutils.alloca_once_value(b, kind(None)) for r in range(rows) for v in range(VECTORS)}

    with cgutils.for_range(b, steps) as loop:
        for line in range(0, STEP_BYTES, 64):
            emit_prefetch(b, offset(ahead, loop.index, ahead_step, line))
        stored = [read(b, offset(panel, loop.index, I64(STEP_BYTES), 4 * LANES * v), kind) for v in range(VECTORS)]
        for word in range(words):
            weights = [_unpack(b, bits, vector, word) for vector in stored]
            inputs = offset(x, loop.index, I64(4 * words), 4 * word)
            for r in range(rows):
                value = broadcast(b, read(b, offset(inputs, I64(r), x_stride), kind.element), LANES)
                for v in range(VECTORS):
                    b.store(multiply_add(b, b.load(sums[r, v]), weights[v], value), sums[r, v])

    places = {(r, v): offset(out, I64(r), out_stride, 4 * LANES * v) for r, v in sums}
    with b.if_then(add):
        for cell, place in places.items():
            b.store(plus(read(b, place, kind), b.load(sums[cell])), sums[cell])
    for cell, place in places.items():
        write(b, place, b.load(sums[cell]))


def _unpack(b: Value, bits: int, stored: Value, word: int) -> Value:
    if bits == 2:
        return b.and_(b.lshr(stored, INTS([2 * word] * LANES)), INTS([0x03030303] * LANES))
    if bits == 8 and not VNNI:
        return b.xor(stored, INTS([0x80808080] * LANES))  # back to signed
    return stored


@primitive(Vector, Vector, types.int32, types.boolean)
def true_sums(b: Value, raw: Value, input_sum: Value, two_bit: Value) -> Value:
    """Turn what whole-number tiles wrote into the products with the weights that their codes stand for."""
    sums = b.bitcast(raw, ir.VectorType(I32, BLOCK))
    excess = b.mul(input_sum, b.select(two_bit, I32(3), I32(128 if VNNI else 0)))
    return b.sitofp(b.sub(b.select(two_bit, b.add(sums, sums), sums), broadcast(b, excess, BLOCK)), raw.type)


def _float_product(b: Value, sums: Value, weights: Value, inputs: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, inputs, weights, sums)


def _byte_product(b: Value, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add four products of bytes to each lane."""
    if VNNI:
        operands = b.bitcast(weights, BYTES), b.bitcast(inputs, BYTES)
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, *operands)
    # Widen to 16 bits first: AVX2's own byte product saturates.
    eight = SHORTS([8] * 2 * LANES)
    for shift in eight, SHORTS(None):
        w, x = (b.ashr(b.shl(b.bitcast(operand, SHORTS), shift), eight) for operand in (weights, inputs))
        sums = _short_product(b, sums, w, x)
    return sums


def _short_product(b: Value, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add two products of int16s to each lane."""
    w, x = b.bitcast(weights, SHORTS), b.bitcast(inputs, SHORTS)
    if VNNI:
        return call(b, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", INTS, sums, w, x)
    if X86 and LANES > 4:
        name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return b.add(sums, call(b, name, INTS, w, x))
    products = b.mul(*(b.sext(operand, ir.VectorType(I32, 2 * LANES)) for operand in (w, x)))
    return b.add(sums, b.add(*(shuffle(b, products, range(start, 2 * LANES, 2)) for start in (0, 1))))


float_tile, int16_tile, int8_tile, int2_tile = map(_tile, (32, 16, 8, 2))
