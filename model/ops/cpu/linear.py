"""Packed matrices: the product with one, with its bias and activation, and reading a column."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlens.model.ops.cpu.jit import Pointer, Vector, inlined
from kvlens.model.ops.cpu.quantize import dequantize
from kvlens.model.ops.cpu.simd import (
    LANES,
    LOG2_E,
    ceil_div,
    exp2,
    fetch_to_write,
    fma,
    load,
    maximum,
    minimum,
    read,
    size_of,
    splat,
    store,
    store_lanes,
    times_sigmoid,
    where_above,
)
from kvlens.model.ops.cpu.team import Worker, scratch, take_job
from kvlens.model.ops.cpu.tile import PANEL, STRIPS, multiply, steps_per_line
from kvlens.model.spec import Activation

ROW_BLOCK = 144  # rows that a job takes past one panel
DEPTH_BLOCK = 1024  # lines of a panel that stay in the L2 cache while the rows go past
# Few rows wait for memory, above all for a product's first block, which nothing has fetched.
FEW_ROWS, SHALLOW_BLOCK = 32, 96
NEAR_LINES = 32  # how far ahead a lone row fetches; more rows fetch what their thread reads next
BLOCK_FIELDS = 3
CLAMPED = -1  # in place of an Activation: a ClampedGate
SILU, GELU, GELU_TANH, RELU = (
    int(kind) for kind in (Activation.SILU, Activation.GELU, Activation.GELU_TANH, Activation.RELU)
)


def arrange(outputs: Tensor, gated: bool) -> Tensor:
    """Pad dimension 0 to whole panels. If gated, put each gate strip before its value strip."""
    halves = torch.unflatten(outputs, 0, (2 if gated else 1, -1))
    if missing := -halves.shape[1] % (PANEL // len(halves)):
        halves = torch.cat([halves, halves.new_zeros(len(halves), missing, *halves.shape[2:])], 1)
    return torch.unflatten(halves, 1, (-1, LANES)).transpose(0, 1).flatten(0, 2)


def pack(weight: Tensor, gated: bool, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs] as a view of [strip, line, LANES] in int32, each a lane of a line."""
    steps = 4 // dtype.itemsize
    if weight.shape[1] % steps:
        weight = torch.nn.functional.pad(weight, (0, 1))
    words = arrange(weight, gated).to(dtype).contiguous().view(torch.int32)
    return torch.unflatten(words, 0, (-1, LANES)).transpose(1, 2)


class Linear(NamedTuple):
    x: Pointer
    x_stride: int
    weight: Pointer
    panels: int
    lines: int
    bias: Pointer
    has_bias: bool
    activation: int
    alpha: float  # this and the limit are a ClampedGate's
    limit: float
    gated: bool
    scale: float
    accumulate: bool
    out: Pointer
    out_stride: int
    # If routed, weights and biases are a stack of experts'. `blocks` then has its own length, and
    # for each block of up to ROW_BLOCK rows: the first, the one after the last, and the expert.
    routed: bool
    blocks: Pointer
    row_terms: Pointer  # these two are for int8 weights, with x from `quantize`
    output_scales: Pointer


