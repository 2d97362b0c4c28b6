"""What Numba lacks: a Vector of 64 floats with ordinary operators, and atomic counters.

LLVM splits a Vector into whatever registers the CPU has. Spelling the lanes out, rather than leaving loops to the
vectoriser, fixes the order of every sum, which is why results do not depend on batch or thread count.
"""

import operator
import sys
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from glassgpt.cpu.target import ARM, BLOCK, X86

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
Value = Any  # of LLVM's


class VectorType(types.Type):
    pass


Vector = VectorType("glassgpt.Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def call(b: Value, name: str, result: Value, *operands: Value) -> Value:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), operands)


def shuffle(b: Value, vector: Value, lanes: Any) -> Value:
    order = list(lanes)
    return b.shuffle_vector(vector, vector, ir.VectorType(I32, len(order))(order))


def broadcast(b: Value, scalar: Value, lanes: int) -> Value:
    return shuffle(b, b.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0)), [0] * lanes)


def read(b: Value, address: Value, kind: Value) -> Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def write(b: Value, address: Value, value: Value) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def _lowering(emit: Callable[..., Value], parameters: tuple[Any, ...]) -> Callable[..., Value]:
    """Adapt `emit(builder, *values)` to Numba. A number given for a Vector fills all its lanes."""

    def lower(context: Any, b: Value, signature: Any, arguments: list[Value]) -> Value:
        values = []
        for value, given, wanted in zip(arguments, signature.args, parameters, strict=True):
            if wanted == Vector and given != Vector:
                values.append(broadcast(b, context.cast(b, value, given, types.float32), BLOCK))
            else:
                values.append(context.cast(b, value, given, wanted))
        result = emit(b, *values)
        return context.get_dummy_value() if result is None else result

    return lower


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make a function for kernels to call out of one that emits its instructions."""

    def define(emit: Callable[..., Value]) -> Any:
        def handle() -> None: ...

        handle.__name__ = emit.__name__
        _register(handle, emit, result, parameters, lambda given: len(given) == len(parameters))
        return handle

    return define


def _register(key: Any, emit: Callable[..., Value], result: Any, parameters: tuple[Any, ...], fits: Any) -> None:
    def typer(*given: Any) -> Any:
        return result if fits(given) else None

    names = [Parameter(f"operand{i}", Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(parameters))]
    typer.__signature__ = Signature(names)  # type: ignore[attr-defined]
    type_callable(key)(lambda _: typer)
    lower = _lowering(emit, parameters)
    if key.__module__ == "_operator":
        for pair in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(key, *pair)(lower)
    else:
        lower_builtin(key, *[types.Any] * len(parameters))(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _emit = getattr(ir.IRBuilder, _instruction)
    _register(getattr(operator, _name), _emit, Vector, (Vector, Vector), lambda given: Vector in given)


@intrinsic
def at(_: Any, array: Any, *index: Any) -> Any:
    """The address of array[index]; indices left out are 0."""

    def lower(context: Any, b: Value, signature: Any, arguments: list[Value]) -> Value:
        view = context.make_array(array)(context, b, arguments[0])
        address = b.ptrtoint(view.data, I64)
        for axis, value in enumerate(cgutils.unpack_tuple(b, arguments[1])):
            last = axis == array.ndim - 1 and array.layout == "C"
            stride = I64(array.dtype.bitwidth // 8) if last else b.extract_value(view.strides, axis)
            address = b.add(address, b.mul(context.cast(b, value, index[axis], types.int64), stride))
        return address

    return types.int64(array, types.StarArgTuple.from_types(index)), lower


@primitive(Vector, types.int64)
def load(b: Value, address: Value) -> Value:
    return read(b, address, FLOATS)


@primitive(types.none, types.int64, Vector)
def store(b: Value, address: Value, v: Value) -> None:
    write(b, address, v)


@primitive(types.CPointer(types.float32), types.int64)
def floats_at(b: Value, address: Value) -> Value:
    return b.inttoptr(address, F32.as_pointer())


@primitive(types.CPointer(types.int16), types.int64)
def shorts_at(b: Value, address: Value) -> Value:
    return b.inttoptr(address, I16.as_pointer())


@primitive(types.CPointer(types.int64), types.int64)
def addresses_at(b: Value, address: Value) -> Value:
    return b.inttoptr(address, I64.as_pointer())


ROUNDER = 1.5 * 2**23  # adding this leaves a float's nearest whole number in its low bits


def _rounded(b: Value, v: Value, kind: Value) -> Value:
    return b.trunc(b.bitcast(b.fadd(v, FLOATS([ROUNDER] * BLOCK)), INTS), ir.VectorType(kind, BLOCK))


@primitive(types.none, types.int64, Vector)
def store_shorts(b: Value, address: Value, v: Value) -> None:
    write(b, address, _rounded(b, v, I16))


@primitive(Vector, types.int64, Vector)
def store_bytes(b: Value, address: Value, v: Value) -> Value:
    """Round to int8 and store. Returns what was stored."""
    write(b, address, _rounded(b, v, I8))
    return b.fsub(b.fadd(v, FLOATS([ROUNDER] * BLOCK)), FLOATS([ROUNDER] * BLOCK))


@primitive(Vector, Vector)
def as_floats(b: Value, v: Value) -> Value:
    """Convert a Vector that was loaded from int32s."""
    return b.sitofp(b.bitcast(v, INTS), FLOATS)


@primitive(Vector, Vector)
def splat(_: Value, v: Value) -> Value:
    return v


@primitive(Vector, Vector, Vector, Vector)
def fma(b: Value, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{BLOCK}f32", FLOATS, x, y, z)


def _larger(b: Value, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", y, x), y, x)  # a NaN in x is passed on


larger = primitive(Vector, Vector, Vector)(_larger)


@primitive(Vector, Vector, Vector)
def smaller(b: Value, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", y, x), y, x)


@primitive(Vector, Vector)
def magnitude(b: Value, v: Value) -> Value:
    return call(b, f"llvm.fabs.v{BLOCK}f32", FLOATS, v)


@primitive(Vector, Vector, Vector)
def times_power_of_two(b: Value, v: Value, rounded: Value) -> Value:
    """v × 2ⁿ, where `rounded` is n + ROUNDER."""
    return b.bitcast(b.add(b.bitcast(v, INTS), b.shl(b.bitcast(rounded, INTS), INTS([23] * BLOCK))), FLOATS)


@primitive(Vector, Vector, types.int32, Vector)
def first(b: Value, v: Value, count: Value, rest: Value) -> Value:
    """The first `count` lanes of v, and the others from `rest`."""
    return b.select(b.icmp_signed("<", INTS(list(range(BLOCK))), broadcast(b, count, BLOCK)), v, rest)


@primitive(Vector, Vector, Vector, Vector)
def where_above(b: Value, v: Value, limit: Value, values: Value) -> Value:
    """`values` in the lanes where v > limit, and 0 in the others."""
    return b.select(b.fcmp_ordered(">", v, limit), values, FLOATS(None))


@primitive(types.int64, Vector, Vector)
def lanes_below(b: Value, v: Value, limit: Value) -> Value:
    """One bit for each lane, set where v < limit."""
    return b.bitcast(b.fcmp_ordered("<", v, limit), I64)


@primitive(types.int64, types.int64)
def count_bits(b: Value, bits: Value) -> Value:
    return b.ctpop(bits)


def _fold(b: Value, v: Value, combine: Callable[..., Value]) -> Value:
    while (half := v.type.count // 2) > 0:
        v = combine(b, shuffle(b, v, range(half)), shuffle(b, v, range(half, 2 * half)))
    return b.extract_element(v, I32(0))


@primitive(types.float32, Vector)
def total(b: Value, v: Value) -> Value:
    return _fold(b, v, ir.IRBuilder.fadd)


@primitive(types.float32, Vector)
def largest(b: Value, v: Value) -> Value:
    return _fold(b, v, _larger)


@primitive(Vector, Vector)
def hadamard(b: Value, v: Value) -> Value:
    """Multiply by the 64 × 64 Hadamard matrix of ones and minus ones."""
    for distance in 1, 2, 4, 8, 16, 32:
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(BLOCK)])
        partner = shuffle(b, v, (lane ^ distance for lane in range(BLOCK)))
        v = call(b, f"llvm.fmuladd.v{BLOCK}f32", FLOATS, v, signs, partner)
    return v


def emit_prefetch(b: Value, address: Value, to_write: bool = False) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.inttoptr(address, I8.as_pointer()), I32(int(to_write)), I32(2), I32(1))


def _prefetcher(to_write: bool) -> Any:
    def prefetch(b: Value, address: Value, size: Value) -> None:
        with cgutils.for_range_slice(b, I64(0), size, I64(64)) as (line, _):
            emit_prefetch(b, b.add(address, line), to_write)

    return primitive(types.none, types.int64, types.int64)(prefetch)


prefetch, prefetch_to_write = map(_prefetcher, (False, True))  # each takes an address and a number of bytes


@primitive(types.int64, types.int64)
def increment(b: Value, address: Value) -> Value:
    """Add 1 to a counter that threads share, and return what it was."""
    return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), I64(1), "acq_rel")


@primitive(types.int64, types.int64)
def peek(b: Value, address: Value) -> Value:
    return b.load_atomic(b.inttoptr(address, I64.as_pointer()), "acquire", 8)


@primitive(types.none)
def pause(b: Value) -> None:
    if X86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif ARM:  # its `yield` does nothing on most cores; this barrier takes about as long as x86's pause
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(types.none)
def yield_cpu(b: Value) -> None:
    call(b, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
