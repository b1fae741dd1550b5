"""The instructions that multiply by one *line*: 64 bytes, with a word for each of LANES columns.

A word holds one step of depth in float32, two in bfloat16, or four in int8. Sums are float32, or
int32 for int8.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types

from kvlens.model.ops.cpu.jit import FEATURES, Value
from kvlens.model.ops.cpu.simd import (
    FLOATS,
    HALF,
    INT,
    INTS,
    LANES,
    BFloat,
    emit_call,
    emit_read,
    emit_shuffle,
    emit_splat,
)

BYTE = ir.IntType(8)
BYTES, HALVES = ir.VectorType(BYTE, 4 * LANES), ir.VectorType(HALF, 2 * LANES)
Add = Callable[[Any, Value, Value, Value], Value]  # (builder, sums, a word of x, weights)


class IntegerDot(NamedTuple):
    """An instruction that multiplies integers, and sums the products within each word."""

    name: str
    lanes: int  # words in a register
    operand: torch.dtype  # of x. With int16, it takes half of a line's depth, and no earlier sums
    offset: int  # is added to the weights, if it wants them unsigned


_INTEGER_DOTS = {  # by the feature that each needs, the best first
    "avx512vnni": IntegerDot("llvm.x86.avx512.vpdpbusd.512", 16, torch.int8, 128),
    "avx512bw": IntegerDot("llvm.x86.avx512.pmaddw.d.512", 16, torch.int16, 128),
    "avxvnni": IntegerDot("llvm.x86.avx512.vpdpbusd.256", 8, torch.int8, 128),
    "avx2": IntegerDot("llvm.x86.avx2.pmadd.wd", 8, torch.int16, 128),
    "dotprod": IntegerDot("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, torch.int8, 0),
}
_NO_DOT = IntegerDot("", LANES, torch.int8, 0)
INTEGER_DOT = next((dot for need, dot in _INTEGER_DOTS.items() if need in FEATURES), _NO_DOT)


def adapt_bytes(lines: torch.Tensor) -> None:
    """Rewrite lines of int8 weights, in place, as the instruction wants them."""
    lines.view(torch.uint8).add_(INTEGER_DOT.offset)
    if INTEGER_DOT.operand == torch.int16:  # each column's first two steps, then its others
        pairs = lines.view(torch.int16).view(-1, LANES, 2)
        pairs.copy_(pairs.mT.contiguous().view_as(pairs))


def emit_line(
    b: Any, sums: list[list[Value]], xs: list[Value], lines: list[Value], kinds: tuple[Any, Any]
) -> None:
    """sums[row][strip] += xs[row] · lines[strip], for the depth that one line holds."""

    def accumulate(weights: list[Value], word: int, add: Add) -> None:
        for row, x in zip(sums, xs, strict=True):
            words = b.bitcast(x, INT.as_pointer())
            left = emit_splat(b, emit_read(b, b.gep(words, [INT(word)]), INT))
            for total, right in zip(row, weights, strict=True):
                b.store(add(b, b.load(total), left, right), total)

    words = [emit_read(b, line, INTS) for line in lines]
    if kinds == (types.uint16, types.uint16):
        accumulate(words, 0, _dot_bfloat16)
    elif kinds == (types.float32, types.uint16):
        accumulate([b.shl(word, INTS(16)) for word in words], 0, _multiply_add)
        if len(xs) > 2:  # reading the words again frees their registers, so that no sum spills
            b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
            words = [emit_read(b, line, INTS) for line in lines]
        accumulate([b.and_(word, INTS(-65536)) for word in words], 1, _multiply_add)
    elif kinds == (types.int8, types.int8):
        accumulate(words, 0, _dot_bytes if INTEGER_DOT.name else _multiply_add_bytes)
    elif kinds == (types.int16, types.int8):
        for half in (0, 1):
            starts = (b.gep(line, [INT(half * 2 * LANES)]) for line in lines)
            narrow = (emit_read(b, start, ir.VectorType(BYTE, 2 * LANES)) for start in starts)
            accumulate([b.zext(weights, HALVES) for weights in narrow], half, _dot_halves)
    else:
        accumulate(words, 0, _multiply_add)


def _multiply_add(b: Any, total: Value, *factors: Value) -> Value:
    x, w = (b.bitcast(factor, FLOATS) for factor in factors)
    return emit_call(b, "llvm.fma.v16f32", FLOATS, x, w, total)


def _dot_bfloat16(b: Any, total: Value, *pairs: Value) -> Value:
    x, w = (b.bitcast(pair, ir.VectorType(BFloat(), 2 * LANES)) for pair in pairs)
    return emit_call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, x, w)


def _dot_bytes(b: Any, total: Value, x: Value, w: Value) -> Value:
    registers = _registers(b, total, b.bitcast(w, BYTES), b.bitcast(x, BYTES))
    return _joined(b, [emit_call(b, INTEGER_DOT.name, own[0].type, *own) for own in registers])


def _dot_halves(b: Any, total: Value, x: Value, w: Value) -> Value:
    results = []
    for before, *factors in _registers(b, total, w, b.bitcast(x, HALVES)):
        after = b.add(before, emit_call(b, INTEGER_DOT.name, before.type, *factors))
        # No instruction: it keeps LLVM from regrouping the additions, which spills registers.
        results.append(b.asm(ir.FunctionType(after.type, [after.type]), "", "=v,0", [after], True))
    return _joined(b, results)


def _multiply_add_bytes(b: Any, total: Value, x: Value, w: Value) -> Value:
    for shift in (24, 16, 8, 0):
        factors = (b.ashr(b.shl(word, INTS(shift)), INTS(24)) for word in (x, w))
        total = b.add(total, b.mul(*factors))
    return total


def _registers(b: Any, *vectors: Value) -> Iterator[list[Value]]:
    """The vectors' first parts, then their second, in the size that INTEGER_DOT takes."""
    count = LANES // INTEGER_DOT.lanes
    for part in range(count):
        sizes = ((whole, whole.type.count // count) for whole in vectors)
        yield [emit_shuffle(b, x, x, range(part * size, (part + 1) * size)) for x, size in sizes]


def _joined(b: Any, parts: list[Value]) -> Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [emit_shuffle(b, x, y, range(2 * x.type.count)) for x, y in pairs]
    return parts[0]
