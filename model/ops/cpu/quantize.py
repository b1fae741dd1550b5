"""Rows of activations as integers, for a product with int8 weights: see `model.int8`."""

from typing import Any, NamedTuple

import numpy as np

from kvlens.model.int8 import BLOCK, LEAST_PEAK, LIMIT
from kvlens.model.ops.cpu.jit import Pointer, Value, Vector, inlined, intrinsic
from kvlens.model.ops.cpu.lines import INTEGER_DOT
from kvlens.model.ops.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    ceil_div,
    emit_call,
    emit_shuffle,
    emit_splat,
    first_lanes,
    load,
    pointer_to,
    splat,
    store,
    vector,
)
from kvlens.model.ops.cpu.team import Worker, scratch, take_job

ROWS_PER_JOB = 4
ROUNDER = np.float32(1.5 * 2**23)  # added to a small float, it leaves an integer in the low bits
OFFSET = INTEGER_DOT.offset


class Quantize(NamedTuple):
    x: Pointer
    x_stride: int
    width: int
    rows_each: int  # for each of the worker's rows
    input_scales: Pointer
    has_scales: bool
    out: Pointer
    out_stride: int
    terms: Pointer  # out: [row][its scale, and in int32 what the weights' offset adds to a sum]


def quantize(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    rows, depth = worker.rows * op.rows_each, ceil_div(op.width, BLOCK) * BLOCK
    rotated = scratch(worker, depth, np.float32(0))
    while take_job(worker, ceil_div(rows, ROWS_PER_JOB)):
        first = worker.job * ROWS_PER_JOB
        for row in range(first, min(first + ROWS_PER_JOB, rows)):
            for at in range(0, depth, BLOCK):
                _rotate(op, op.x + row * op.x_stride, at, rotated + at)
            _round(rotated, depth, op.out + row * op.out_stride, op.terms + 2 * row)


@inlined
def _rotate(op: Quantize, x: Pointer, at: int, out: Pointer) -> None:
    """The block at `at`, which is four vectors."""
    a, b = _rotated_vector(op, x, at), _rotated_vector(op, x, at + LANES)
    c, d = _rotated_vector(op, x, at + 2 * LANES), _rotated_vector(op, x, at + 3 * LANES)
    a, b, c, d = a + b, a - b, c + d, c - d
    store(out, a + c)
    store(out + LANES, b + d)
    store(out + 2 * LANES, a - c)
    store(out + 3 * LANES, b - d)


@inlined
def _rotated_vector(op: Quantize, x: Pointer, at: int) -> Vector:
    if at >= op.width:
        return splat(0.0)
    values = first_lanes(op.width - at, load(x + at), splat(0.0))
    return _hadamard(values * load(op.input_scales + at) if op.has_scales else values)


@intrinsic
def _hadamard(_: Any, x: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Value:
        x = a[0]
        for bit in (1, 2, 4, 8):  # each pair of lanes becomes its sum and its difference
            partners = emit_shuffle(b, x, x, [lane ^ bit for lane in range(LANES)])
            signs = FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            x = emit_call(b, "llvm.fma.v16f32", FLOATS, x, signs, partners)
        return x

    return vector(x), emit


@inlined
def _round(values: Pointer, count: int, out: Pointer, terms: Pointer) -> None:
    bits, highest = pointer_to(values, np.int32(0)), np.float32(LEAST_PEAK).view(np.int32)
    for i in range(count):  # by their bits, so that a NaN is the highest
        highest = max(highest, np.int32(bits[i] & 0x7FFFFFFF))
    peak = np.int32(highest).view(np.float32)
    factor, total = np.float32(LIMIT) / peak, np.int32(0)
    for i in range(count):
        level = np.int8(np.float32(values[i] * factor + ROUNDER).view(np.int32))
        out[i], total = level, np.int32(total + level)
    terms[0] = peak / np.float32(LIMIT) + (peak - peak)  # NaN, unless the row is finite
    pointer_to(terms, np.int32(0))[1] = total * OFFSET


@inlined
def dequantize(sums: Pointer, terms: Pointer, output_scales: Pointer) -> Vector:
    """A vector of a row's integer sums, as floats."""
    offset = pointer_to(terms, np.int32(0))[1]
    return _floats_less(load(sums), offset) * splat(terms[0]) * load(output_scales)


@intrinsic
def _floats_less(_: Any, integers: Any, offset: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Value:
        return b.sitofp(b.sub(b.bitcast(a[0], INTS), emit_splat(b, a[1])), FLOATS)

    return vector(integers, offset), emit