def linear(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    steps = steps_per_line(op.weight)
    line = LANES * steps
    sums = scratch(worker, ROW_BLOCK * PANEL, np.float32(0))
    strips, ahead = scratch(worker, STRIPS, op.weight), scratch(worker, STRIPS, op.weight)
    blocks = op.blocks[0] if op.routed else ceil_div(worker.rows, ROW_BLOCK)
    share = blocks * op.panels // worker.threads + 1
    while take_job(worker, worker.threads * share):
        first, end, stored = _job(op, worker, blocks, worker.job)
        count, later = end - first, stored
        if (worker.job + 1) % share:
            later = _job(op, worker, blocks, worker.job + 1)[2]
        width = PANEL >> op.gated
        for row in range(first, end):
            fetch_to_write(op.out + (row * op.out_stride + stored % op.panels * width), width)
        most = SHALLOW_BLOCK if 1 < count <= FEW_ROWS else DEPTH_BLOCK
        depth = ceil_div(op.lines, ceil_div(op.lines, most))
        for start in range(0, op.lines if count else 0, depth):
            lines = min(depth, op.lines - start)
            if count == 1:
                lead = NEAR_LINES
            elif start + lines < op.lines:
                lead = lines
            else:
                lead = (later - stored) * STRIPS * op.lines - start
            for strip in range(STRIPS):
                strips[strip] = op.weight + ((stored * STRIPS + strip) * op.lines + start) * line
                ahead[strip] = strips[strip] + lead * line
            x = op.x + (first * op.x_stride + start * steps)
            multiply(count, x, op.x_stride, strips, ahead, 1, 1, lines, sums, PANEL, start > 0)
        for row in range(first, end):
            _finish(op, sums + (row - first) * PANEL, row, stored)


@inlined
def _job(op: Linear, worker: Worker, blocks: int, job: int) -> tuple[int, int, int]:
    """Its first row, the one after its last, and its panel among those stored.

    A unit is a block of rows and a panel. Each thread has as many whole units as any other, and
    then, so that all end together, some rows of a unit that is left over.
    """
    whole, left = divmod(blocks * op.panels, worker.threads)
    thread, index = divmod(job, whole + 1)
    unit, part, parts = thread * whole + index, 0, 1
    if index == whole:
        parts = worker.threads // max(left, 1)
        unit, part = whole * worker.threads + thread // parts, thread % parts
    block, panel = divmod(unit, op.panels)
    if block >= blocks:
        return 0, 0, 0
    if op.routed:
        entry = op.blocks + (1 + block * BLOCK_FIELDS)
        first, end, panel = entry[0], entry[1], entry[2] * op.panels + panel
    else:
        first, end = worker.rows * block // blocks, worker.rows * (block + 1) // blocks
    return first + (end - first) * part // parts, first + (end - first) * (part + 1) // parts, panel


@inlined
def _finish(op: Linear, sums: Pointer, row: int, stored: int) -> None:
    """One row of one panel: scales, bias, activation, gate, and the store."""
    panel, out = stored % op.panels, op.out + row * op.out_stride
    if size_of(op.weight[0]) == 1:
        scales = op.output_scales + stored * PANEL
        for at in range(0, PANEL, LANES):
            store(sums + at, dequantize(sums + at, op.row_terms + 2 * row, scales + at))
    if op.has_bias:
        for at in range(0, PANEL, LANES):
            store(sums + at, load(sums + at) + load(op.bias + (stored * PANEL + at)))
    shift = 1 if op.gated else 0
    for at in range(0, PANEL >> shift, LANES):
        value = load(sums + (at << shift))
        if op.activation == CLAMPED:
            value = _clamped(value, load(sums + (2 * at + LANES)), op.alpha, op.limit)
        else:
            value = _activate(value, op.activation)
            if op.gated:
                value = value * load(sums + (2 * at + LANES))
        value = value * splat(op.scale)
        cell = out + (panel * (PANEL >> shift) + at)
        store(cell, load(cell) + value if op.accumulate else value)


@inlined
def _clamped(gate: Vector, value: Vector, alpha: float, limit: float) -> Vector:
    gate, value = minimum(splat(limit), gate), maximum(splat(-limit), minimum(splat(limit), value))
    return times_sigmoid(gate, gate * splat(alpha)) * (value + splat(1.0))


@inlined
def _activate(x: Vector, activation: int) -> Vector:
    zero, one = splat(0.0), splat(1.0)
    if activation in (SILU, GELU_TANH):
        # Both are x * sigmoid(z): (1 + tanh(u)) / 2 is sigmoid(2 * u).
        z = x
        if activation == GELU_TANH:
            z = x * fma(x * x, splat(0.044715 * 1.5957691216), splat(1.5957691216))
        return times_sigmoid(x, z)
    if activation == GELU:
        # erfc(|x| / sqrt(2)) within 1.5e-7: Abramowitz and Stegun, 7.1.26.
        t = one / fma(maximum(x, zero - x), splat(0.3275911 * 0.5**0.5), one)
        series = fma(fma(t, splat(1.061405429), splat(-1.453152027)), t, splat(1.421413741))
        series = fma(fma(series, t, splat(-0.284496736)), t, splat(0.254829592)) * t
        tail = series * exp2(x * x * splat(-LOG2_E / 2)) * splat(0.5)
        return x * where_above(x, zero, one - tail, tail)
    return maximum(zero, x) if activation == RELU else x


class HeadProducts(NamedTuple):
    x: Pointer  # [row][head][inputs]
    x_stride: int
    inputs: int
    weight: Pointer  # a stack, with a matrix for each head
    heads: int
    lines: int
    out: Pointer  # [row][head][outputs]
    out_stride: int
    outputs: int


def linear_by_head(arguments: Pointer, worker: Worker) -> None:
    op, rows = arguments[0], worker.rows
    strip_size = op.lines * LANES * steps_per_line(op.weight)
    sums = scratch(worker, ROW_BLOCK * PANEL, np.float32(0))
    strips, ahead = scratch(worker, STRIPS, op.weight), scratch(worker, STRIPS, op.weight)
    blocks, panels = ceil_div(rows, ROW_BLOCK), ceil_div(op.outputs, PANEL)
    while take_job(worker, op.heads * blocks):
        head, block = divmod(worker.job, blocks)
        first, end = rows * block // blocks, rows * (block + 1) // blocks
        x = op.x + (first * op.x_stride + head * op.inputs)
        for panel in range(panels):
            for strip in range(STRIPS):
                strips[strip] = op.weight + ((head * panels + panel) * STRIPS + strip) * strip_size
                ahead[strip] = strips[strip] + STRIPS * strip_size
            multiply(end - first, x, op.x_stride, strips, ahead, 1, 1, op.lines, sums, PANEL, False)
            columns = min(PANEL, op.outputs - panel * PANEL)  # the next are another head's
            for row in range(first, end):
                out = op.out + (row * op.out_stride + head * op.outputs + panel * PANEL)
                for at in range(0, columns, LANES):
                    store_lanes(out + at, columns - at, load(sums + ((row - first) * PANEL + at)))


class Embed(NamedTuple):
    ids: Pointer
    table: Pointer
    lines: int
    width: int
    scale: float
    accumulate: bool
    out: Pointer
    out_stride: int


def embed(arguments: Pointer, worker: Worker) -> None:
    """Reads the packed form, so a tied output layer needs no second copy."""
    op = arguments[0]
    steps = steps_per_line(op.table)
    while take_job(worker, worker.rows):
        row = worker.job
        strip, lane = divmod(op.ids[row], LANES)
        column, out = (
            op.table + (strip * op.lines * LANES + lane) * steps,
            op.out + row * op.out_stride,
        )
        for i in range(op.width):
            value = read(column + (i // steps * LANES * steps + i % steps)) * np.float32(op.scale)
            out[i] = out[i] + value if op.accumulate else value
