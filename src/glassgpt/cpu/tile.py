"""The innermost loop of every matrix product: a few rows times one panel, with the sums held in registers.

A panel is PANEL output columns. For each step along the inputs it holds, for each column, one float of 32 or 16 bits,
or one 32-bit word: two int16s, four 8-bit weights, or sixteen 2-bit weights (the first four in the bytes' lowest bits).
An 8-bit code u stands for u - BYTE_ZERO, and a 2-bit u for 2u - 3.

Without VNNI, x86 multiplies bytes fastest by an instruction that adds neighbouring products in 16 bits, and saturates.
Two limits on the scales keep that exact. A pair of inputs has |a| + |b| ≤ 128, so 255 times it fits. And the 16 inputs
and 16 weights that meet in one int16 over SHORT_STEPS steps each have a length of at most 181, so their dot product
fits too (Cauchy-Schwarz). That sum may wrap on the way: it starts at minus what BYTE_ZERO will add, and so ends right.
"""

from typing import Any, NamedTuple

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
from glassgpt.cpu.target import (
    BLOCK,
    BYTE_ROWS,
    DOT_PRODUCT,
    HALF_FLOATS,
    LANES,
    PANEL,
    ROWS,
    SHORT_SUMS,
    VECTORS,
    VNNI,
    X86,
)

FLOAT32, BFLOAT16, FLOAT16, INT16, INT8, INT2 = range(6)  # the kinds of panel
BYTE_ZERO = 128 if VNNI or SHORT_SUMS else 0  # x86 multiplies unsigned bytes by signed ones
SHORT_STEPS = 8
PAIR_LIMIT, LENGTH_LIMIT = 127.0, 179.0  # before rounding, which adds up to 1 and 2
RUN = 128  # steps to sum at a time: one long running sum of floats loses several times more to rounding

FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
Sums = dict[tuple[int, int], Value]  # where the sum for each (row, register of columns) is


class Operands(NamedTuple):
    """A tile's arguments, after its number of rows. Addresses and strides are in bytes."""

    x: Value
    x_stride: Value
    starts: Value  # for int8 with SHORT_SUMS: two int16s for every SHORT_STEPS steps, in rows as far apart as x's
    panel: Value
    panel_stride: Value  # from one step to the next
    steps: Value
    ahead: Value  # what to fetch from memory meanwhile,
    ahead_stride: Value  # and how many bytes of it at each step
    out: Value  # float32, or int32 for integer weights
    out_stride: Value
    add: Value  # whether to add to what is there


def _tile(kind: int) -> Any:
    def tile(b: Value, rows: Value, *arguments: Value) -> None:
        if kind == FLOAT16 and not HALF_FLOATS:  # such weights are packed as float32 here
            return
        done = b.append_basic_block()
        switch = b.switch(rows, done)
        for count in range(1, (BYTE_ROWS if kind >= INT8 else ROWS) + 1):
            switch.add_case(I64(count), case := b.append_basic_block())
            b.position_at_end(case)
            (_emit_short_sums if kind >= INT8 and SHORT_SUMS else _emit)(b, kind, count, Operands(*arguments))
            b.branch(done)
        b.position_at_end(done)

    return primitive(types.none, *[types.int64] * len(Operands._fields), types.boolean)(tile)


