"""The innermost loop of every matrix product: a few rows times one panel, with the sums held in registers.

A panel is PANEL output columns. For each step along the inputs it holds one 32-bit word a column: one float32, four
8-bit weights, or eight 4-bit weights (the first four in the low halves of the bytes). Whole-number weights are stored
with half their range added, because VNNI multiplies unsigned bytes by signed ones.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from glassgpt.cpu.simd import F32, I8, I16, I32, I64, Value, broadcast, call, emit_prefetch, primitive, read, shuffle, write
from glassgpt.cpu.target import INT_ROWS, LANES, PANEL, ROWS, VECTORS, VNNI, X86

FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
STEP_BYTES = 4 * PANEL


def _tile(bits: int) -> Any:
    def tile(b: Value, rows: Value, *arguments: Value) -> None:
        done = b.append_basic_block()
        switch = b.switch(rows, done)
        for count in range(1, (ROWS if bits == 32 else INT_ROWS) + 1):
            switch.add_case(I64(count), case := b.append_basic_block())
            b.position_at_end(case)
            _emit(b, bits, count, *arguments)
            b.branch(done)
        b.position_at_end(done)

    return primitive(types.none, *[types.int64] * 10)(tile)


def _emit(
    b: Value,
    bits: int,
    rows: int,
    x: Value,  # addresses and strides are in bytes
    x_stride: Value,
    x_sums: Value,  # each row's int32 sum, for whole-number inputs
    panel: Value,
    steps: Value,
    out: Value,
    out_stride: Value,
    ahead: Value,  # what to fetch from memory meanwhile,
    ahead_step: Value,  # and how many bytes of it at each step
) -> None:
    def offset(base: Value, index: Value, stride: Value, extra: int = 0) -> Value:
        return b.add(base, b.add(b.mul(index, stride), I64(extra)))

    kind, words = FLOATS if bits == 32 else INTS, 2 if bits == 4 else 1
    multiply_add: Callable[..., Value] = _float_product if bits == 32 else _byte_product
    sums = [[cgutils.alloca_once_value(b, kind(None)) for _ in range(VECTORS)] for _ in range(rows)]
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
                    b.store(multiply_add(b, b.load(sums[r][v]), weights[v], value), sums[r][v])
    for r in range(rows):
        for v in range(VECTORS):
            result = b.load(sums[r][v])
            if bits < 32 and (VNNI or bits == 4):
                excess = b.mul(read(b, b.add(x_sums, I64(4 * r)), I32), I32(1 << (bits - 1)))
                result = b.sub(result, broadcast(b, excess, LANES))
            write(b, offset(out, I64(r), out_stride, 4 * LANES * v), result if bits == 32 else b.sitofp(result, FLOATS))


def _unpack(b: Value, bits: int, stored: Value, word: int) -> Value:
    if bits == 4:
        return b.and_(b.lshr(stored, INTS([4 * word] * LANES)), INTS([0x0F0F0F0F] * LANES))
    if bits == 8 and not VNNI:
        return b.xor(stored, INTS([0x80808080] * LANES))  # back to signed
    return stored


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
        sums = b.add(sums, _pair_products(b, w, x))
    return sums


def _pair_products(b: Value, w: Value, x: Value) -> Value:
    if X86 and LANES > 4:
        return call(b, "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512", INTS, w, x)
    products = b.sext(b.mul(w, x), ir.VectorType(I32, 2 * LANES))
    return b.add(*(shuffle(b, products, range(start, 2 * LANES, 2)) for start in (0, 1)))


float_tile, int8_tile, int4_tile = _tile(32), _tile(8), _tile(4)
