"""RMSNorm and LayerNorm, and the change of dtype that goes with them."""

from typing import NamedTuple

import numpy as np

from kvlens.model.ops.cpu.jit import Pointer, inlined
from kvlens.model.ops.cpu.simd import (
    LANES,
    ceil_div,
    first_lanes,
    fma,
    lane_sum,
    load,
    splat,
    store,
)
from kvlens.model.ops.cpu.team import Worker, scratch, take_job

ROWS_PER_JOB = 8


@inlined
def normalize(
    x: Pointer, width: int, gain: Pointer, bias: Pointer, centered: bool, eps: float, out: Pointer
) -> None:
    """One row. It reads and writes whole vectors, and leaves zeros past `width`."""
    zero = total = mean = splat(0.0)
    if centered:
        for at in range(0, width, LANES):
            total = total + first_lanes(width - at, load(x + at), zero)
        mean = splat(lane_sum(total) / width)
    total = zero
    for at in range(0, width, LANES):
        deviation = first_lanes(width - at, load(x + at) - mean, zero)
        total = fma(deviation, deviation, total)
    scale = splat(1 / np.sqrt(lane_sum(total) / width + eps))
    for at in range(0, width, LANES):
        value = (load(x + at) - mean) * scale * load(gain + at)
        if centered:
            value = value + load(bias + at)
        store(out + at, first_lanes(width - at, value, zero))


class Normalize(NamedTuple):
    x: Pointer
    x_stride: int
    width: int
    gain: Pointer
    bias: Pointer
    centered: bool
    eps: float
    accumulate: bool
    out: Pointer
    out_stride: int


def norm(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    term = scratch(worker, op.width + LANES, np.float32(0))
    while take_job(worker, ceil_div(worker.rows, ROWS_PER_JOB)):
        first = worker.job * ROWS_PER_JOB
        for row in range(first, min(first + ROWS_PER_JOB, worker.rows)):
            x, out = op.x + row * op.x_stride, op.out + row * op.out_stride
            if op.accumulate:
                normalize(x, op.width, op.gain, op.bias, op.centered, op.eps, term)
                for at in range(0, op.width, LANES):
                    store(out + at, load(out + at) + load(term + at))
            else:
                normalize(x, op.width, op.gain, op.bias, op.centered, op.eps, out)


class Convert(NamedTuple):
    x: Pointer
    x_stride: int
    width: int
    out: Pointer
    out_stride: int


def convert(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    while take_job(worker, worker.rows):
        row = worker.job
        for at in range(0, op.width, LANES):
            store(op.out + (row * op.out_stride + at), load(op.x + (row * op.x_stride + at)))
