"""The instructions that multiply by one *line*: 64 bytes, with a word for each of LANES columns.

A word holds one step of depth in float32, two in bfloat16, or four in int8. Sums are float32, or
int32 for int8.
"""

from collections.abc import Callable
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

BYTES, HALVES = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(HALF, 2 * LANES)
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


def stored_bytes(values: torch.Tensor) -> torch.Tensor:
    """Weights of [outputs, depth] in int8, as the instruction wants them."""
    if INTEGER_DOT.operand == torch.int16:  # a word's even bytes are its first two steps
        values = values.view(-1, 2, 2).mT.reshape(values.shape)
    return (values.view(torch.uint8) + INTEGER_DOT.offset).view(torch.int8)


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
        accumulate([b.and_(word, INTS(-65536)) for word in words], 1, _multiply_add)
    elif kinds == (types.int8, types.int8):
        accumulate(words, 0, _dot_bytes if INTEGER_DOT.name else _multiply_add_bytes)
    elif kinds == (types.int16, types.int8):
        halves = [b.bitcast(word, HALVES) for word in words]
        accumulate([b.and_(half, HALVES(255)) for half in halves], 0, _dot_halves)
        accumulate([b.lshr(half, HALVES(8)) for half in halves], 1, _dot_halves)
    else:
        accumulate(words, 0, _multiply_add)


def _multiply_add(b: Any, total: Value, *factors: Value) -> Value:
    x, w = (b.bitcast(factor, FLOATS) for factor in factors)
    return emit_call(b, "llvm.fma.v16f32", FLOATS, x, w, total)


def _dot_bfloat16(b: Any, total: Value, *pairs: Value) -> Value:
    x, w = (b.bitcast(pair, ir.VectorType(BFloat(), 2 * LANES)) for pair in pairs)
    return emit_call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, x, w)


def _dot_bytes(b: Any, total: Value, x: Value, w: Value) -> Value:
    return _integer_dot(b, total, b.bitcast(w, BYTES), b.bitcast(x, BYTES))


def _dot_halves(b: Any, total: Value, x: Value, w: Value) -> Value:
    return b.add(total, _integer_dot(b, w, b.bitcast(x, HALVES)))


def _multiply_add_bytes(b: Any, total: Value, x: Value, w: Value) -> Value:
    for shift in (24, 16, 8, 0):
        factors = (b.ashr(b.shl(word, INTS(shift)), INTS(24)) for word in (x, w))
        total = b.add(total, b.mul(*factors))
    return total


def _integer_dot(b: Any, *operands: Value) -> Value:
    """The instruction, on each register's worth of the operands."""
    name, lanes = INTEGER_DOT[:2]
    results = []
    for piece in range(LANES // lanes):
        sizes = [operand.type.count * lanes // LANES for operand in operands]
        pieces = [
            emit_shuffle(b, operand, operand, range(piece * size, (piece + 1) * size))
            for operand, size in zip(operands, sizes, strict=True)
        ]
        results.append(emit_call(b, name, ir.VectorType(INT, lanes), *pieces))
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [emit_shuffle(b, x, y, range(2 * x.type.count)) for x, y in pairs]
    return results[0]
