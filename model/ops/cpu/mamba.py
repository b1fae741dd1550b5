"""Mamba-2's convolution and recurrence. A job takes part of one chunk through all its rows.

A layer's part of a state is each head's S, as [strip of LANES values of p][n][lane], then the
convolution's earlier rows, as [row][channel] padded to whole vectors. A job works on a copy.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from kvlens.model.batch import NO_STATE
from kvlens.model.ops.cpu.jit import Pointer, Vector, inlined, subroutine
from kvlens.model.ops.cpu.simd import (
    LANES,
    ceil_div,
    first_lanes,
    fma,
    load,
    splat,
    store,
    store_lanes,
    times_sigmoid,
)
from kvlens.model.ops.cpu.team import Worker, scratch, take_job
from kvlens.model.ops.interface import MambaWeights, StatePart
from kvlens.model.spec import MambaSpec

CHANNELS_PER_JOB = 512
RUN = 16  # rows that go past one strip of a state, while both stay in the L1 cache


class Mamba(NamedTuple):
    """The arguments of `convolve` and `recur`."""

    x: Pointer
    x_stride: int
    out: Pointer
    out_stride: int
    steps: Pointer
    steps_stride: int
    gate: Pointer
    gate_stride: int
    heads: int
    head_dim: int
    state_size: int
    groups: int
    channels: int
    tap_count: int
    taps: Pointer
    conv_bias: Pointer
    step_bias: Pointer
    least_step: float
    most_step: float
    rates: Pointer
    skips: Pointer
    store: Pointer
    plane_stride: int
    planes: int
    entries: int
    offset: int  # of this kernel's values in a state
    states: Pointer
    states_stride: int
    owners: Pointer
    starts: Pointer
    ends: Pointer
    sources: Pointer
    saves: Pointer


def describe(
    x: Tensor, out: Tensor, steps: Tensor, gate: Tensor, weights: MambaWeights, state: StatePart
) -> Mamba:
    spec, batch, (planes, _, entries) = weights.spec, state.batch, state.store.shape
    least, most = map(float, spec.step_limits)
    fields: tuple[Any, ...] = (
        *(x, x.stride(0), out, out.stride(0), steps, steps.stride(0), gate, gate.stride(0)),
        *(spec.heads, spec.head_dim, spec.state_size, spec.groups, spec.channels, spec.taps),
        *(weights.taps, weights.conv_bias, weights.step_bias, least, most),
        *(weights.rates, weights.skips),
        *(state.store, state.store.stride(0), planes, entries, state.offset),
        *(batch.states, batch.states.stride(0)),
        *(batch.owners, batch.starts, batch.ends, batch.sources, batch.saves),
    )
    return Mamba(*fields)


def state_floats(spec: MambaSpec) -> tuple[int, int]:
    """The recurrence's, and the convolution's."""
    strips, vectors = -(-spec.head_dim // LANES), -(-spec.channels // LANES)
    return spec.heads * strips * spec.state_size * LANES, (spec.taps - 1) * vectors * LANES


@subroutine
def _transfer(op: Mamba, state: int, at: int, count: int, local: Pointer, save: bool) -> None:
    """Copy whole vectors from a state to `local`, or back if `save`."""
    if state == NO_STATE:
        for i in range(0, count, LANES):
            store(local + i, splat(0.0))
        return
    piece, entry = divmod(op.offset + at, op.entries)
    while count > 0:
        frame = op.states[state * op.states_stride + piece // op.planes]
        stored = op.store + (piece % op.planes * op.plane_stride + frame * op.entries + entry)
        source, target = (local, stored) if save else (stored, local)
        length = min(count, op.entries - entry)
        for i in range(0, length, LANES):
            store(target + i, load(source + i))
        piece, entry, count, local = piece + 1, 0, count - length, local + length


def convolve(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    earlier, padded = op.tap_count - 1, ceil_div(op.channels, LANES) * LANES
    history = scratch(worker, earlier * CHANNELS_PER_JOB, np.float32(0))
    inputs = scratch(worker, op.tap_count, op.x)  # the row under each tap
    parts = ceil_div(padded, CHANNELS_PER_JOB)
    while take_job(worker, (op.owners[worker.rows - 1] + 1) * parts):
        chunk, part = divmod(worker.job, parts)
        first = part * CHANNELS_PER_JOB
        count = min(CHANNELS_PER_JOB, padded - first)
        for tap in range(earlier):
            inputs[tap] = history + tap * CHANNELS_PER_JOB
            _transfer(op, op.sources[chunk], tap * padded + first, count, inputs[tap], False)
        for row in range(op.starts[chunk], op.ends[chunk]):
            inputs[earlier] = op.x + (row * op.x_stride + first)
            for at in range(0, count, LANES):
                total = load(op.conv_bias + (first + at))
                for tap in range(op.tap_count):
                    weight = load(op.taps + (tap * op.channels + first + at))
                    total = fma(load(inputs[tap] + at), weight, total)
                store(op.out + (row * op.out_stride + first + at), times_sigmoid(total, total))
            for tap in range(earlier):
                inputs[tap] = inputs[tap + 1]
                if op.saves[row] != NO_STATE:
                    _transfer(op, op.saves[row], tap * padded + first, count, inputs[tap], True)


def recur(arguments: Pointer, worker: Worker) -> None:
    op, real = arguments[0], np.float32(0)
    size = ceil_div(op.head_dim, LANES) * LANES * op.state_size
    state = scratch(worker, size, real)
    steps, decays = scratch(worker, RUN, real), scratch(worker, RUN, real)
    while take_job(worker, (op.owners[worker.rows - 1] + 1) * op.heads):
        chunk, head = divmod(worker.job, op.heads)
        _transfer(op, op.sources[chunk], head * size, size, state, False)
        first = op.starts[chunk]
        for row in range(first, op.ends[chunk]):
            step = _step(op, row, head)
            steps[row - first], decays[row - first] = step, np.exp(step * op.rates[head])
            saving = op.saves[row] != NO_STATE
            if saving or row + 1 == min(first + RUN, op.ends[chunk]):
                _advance(op, head, state, first, row + 1, steps, decays)
                first = row + 1
            if saving:
                _transfer(op, op.saves[row], head * size, size, state, True)


@inlined
def _step(op: Mamba, row: int, head: int) -> float:
    raw = np.float64(op.steps[row * op.steps_stride + head] + op.step_bias[head])
    softplus: float = max(raw, 0.0) + np.log1p(np.exp(-abs(raw)))
    return min(max(softplus, op.least_step), op.most_step)


@inlined
def _advance(
    op: Mamba, head: int, state: Pointer, first: int, end: int, steps: Pointer, decays: Pointer
) -> None:
    """Take one head's state through these rows, and write their outputs."""
    size, zero = op.state_size, splat(0.0)
    b_column = op.heads * op.head_dim + head // (op.heads // op.groups) * size
    for p in range(0, op.head_dim, LANES):
        column, live = head * op.head_dim + p, op.head_dim - p
        for row in range(first, end):
            b = op.x + (row * op.x_stride + b_column)
            x = first_lanes(live, load(op.x + (row * op.x_stride + column)), zero)
            push, decay = x * splat(steps[row - first]), splat(decays[row - first])
            y = _update(state + p * size, size, decay, push, b, b + op.groups * size)
            gate = load(op.gate + (row * op.gate_stride + column))
            y = fma(x, splat(op.skips[head]), y) * times_sigmoid(gate, gate)
            # The lanes past a head are the next one's, which another thread may be writing.
            store_lanes(op.out + (row * op.out_stride + column), live, y)


@inlined
def _update(
    strip: Pointer, size: int, decay: Vector, push: Vector, b: Pointer, c: Pointer
) -> Vector:
    """One token, for one strip. Returns the sum over n, as two chains that overlap in time."""
    even = odd = splat(0.0)
    for n in range(0, size - 1, 2):
        even = fma(_renew(strip + n * LANES, decay, push, b[n]), splat(c[n]), even)
        odd = fma(_renew(strip + (n + 1) * LANES, decay, push, b[n + 1]), splat(c[n + 1]), odd)
    if size % 2:
        n = size - 1
        even = fma(_renew(strip + n * LANES, decay, push, b[n]), splat(c[n]), even)
    return even + odd


@inlined
def _renew(cell: Pointer, decay: Vector, push: Vector, b: float) -> Vector:
    value = fma(load(cell), decay, push * splat(b))
    store(cell, value)
    return value
