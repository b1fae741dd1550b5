"""Joins the attention of several shards, each over its own keys, into attention over them all."""

from typing import NamedTuple

import numpy as np

from kvlens.model.ops.cpu.attention import FLOOR
from kvlens.model.ops.cpu.jit import Pointer
from kvlens.model.ops.cpu.simd import LANES, exp2, fma, load, splat, store_lanes, where_above
from kvlens.model.ops.cpu.team import Worker, take_job


class Merge(NamedTuple):
    parts: Pointer  # [rank][row][head][mean, log-sum-exp]
    rank_stride: int
    row_stride: int
    ranks: int
    heads: int
    dim: int
    out: Pointer
    out_stride: int


def merge_shards(arguments: Pointer, worker: Worker) -> None:
    op, zero = arguments[0], splat(0.0)
    while take_job(worker, worker.rows):
        for head in range(op.heads):
            parts = op.parts + (worker.job * op.row_stride + head * (op.dim + 1))
            out = op.out + (worker.job * op.out_stride + head * op.dim)
            peak = np.float32(FLOOR)
            for rank in range(op.ranks):
                peak = max(peak, parts[rank * op.rank_stride + op.dim])
            for at in range(0, op.dim, LANES):
                sums = total = zero
                for rank in range(op.ranks):
                    part = parts + rank * op.rank_stride
                    if part[op.dim] != -np.inf:
                        weight = exp2(splat(part[op.dim] - peak))
                        sums, total = fma(load(part + at), weight, sums), total + weight
                total = where_above(total, zero, total, splat(1.0))
                store_lanes(out + at, op.dim - at, sums / total)
