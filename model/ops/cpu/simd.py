"""Pointers and a 16-lane float32 vector for Numba. LLVM lowers it to AVX-512, AVX2 or NEON.

Loads and stores convert between float32 and whatever the pointer points to.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from kvlens.model.ops.cpu.jit import NATIVE_BFLOAT16, Pointer, Value, Vector, inlined, intrinsic

LANES = 16
LINE_BYTES = 64
LOG2_E = 1.4426950408889634
HALF, INT, FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
INTS, FLOATS = ir.VectorType(INT, LANES), ir.VectorType(FLOAT, LANES)


class BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for LLVM's bfloat."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("f32x16")


class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


register_model(VectorType)(VectorModel)
vector = VectorType()


# Emitters of LLVM code.


def emit_call(builder: Any, name: str, result: Any, *args: Value) -> Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def emit_splat(builder: Any, scalar: Value) -> Value:
    one = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT(0))
    return builder.shuffle_vector(one, one, INTS(None))


def emit_shuffle(builder: Any, x: Value, y: Value, order: Sequence[int]) -> Value:
    return builder.shuffle_vector(x, y, ir.VectorType(INT, len(order))(list(order)))


def emit_read(builder: Any, pointer: Value, kind: Any) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2, typ=kind)


def emit_write(builder: Any, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def emit_fetch(builder: Any, pointer: Value, to_write: bool = False) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    hints = INT(int(to_write)), INT(3), INT(1)  # into the nearest cache, as data
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, LANES) if isinstance(like, ir.VectorType) else element


def _emit_load(builder: Any, pointer: Value, element: Any, kind: Any) -> Value:
    if element == types.float32:
        return emit_read(builder, pointer, kind)
    ints = _shaped(INT, kind)
    bits = builder.zext(emit_read(builder, pointer, _shaped(HALF, kind)), ints)
    return builder.bitcast(builder.shl(bits, ints(16)), kind)


def _emit_store(builder: Any, pointer: Value, element: Any, value: Value) -> None:
    """bfloat16 is rounded to nearest, ties to even."""
    if element != types.float32 and NATIVE_BFLOAT16 and value.type == FLOATS:
        halves = ir.VectorType(BFloat(), LANES)
        value = emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", halves, value)
    elif element != types.float32:
        ints = _shaped(INT, value.type)
        bits = builder.bitcast(value, ints)
        bias = builder.add(builder.and_(builder.lshr(bits, ints(16)), ints(1)), ints(0x7FFF))
        value = builder.trunc(builder.lshr(builder.add(bits, bias), ints(16)), _shaped(HALF, ints))
    emit_write(builder, pointer, value)


# Pointers.


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.intp), lambda c, b, s, a: b.gep(a[0], [a[1]])


overload(operator.add, jit_options={"forceinline": True})(
    lambda x, y: (lambda x, y: _advance(x, y)) if isinstance(x, types.CPointer) else None
)


@intrinsic
def pointer_to(_: Any, address: Any, like: Any) -> Any:
    """`address`, an integer or a pointer, as a pointer to values of the type of `like`."""
    target = types.CPointer(types.unliteral(like))

    def emit(c: Any, b: Any, s: Any, a: Any) -> Value:
        cast = b.bitcast if isinstance(address, types.CPointer) else b.inttoptr
        return cast(a[0], c.get_value_type(target))

    return target(address, like), emit


@intrinsic
def size_of(_: Any, value: Any) -> Any:
    return types.intp(value), lambda c, b, s, a: c.get_constant(
        types.intp, c.get_abi_sizeof(a[0].type)
    )


def _define_fetch(to_write: bool) -> Callable[[Pointer, int], None]:
    line = intrinsic(lambda _, p: (types.none(p), lambda c, b, s, a: emit_fetch(b, a[0], to_write)))

    @inlined
    def fetch(pointer: Pointer, count: int) -> None:
        """Start to bring `count` values into the cache. Any address will do."""
        for at in range(0, count, LINE_BYTES // size_of(pointer[0])):
            line(pointer + at)

    return fetch


fetch, fetch_to_write = _define_fetch(False), _define_fetch(True)


@intrinsic
def read(_: Any, pointer: Any) -> Any:
    return types.float32(pointer), lambda c, b, s, a: _emit_load(b, a[0], pointer.dtype, FLOAT)


@intrinsic
def write(_: Any, pointer: Any, value: Any) -> Any:
    signature = types.none(pointer, types.float32)
    return signature, lambda c, b, s, a: _emit_store(b, a[0], pointer.dtype, a[1])


# Vectors.


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    return vector(pointer), lambda c, b, s, a: _emit_load(b, a[0], pointer.dtype, FLOATS)


@intrinsic
def store(_: Any, pointer: Any, value: Any) -> Any:
    signature = types.none(pointer, vector)
    return signature, lambda c, b, s, a: _emit_store(b, a[0], pointer.dtype, a[1])


@intrinsic
def _lane(_: Any, x: Any, index: Any) -> Any:
    return types.float32(vector, types.intp), lambda c, b, s, a: b.extract_element(*a)


@inlined
def store_lanes(pointer: Pointer, count: int, x: Vector) -> None:
    """Store the first `count` lanes, and touch nothing past them."""
    if count >= LANES:
        store(pointer, x)
    else:
        for lane in range(count):
            write(pointer + lane, _lane(x, lane))


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return vector(types.float32), lambda c, b, s, a: emit_splat(b, a[0])


@intrinsic
def first_lanes(_: Any, count: Any, x: Any, other: Any) -> Any:
    """The first `count` lanes of x, then those of `other`. Unselected NaNs leave no trace."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Value:
        kept = b.icmp_signed("<", INTS(list(range(LANES))), emit_splat(b, b.trunc(a[0], INT)))
        return b.select(kept, a[1], a[2])

    return vector(types.intp, vector, vector), emit


