"""Weights in int8, and the arithmetic that every device uses with them.

A weight has one scale for each output, and a row of activations gets one when it is multiplied.
So a product is a sum of integers, which is exact in any order. One scale would serve a row badly
if a few of its values were far larger than the rest. Both sides are therefore first multiplied by
a Hadamard matrix, a block at a time: that spreads such a value out, and cancels in the product.

For a row x, padded with zeros to whole blocks, in float32:

    rotated = each block of (x * input_scales) times HADAMARD
    peak    = max(abs(rotated), LEAST_PEAK)
    x · W   = (round(rotated * (LIMIT / peak)) · values) * (peak / LIMIT) * output_scales

A row that holds a NaN or an infinity has no finite result.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from kvlens.errors import ConfigError

BLOCK = 64
LIMIT = 127  # on both sides of zero
LEAST_PEAK = 1e-30
MAX_DEPTH = 2**31 // LIMIT**2 // BLOCK * BLOCK  # a longer sum could overflow
# Entry (i, j) is -1 if i & j has an odd number of bits, or else 1.
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (BLOCK.bit_length() - 1))
FIXED_POINT = 2**23 // BLOCK  # float32 holds any sum of a block of such integers
CPU_PIECE, GPU_PIECE = 1 << 18, 1 << 24  # values of a weight that are worked on at a time
GAIN_RANGE = 512  # a smaller share of the largest gain counts as this one


class Quantized(NamedTuple):
    values: Tensor  # [outputs, inputs in whole blocks] in int8, rotated
    output_scales: Tensor  # [outputs] in float32
    input_scales: Tensor | None  # [inputs in whole blocks] in float32; None for ones


def quantize(weight: Tensor, gain: Tensor | None = None) -> Quantized:
    """`weight` is [outputs, inputs]. The result does not depend on the number of threads.

    `gain` is that of a norm that makes the inputs. Half of its spread moves into the weight.
    """
    outputs, inputs = weight.shape
    depth = inputs + -inputs % BLOCK
    if depth > MAX_DEPTH:
        raise ConfigError(f"--quantization int8 sums up to {MAX_DEPTH} inputs, not {inputs}.")
    floats = weight.new_ones((), dtype=torch.float32)
    values, scales = weight.new_empty((outputs, depth), dtype=torch.int8), floats.new_empty(outputs)
    hadamard, input_scales = HADAMARD.to(floats), None
    if gain is not None:
        input_scales, sizes = floats.new_ones(depth), gain.to(floats).abs()
        input_scales[:inputs] /= sizes.clamp(min=sizes.max() / GAIN_RANGE + LEAST_PEAK).sqrt()
    rows = (CPU_PIECE if weight.is_cpu else GPU_PIECE) // depth
    for start in range(0, outputs, rows):
        own = slice(start, start + rows)
        piece = floats.new_zeros(values[own].shape)
        piece[:, :inputs] = weight[own]
        if input_scales is not None:
            piece /= input_scales
        # As integers, so that the order in which torch sums them cannot matter.
        fine = _round_rows(piece, FIXED_POINT)
        rotated = (piece.view(-1, BLOCK) @ hadamard).view_as(piece)
        scales[own] = _round_rows(rotated, LIMIT) * fine / BLOCK
        values[own] = rotated
    return Quantized(values, scales, input_scales)


def _round_rows(rows: Tensor, limit: int) -> Tensor:
    """In place, to integers within ±`limit`. Returns what 1 stands for in each row."""
    peaks = rows.abs().amax(1).clamp(min=LEAST_PEAK)
    rows.mul_(limit / peaks[:, None]).round_()
    return peaks / limit
