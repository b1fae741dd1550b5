"""Mamba-2's convolution and recurrence, for any mix of prefill and decode rows.

A *strip* is STRIP consecutive entries of one head. One program keeps a strip's state in registers
and walks a chunk's rows in order, so a row gets the same instructions wherever its chunk began.

A layer's part of a state is [strip, state_size, STRIP], then the convolution's [tap, channel].
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from kvlens.model import batch
from kvlens.model.ops.cuda.jit import (
    Block,
    Pointer,
    Scalar,
    aligned,
    ceil_div,
    kernel,
    launch,
    power_of_two,
    subroutine,
)
from kvlens.model.ops.cuda.linear import sigmoid_weighted
from kvlens.model.ops.interface import MambaWeights, StatePart
from kvlens.model.spec import MambaSpec

NO_STATE = tl.constexpr(batch.NO_STATE)
STRIP = tl.constexpr(8)  # the store's entries are a multiple, so a line of a strip is never cut
CONVOLVED_CHANNELS = 512  # in one program
STRIP_FLOATS_PER_WARP = 1024


@subroutine
def _cells(
    store: Pointer,  # [plane, frame, entry]
    store_frames: Scalar,
    frames: Pointer,  # one state's
    index: Block,
    wanted: Block,
    PLANES: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> Block:
    """Where a state's values are."""
    piece = index // ENTRIES
    frame = tl.load(frames + piece // PLANES, wanted, 0)
    return store + (
        ((piece % PLANES).to(tl.int64) * store_frames + frame) * ENTRIES + index % ENTRIES
    )


@kernel
def convolve(
    x: Pointer,
    x_stride: Scalar,
    taps: Pointer,
    bias: Pointer,
    out: Pointer,
    out_stride: Scalar,
    owners: Pointer,
    starts: Pointer,
    ends: Pointer,
    sources: Pointer,
    saves: Pointer,
    states: Pointer,
    state_frames: Scalar,
    store: Pointer,
    store_frames: Scalar,
    offset: Scalar,
    PLANES: tl.constexpr,
    ENTRIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    PROGRAM_CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.load(owners + row)
    if row >= tl.load(ends + chunk):  # padding
        return
    done = (row - tl.load(starts + chunk)).to(tl.int32)  # rows of the chunk before this one
    source, save = tl.load(sources + chunk), tl.load(saves + row)
    channel = tl.program_id(1) * PROGRAM_CHANNELS + tl.arange(0, PROGRAM_CHANNELS)
    inside = channel < CHANNELS
    sums = tl.load(bias + channel, inside, 0.0)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        value = tl.zeros_like(sums)
        if back <= done:
            value = tl.load(x + (row - back) * x_stride + channel, inside, 0.0)
        elif source != NO_STATE:
            frames, index = (
                states + source * state_frames,
                offset + (done + tap) * CHANNELS + channel,
            )
            cells = _cells(store, store_frames, frames, index, inside, PLANES, ENTRIES)
            value = tl.load(cells, inside, 0.0)
        sums += tl.load(taps + tap * CHANNELS + channel, inside, 0.0) * value
        if (save != NO_STATE) & (tap > 0):
            frames, index = states + save * state_frames, offset + (tap - 1) * CHANNELS + channel
            tl.store(
                _cells(store, store_frames, frames, index, inside, PLANES, ENTRIES), value, inside
            )
    tl.store(out + row * out_stride + channel, sigmoid_weighted(sums, sums), inside)


@subroutine
def _softplus(x: Scalar) -> Scalar:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would lose its digits, and steps are often that small.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 2.0**-5, series, tl.log(1 + small))


@kernel
def recur(
    x: Pointer,  # [row][x, B, C]
    x_stride: Scalar,
    steps: Pointer,
    steps_stride: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    step_bias: Pointer,
    rates: Pointer,
    skips: Pointer,
    least_step: Scalar,
    most_step: Scalar,
    out: Pointer,
    out_stride: Scalar,
    starts: Pointer,
    ends: Pointer,
    sources: Pointer,
    saves: Pointer,
    states: Pointer,
    state_frames: Scalar,
    store: Pointer,
    store_frames: Scalar,
    offset: Scalar,
    PLANES: tl.constexpr,
    ENTRIES: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    strip, chunk = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + chunk), tl.load(ends + chunk)
    if start >= end:
        return
    head, along = strip // tl.cdiv(DIM, STRIP), tl.arange(0, STRIP)
    entry, n = strip % tl.cdiv(DIM, STRIP) * STRIP + along, tl.arange(0, PADDED_SIZE)
    column, b_column = head * DIM + entry, HEADS * DIM + head // (HEADS // GROUPS) * SIZE + n
    index, held = offset + (strip * SIZE + n[:, None]) * STRIP, n[:, None] < SIZE
    bias, rate, skip = tl.load(step_bias + head), tl.load(rates + head), tl.load(skips + head)

    source = tl.load(sources + chunk)
    frames = states + source * state_frames
    resumed = n[:, None] < tl.where(source == NO_STATE, 0, SIZE)
    cells = _cells(store, store_frames, frames, index, resumed, PLANES, ENTRIES)
    state = tl.load(cells + along[None, :], resumed, 0.0)
    for row in tl.range(start, end, num_stages=3):
        values = tl.load(x + row * x_stride + column, entry < DIM, 0.0)
        b = tl.load(x + row * x_stride + b_column, n < SIZE, 0.0)
        c = tl.load(x + row * x_stride + b_column + GROUPS * SIZE, n < SIZE, 0.0)
        gates = tl.load(gate + row * gate_stride + column, entry < DIM, 0.0)
        step = _softplus(tl.load(steps + row * steps_stride + head) + bias)
        step = tl.minimum(tl.maximum(step, least_step), most_step)
        state = tl.fma(state, tl.exp(step * rate), (step * values)[None, :] * b[:, None])
        mixed = (tl.sum(state * c[:, None], 0) + skip * values) * sigmoid_weighted(gates, gates)
        tl.store(out + row * out_stride + column, mixed, entry < DIM)
        save = tl.load(saves + row)
        if save != NO_STATE:
            new_frames = states + save * state_frames
            targets = _cells(store, store_frames, new_frames, index, held, PLANES, ENTRIES)
            tl.store(targets + along[None, :], state, held)


def state_floats(spec: MambaSpec) -> int:
    return _recurrence_floats(spec) + aligned((spec.taps - 1) * spec.channels)


def run_convolution(x: Tensor, mamba: MambaWeights, state: StatePart, out: Tensor) -> None:
    spec = mamba.spec
    launch(
        convolve,
        (len(x), ceil_div(spec.channels, CONVOLVED_CHANNELS)),
        *(x, x.stride(0), mamba.taps, mamba.conv_bias, out, out.stride(0), state.batch.owners),
        **_state_arguments(state, _recurrence_floats(spec)),
        CHANNELS=spec.channels,
        TAPS=spec.taps,
        PROGRAM_CHANNELS=CONVOLVED_CHANNELS,
    )


def run_recurrence(
    x: Tensor, steps: Tensor, gate: Tensor, mamba: MambaWeights, state: StatePart, out: Tensor
) -> None:
    spec, size = mamba.spec, power_of_two(mamba.spec.state_size)
    launch(
        recur,
        (_strips(spec), min(len(x), state.batch.max_chunks)),
        *(x, x.stride(0), steps, steps.stride(0), gate, gate.stride(0)),
        *(mamba.step_bias, mamba.rates, mamba.skips, *map(float, spec.step_limits)),
        *(out, out.stride(0)),
        **_state_arguments(state, 0),
        HEADS=spec.heads,
        GROUPS=spec.groups,
        DIM=spec.head_dim,
        SIZE=spec.state_size,
        PADDED_SIZE=size,
        num_warps=ceil_div(size * STRIP.value, STRIP_FLOATS_PER_WARP),
    )


def _strips(spec: MambaSpec) -> int:
    return spec.heads * ceil_div(spec.head_dim, STRIP.value)


def _recurrence_floats(spec: MambaSpec) -> int:
    return aligned(_strips(spec) * spec.state_size * STRIP.value)


def _state_arguments(state: StatePart, skipped: int) -> dict[str, Any]:
    rows, (planes, frames, entries) = state.batch, state.store.shape
    return {
        "starts": rows.starts,
        "ends": rows.ends,
        "sources": rows.sources,
        "saves": rows.saves,
        "states": rows.states,
        "state_frames": rows.states.stride(0),
        "store": state.store,
        "store_frames": frames,
        "offset": state.offset + skipped,
        "PLANES": planes,
        "ENTRIES": entries,
    }
