"""Routing rows to experts and back. The products between are `linear`'s, a block at a time.

A *pair* is a row and one of its chosen experts. Pairs are sorted by expert, so that an expert's
weights are read once for all its rows.
"""

from typing import NamedTuple

import numpy as np

from kvlens.model.ops.cpu.jit import Pointer, inlined
from kvlens.model.ops.cpu.linear import BLOCK_FIELDS, ROW_BLOCK
from kvlens.model.ops.cpu.simd import LANES, ceil_div, fma, load, splat, store
from kvlens.model.ops.cpu.team import Worker, scratch, take_job


class Route(NamedTuple):
    logits: Pointer
    logits_stride: int
    experts: int
    chosen: int
    groups: int
    chosen_groups: int
    renormalize: bool
    choices: Pointer  # out: [row][rank], from the highest logit down
    weights: Pointer  # out: [row][rank]
    places: Pointer  # out: [row][rank], where the pair is once sorted
    blocks: Pointer  # out: as `Linear` takes them


def choose_experts(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    allowed = scratch(worker, op.experts, np.float32(0))
    while take_job(worker, worker.rows):
        logits = op.logits + worker.job * op.logits_stride
        choices, weights = op.choices + worker.job * op.chosen, op.weights + worker.job * op.chosen
        _limit_to_groups(op, logits, allowed)
        _highest(allowed, op.experts, op.chosen, choices)
        peak, total = logits[choices[0]], np.float32(0)
        for rank in range(op.chosen if op.renormalize else op.experts):
            total += np.exp(logits[choices[rank] if op.renormalize else rank] - peak)
        for rank in range(op.chosen):
            weights[rank] = np.exp(logits[choices[rank]] - peak) / total


@inlined
def _limit_to_groups(op: Route, logits: Pointer, out: Pointer) -> None:
    """Copy the logits of the chosen groups. The others become minus infinity, as do NaNs."""
    size = op.experts // op.groups
    for expert in range(op.experts):
        out[expert] = -np.inf
    for _ in range(op.chosen_groups):
        best, highest = 0, np.float32(-np.inf)
        for expert in range(op.experts):
            if logits[expert] > max(highest, out[expert]):  # so not in a group that is chosen
                best, highest = expert, logits[expert]
        for expert in range(best // size * size, (best // size + 1) * size):
            if logits[expert] > -np.inf:
                out[expert] = logits[expert]


@inlined
def _highest(logits: Pointer, count: int, wanted: int, ids: Pointer) -> None:
    """An insertion sort, in which a later id passes only a strictly lower logit."""
    for expert in range(count):
        rank = min(expert, wanted)
        while rank > 0 and logits[expert] > logits[ids[rank - 1]]:
            if rank < wanted:
                ids[rank] = ids[rank - 1]
            rank -= 1
        if rank < wanted:
            ids[rank] = expert


def sort_pairs(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    pairs, cursors = worker.rows * op.chosen, scratch(worker, op.experts, np.int64(0))
    while take_job(worker, 1):
        for expert in range(op.experts):
            cursors[expert] = 0
        for pair in range(pairs):
            cursors[op.choices[pair]] += 1
        first = count = 0
        for expert in range(op.experts):
            size, cursors[expert] = cursors[expert], first
            parts = ceil_div(size, ROW_BLOCK)
            for part in range(parts):
                block = op.blocks + (1 + (count + part) * BLOCK_FIELDS)
                block[0], block[1] = (
                    first + size * part // parts,
                    first + size * (part + 1) // parts,
                )
                block[2] = expert
            first, count = first + size, count + parts
        op.blocks[0] = count
        for pair in range(pairs):
            op.places[pair] = cursors[op.choices[pair]]
            cursors[op.choices[pair]] += 1


class Exchange(NamedTuple):
    """The arguments of `spread_rows` and `combine_pairs`."""

    rows: Pointer
    rows_stride: int
    pairs: Pointer  # sorted
    pairs_stride: int
    width: int
    chosen: int
    places: Pointer
    weights: Pointer


def spread_rows(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    while take_job(worker, worker.rows):
        row = op.rows + worker.job * op.rows_stride
        for pair in range(worker.job * op.chosen, (worker.job + 1) * op.chosen):
            copy = op.pairs + op.places[pair] * op.pairs_stride
            for at in range(0, op.width, LANES):
                store(copy + at, load(row + at))


def combine_pairs(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    while take_job(worker, worker.rows):
        row = op.rows + worker.job * op.rows_stride
        for at in range(0, op.width, LANES):
            total = splat(0.0)
            for pair in range(worker.job * op.chosen, (worker.job + 1) * op.chosen):
                term = load(op.pairs + (op.places[pair] * op.pairs_stride + at))
                total = fma(term, splat(op.weights[pair]), total)
            store(row + at, load(row + at) + total)