@intrinsic
def keep_bits(_: Any, x: Any, mask: Any) -> Any:
    """The bits of each lane that are set in `mask`."""
    return vector(vector, types.uint32), lambda c, b, s, a: b.bitcast(
        b.and_(b.bitcast(a[0], INTS), emit_splat(b, a[1])), FLOATS
    )


@intrinsic
def where_above(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return vector(x, y, then, otherwise), lambda c, b, s, a: b.select(
        b.fcmp_ordered(">", a[0], a[1]), a[2], a[3]
    )


@intrinsic
def any_above(_: Any, x: Any, y: Any) -> Any:
    return types.boolean(x, y), lambda c, b, s, a: emit_call(
        b, "llvm.vector.reduce.or.v16i1", ir.IntType(1), b.fcmp_ordered(">", *a)
    )


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return vector(x, y, z), lambda c, b, s, a: emit_call(b, "llvm.fma.v16f32", FLOATS, *a)


@intrinsic
def _power_of_two(_: Any, biased: Any) -> Any:
    """2**n, from the float 1.5 * 2**23 + 127 + n."""
    return vector(biased), lambda c, b, s, a: b.bitcast(
        b.shl(b.bitcast(a[0], INTS), INTS(23)), FLOATS
    )


def _define_operator(function: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        return vector(x, y), lambda c, b, s, a: getattr(b, instruction)(*a)

    overload(function, jit_options={"forceinline": True})(
        lambda x, y: (lambda x, y: apply(x, y)) if x == y == vector else None
    )


def _define_reduction(combine: Callable[[Any, Value, Value], Value]) -> Callable[..., Any]:
    """Fold the lanes by halves: the same tree on every processor."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Value:
        x = a[0]
        for half in (8, 4, 2, 1):
            x = combine(b, *(emit_shuffle(b, x, x, range(at, at + half)) for at in (0, half)))
        return b.extract_element(x, INT(0))

    return intrinsic(lambda _, x: (types.float32(vector), emit))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
lane_sum = _define_reduction(lambda b, x, y: b.fadd(x, y))
lane_max = _define_reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@inlined
def maximum(x: Vector, y: Vector) -> Vector:
    """y where either is NaN."""
    return where_above(x, y, x, y)


@inlined
def minimum(x: Vector, y: Vector) -> Vector:
    """y where either is NaN."""
    return where_above(y, x, x, y)


@inlined
def exp2(x: Vector) -> Vector:
    """2**x for x <= 127, within 2e-7. It is exactly 1 at 0, and exactly 0 below -126.5."""
    x = maximum(splat(-127.0), x)
    rounder = splat(1.5 * 2**23 + 127)
    biased = x + rounder
    fraction = x - (biased - rounder)
    power = fma(fraction, splat(0.0013264727), splat(0.0096715129))  # minimax on [-0.5, 0.5]
    power = fma(power, fraction, splat(0.0555073375))
    power = fma(power, fraction, splat(0.2402224208))
    power = fma(power, fraction, splat(0.6931469776))
    return fma(power, fraction, splat(1.0)) * _power_of_two(biased)


@inlined
def times_sigmoid(x: Vector, z: Vector) -> Vector:
    return x / (splat(1.0) + exp2(maximum(z, splat(-80.0)) * splat(-LOG2_E)))


@inlined
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