def _emit(b: Value, kind: int, rows: int, o: Operands) -> None:
    register, plus = (INTS, b.add) if kind >= INT16 else (FLOATS, b.fadd)
    sums = {(r, v): cgutils.alloca_once_value(b, register(None)) for r in range(rows) for v in range(VECTORS)}
    with cgutils.for_range(b, o.steps) as loop:
        _emit_step(b, kind, loop.index, o, sums)
    if kind == BFLOAT16:  # each two registers hold the even and the odd columns
        for r, v in list(sums)[::2]:
            even, odd = b.load(sums[r, v]), b.load(sums[r, v + 1])
            for half in 0, 1:
                order = [(half * LANES + lane) // 2 + lane % 2 * LANES for lane in range(LANES)]
                b.store(b.shuffle_vector(even, odd, INTS(order)), sums[r, v + half])
    places = _places(b, o, sums)
    with b.if_then(o.add):
        for cell, place in places.items():
            b.store(plus(read(b, place, register), b.load(sums[cell])), sums[cell])
    for cell, place in places.items():
        write(b, place, b.load(sums[cell]))


def _emit_short_sums(b: Value, kind: int, rows: int, o: Operands) -> None:
    """The registers hold int16s, which are widened and added to `out` every few steps."""
    sums = {(r, v): cgutils.alloca_once(b, SHORTS) for r in range(rows) for v in range(VECTORS)}
    places, together = _places(b, o, sums), SHORT_STEPS if kind == INT8 else 4
    o = o._replace(panel_stride=I64(4 * PANEL))  # as weights always have; a constant saves registers
    with b.if_then(b.not_(o.add)):
        for place in places.values():
            write(b, place, INTS(None))
    with cgutils.for_range(b, b.sdiv(o.steps, I64(together))) as group:
        for r in range(rows):
            address = _offset(b, _offset(b, o.starts, group.index, I64(4)), I64(r), o.x_stride)
            start = broadcast(b, read(b, address, I32), LANES) if kind == INT8 else INTS(None)
            for v in range(VECTORS):
                b.store(b.bitcast(start, SHORTS), sums[r, v])
        with cgutils.for_range(b, I64(together)) as loop:
            _emit_step(b, kind, _offset(b, loop.index, group.index, I64(together)), o, sums)
        b.fence("acq_rel", "singlethread")  # no instruction: it stops LLVM from keeping a second copy of `out`
        for cell, place in places.items():
            write(b, place, _short_product(b, read(b, place, INTS), b.load(sums[cell]), SHORTS([1] * 2 * LANES)))


def _emit_step(b: Value, kind: int, step: Value, o: Operands, sums: Sums) -> None:
    for line in range(0, PANEL * (2 if kind in (BFLOAT16, FLOAT16) else 4), 64):
        emit_prefetch(b, _offset(b, o.ahead, step, o.ahead_stride, line))
    multiply_add = _byte_product if kind >= INT8 else _short_product if kind == INT16 else _float_product
    words = _read_weights(b, kind, _offset(b, o.panel, step, o.panel_stride))
    for word, weights in enumerate(words):
        inputs = _offset(b, o.x, step, I64(4 * len(words)), 4 * word)
        for r in range(len(sums) // VECTORS):
            value = broadcast(b, read(b, _offset(b, inputs, I64(r), o.x_stride), weights[0].type.element), LANES)
            for v in range(VECTORS):
                b.store(multiply_add(b, b.load(sums[r, v]), weights[v], value), sums[r, v])


def _read_weights(b: Value, kind: int, address: Value) -> list[list[Value]]:
    """One step's registers of weights, for each word of input that the step takes."""

    def registers(register: Value, size: int, count: int = VECTORS) -> list[Value]:
        return [read(b, b.add(address, I64(size * LANES * v)), register) for v in range(count)]

    if kind == FLOAT16:
        return [[b.fpext(halves, FLOATS) for halves in registers(ir.VectorType(ir.HalfType(), LANES), 2)]]
    if kind == BFLOAT16:  # a bfloat16 is the upper half of a float32
        shift, mask = INTS([16] * LANES), INTS([0xFFFF0000] * LANES)
        pairs = [(b.shl(both, shift), b.and_(both, mask)) for both in registers(INTS, 4, VECTORS // 2)]
        return [[b.bitcast(half, FLOATS) for pair in pairs for half in pair]]
    stored = registers(FLOATS if kind == FLOAT32 else INTS, 4)
    if kind == INT2:
        mask = INTS([0x03030303] * LANES)
        return [[b.and_(b.lshr(codes, INTS([2 * word] * LANES)), mask) for codes in stored] for word in range(4)]
    return [stored]


def _offset(b: Value, base: Value, index: Value, stride: Value, extra: int = 0) -> Value:
    return b.add(base, b.add(b.mul(index, stride), I64(extra)))


def _places(b: Value, o: Operands, sums: Sums) -> Sums:
    return {(r, v): _offset(b, o.out, I64(r), o.out_stride, 4 * LANES * v) for r, v in sums}


def _float_product(b: Value, sums: Value, weights: Value, inputs: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, inputs, weights, sums)


def _byte_product(b: Value, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add four products of bytes to each word."""
    operands = b.bitcast(weights, BYTES), b.bitcast(inputs, BYTES)
    if VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, *operands)
    if DOT_PRODUCT:
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, sums, *operands)
    if SHORT_SUMS:
        name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
        return b.add(sums, call(b, name, SHORTS, *operands))
    eight = SHORTS([8] * 2 * LANES)
    for shift in eight, SHORTS(None):
        w, x = (b.ashr(b.shl(b.bitcast(operand, SHORTS), shift), eight) for operand in operands)
        sums = _short_product(b, sums, w, x)
    return sums


def _short_product(b: Value, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add two products of int16s to each word."""
    w, x = b.bitcast(weights, SHORTS), b.bitcast(inputs, SHORTS)
    if VNNI:
        return call(b, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", INTS, sums, w, x)
    if X86 and LANES > 4:
        name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return b.add(sums, call(b, name, INTS, w, x))
    products = b.mul(*(b.sext(operand, ir.VectorType(I32, 2 * LANES)) for operand in (w, x)))
    return b.add(sums, b.add(*(shuffle(b, products, range(start, 2 * LANES, 2)) for start in (0, 1))))


@primitive(Vector, Vector, types.int32, types.boolean)
def true_sums(b: Value, raw: Value, input_sum: Value, two_bit: Value) -> Value:
    """Turn what integer tiles wrote into the products with the weights that their codes stand for."""
    sums = b.bitcast(raw, ir.VectorType(I32, BLOCK))
    excess = b.mul(input_sum, b.select(two_bit, I32(3), I32(0 if SHORT_SUMS else BYTE_ZERO)))
    return b.sitofp(b.sub(b.select(two_bit, b.add(sums, sums), sums), broadcast(b, excess, BLOCK)), raw.type)


def _meeting_sums(b: Value, v: Value) -> Value:
    """For each of the four int16s that 64 inputs go to, the sum of its sixteen."""
    for width in 16, 8, 4:  # add up the steps of each 32 inputs
        lanes = [half * 2 * width + lane for half in (0, 1) for lane in range(width)]
        v = b.fadd(shuffle(b, v, lanes), shuffle(b, v, [lane + width for lane in lanes]))
    return b.fadd(shuffle(b, v, range(0, 8, 2)), shuffle(b, v, range(1, 8, 2)))


@primitive(Vector, Vector)
def squared_lengths(b: Value, v: Value) -> Value:
    """Those that LENGTH_LIMIT applies to, repeated to fill the lanes."""
    return shuffle(b, _meeting_sums(b, b.fmul(v, v)), [lane % 4 for lane in range(BLOCK)])


@primitive(Vector, Vector)
def pair_sums(b: Value, v: Value) -> Value:
    return b.fadd(v, shuffle(b, v, [lane ^ 1 for lane in range(BLOCK)]))


@primitive(types.none, types.int64, Vector)
def store_starts(b: Value, address: Value, rounded: Value) -> None:
    """Write the 8 bytes of `Operands.starts` for 64 inputs."""
    four = ir.VectorType(I32, 4)
    starts = b.mul(b.fptosi(_meeting_sums(b, rounded), four), four([-BYTE_ZERO] * 4))
    write(b, address, b.trunc(starts, ir.VectorType(I16, 4)))


float32_tile, bfloat16_tile, float16_tile, int16_tile, int8_tile, int2_tile = map(_tile, range(6))
