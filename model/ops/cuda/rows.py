"""Kernels that take one row each: the norms, and copies that embed or convert."""

import triton.language as tl

from kvlens.model.ops.cuda.jit import Pointer, Scalar, kernel


@kernel
def norm(
    x: Pointer,
    x_stride: Scalar,
    gain: Pointer,
    bias: Pointer,  # None for RMSNorm
    eps: Scalar,
    out: Pointer,
    out_stride: Scalar,
    width: Scalar,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,  # a power of two that holds `width`
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = column < width
    values = tl.load(x + row * x_stride + column, inside, 0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(gain + column, inside)
    if bias is not None:
        values += tl.load(bias + column, inside)
    cells = out + row * out_stride + column
    if ACCUMULATE:
        values += tl.load(cells, inside)
    tl.store(cells, values, inside)


@kernel
def copy_rows(
    x: Pointer,
    x_stride: Scalar,
    ids: Pointer,  # which row of x goes to each row of out; None for the same one
    scale: Scalar,
    out: Pointer,
    out_stride: Scalar,
    width: Scalar,
    ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    source = row if ids is None else tl.load(ids + row)
    values = tl.load(x + source * x_stride + column, column < width).to(tl.float32) * scale
    cells = out + row * out_stride + column
    if ACCUMULATE:
        values += tl.load(cells, column < width)
    tl.store(cells, values, column < width)
