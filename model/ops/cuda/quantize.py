"""Rows of activations as int8, for a product with a quantised weight. See `model.int8`."""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from kvlens.model import int8
from kvlens.model.ops.cuda.jit import (
    Block,
    Pointer,
    Scalar,
    kernel,
    launch,
    power_of_two,
    subroutine,
    warps_for,
)
from kvlens.model.ops.interface import Matrix

STAGES = tl.constexpr(int8.BLOCK.bit_length() - 1)
LIMIT, LEAST_PEAK = tl.constexpr(int8.LIMIT), tl.constexpr(int8.LEAST_PEAK)


@subroutine
def _butterflies(values: Block, APART: tl.constexpr) -> Block:
    """Each pair (a, b) of values that are APART becomes (a + b, a - b)."""
    pairs = tl.reshape(values, (values.shape[0] // (2 * APART), 2, APART))
    first = (tl.arange(0, 2) == 0)[None, :, None]
    sums = tl.sum(pairs, 1, keep_dims=True)
    differences = tl.sum(tl.where(first, pairs, -pairs), 1, keep_dims=True)
    return tl.reshape(tl.where(first, sums, differences), values.shape)


@kernel
def quantize_rows(
    x: Pointer,
    x_stride: Scalar,
    inputs: Scalar,
    input_scales: Pointer,  # or None
    out: Pointer,  # [row, depth]
    row_scales: Pointer,  # out
    depth: Scalar,
    WIDTH: tl.constexpr,  # a power of two that holds `depth`
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * x_stride + column, column < inputs, 0.0).to(tl.float32)
    if input_scales is not None:
        values *= tl.load(input_scales + column, column < depth, 0.0)
    for stage in tl.static_range(STAGES):
        values = _butterflies(values, 1 << stage)
    # Compared as integers, among which a NaN is the largest. As floats it would be dropped.
    bits = tl.max(tl.abs(values).to(tl.int32, bitcast=True))
    peak = bits.to(tl.float32, bitcast=True)
    peak = tl.where(peak < LEAST_PEAK, LEAST_PEAK, peak)
    tl.store(out + row * depth + column, tl.floor(values * (LIMIT / peak) + 0.5), column < depth)
    tl.store(row_scales + row, peak / LIMIT)


class Quantizer:
    """Its scratch stays in place for as long as graphs use it."""

    def __init__(self, place: torch.device) -> None:
        self._scratch = cache(lambda dtype, *shape: torch.empty(shape, dtype=dtype, device=place))

    def run(self, x: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
        """The rows as `matrix` takes them, and a scale for each. Valid until the next call."""
        (rows, inputs), depth = x.shape, matrix.data.shape[-1]
        room, width = power_of_two(rows), power_of_two(depth)
        out, scales = self._scratch(torch.int8, room, depth), self._scratch(torch.float32, room)
        arguments = x, x.stride(0), inputs, matrix.input_scales, out, scales, depth
        launch(quantize_rows, (rows,), *arguments, WIDTH=width, num_warps=warps_for(width))
        return out[:rows], scales
