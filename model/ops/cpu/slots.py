"""Pages that are plain runs of slots, and the way from those to tiles.

A shard's page may have fewer tokens than a tile, and a latent is both key and value, which a tile
would hold twice. So these pages keep each token by itself, as its key and then its value if it has
one, each padded with zeros to whole vectors. Attention makes tiles of them as it goes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from kvlens.model.batch import NO_SLOT
from kvlens.model.ops.cpu.jit import Pointer, Value, inlined, intrinsic, subroutine
from kvlens.model.ops.cpu.norm import normalize
from kvlens.model.ops.cpu.pages import TILE, Attention, copy_padded, prepare_head
from kvlens.model.ops.cpu.simd import (
    INT,
    LANES,
    ceil_div,
    emit_read,
    emit_shuffle,
    emit_write,
    load,
    pointer_to,
    store,
)
from kvlens.model.ops.cpu.team import Worker, scratch, take_job
from kvlens.model.ops.cpu.tile import INDEX, steps_per_line

QUAD = 4  # words; every processor shuffles fastest within this many


class Slotted(Attention):
    """The same arguments, for pages of slots. Kernels are compiled for each class apart."""


@intrinsic
def by_pages(_: Any, op: Any, for_tiles: Any, for_slots: Any) -> Any:
    """The one of two functions that suits `op`. The other is not compiled."""
    chosen = for_slots if op.instance_class is Slotted else for_tiles
    return chosen(op, for_tiles, for_slots), lambda c, b, s, a: c.get_dummy_value()


@subroutine
def prepare_any_head(op: Slotted, row: int, head: int, gain: Pointer, out: Pointer) -> None:
    """As `prepare_head`, for a latent too. Of those, only the key is normed."""
    if not op.latent:
        prepare_head(op, row, head, gain, out)
        return
    x, width = op.qkv + (row * op.qkv_stride + head * op.head_dim), op.value_dim
    copy_padded(x, op.head_dim, out)
    if head == op.kv_heads * op.group:
        normalize(x, width, gain, gain, False, op.eps, out)
    pairs = (op.head_dim - width) // 2
    angles = op.rotary + op.positions[row] * 2 * pairs
    for pair in range(pairs):
        at, cos, sin = width + 2 * pair, angles[pair], angles[pairs + pair]
        out[at], out[at + 1] = x[at] * cos - x[at + 1] * sin, x[at + 1] * cos + x[at] * sin


def store_slots(arguments: Pointer, worker: Worker) -> None:
    op, rows = arguments[0], worker.rows
    dim, queries = op.padded_dim, op.kv_heads * op.group
    stored_heads = 1 if op.latent else op.kv_heads
    entries = scratch(worker, 2 * dim, np.float32(0))
    while take_job(worker, ceil_div(rows, TILE)):
        for row in range(worker.job * TILE, min((worker.job + 1) * TILE, rows)):
            for kv_head in range(0 if op.slots[row] == NO_SLOT else stored_heads):
                prepare_any_head(op, row, queries + kv_head, op.key_gain, entries)
                if not op.latent:
                    value = row * op.qkv_stride + (queries + op.kv_heads + kv_head) * op.head_dim
                    copy_padded(op.qkv + value, op.head_dim, entries + dim)
                slot = op.pages + (kv_head * op.head_stride + op.slots[row] * _slot_entries(op))
                for at in range(0, _slot_entries(op), LANES):
                    store(slot + at, load(entries + at))


@inlined
def _slot_entries(op: Slotted) -> int:
    return op.padded_dim if op.latent else 2 * op.padded_dim


@subroutine
def find_slots(
    op: Slotted,
    pages: Pointer,
    rows: tuple[int, int],
    tiles: tuple[int, int],
    zeros: Pointer,
    out: Pointer,
) -> None:
    """Each token's slot, in a range of tiles that a range of rows has in common.

    `zeros` stands for a slot outside those that the rows see, which may hold NaN, or have no page.
    """
    first, last = op.firsts[rows[0]], op.lasts[rows[0]]
    for row in range(rows[0] + 1, rows[1]):
        first, last = min(first, op.firsts[row]), max(last, op.lasts[row])
    table, start = op.tables + op.owners[rows[0]] * op.table_stride, tiles[0] * TILE
    for key in range(start, tiles[1] * TILE):
        out[key - start] = zeros
        if first <= key <= last:
            slot = (table[key >> op.page_shift] << op.page_shift) + key % (1 << op.page_shift)
            out[key - start] = pages + slot * _slot_entries(op)


@inlined
def tile_keys(op: Slotted, slots: Pointer, strip: Pointer) -> None:
    """The keys of TILE slots, as a strip whose columns are the tokens."""
    words = pointer_to(strip, np.int32(0))
    for at in range(0, op.padded_dim // steps_per_line(strip), QUAD):
        _transpose(slots, at, words + at * LANES)


@inlined
def tile_values(op: Slotted, slots: Pointer, count: int, column: int, strip: Pointer) -> None:
    """LANES columns of the values of `count` slots, as a strip whose depth is the tokens."""
    at = column if op.latent else op.padded_dim + column
    for token in range(0, count, 2):
        _pair(slots[token] + at, slots[token + 1] + at, strip + token * LANES)


@intrinsic
def _transpose(_: Any, rows: Any, at: Any, out: Any) -> Any:
    """out[line][lane] = rows[lane][at + line] in words, for QUAD lines."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        def quad(lane: int) -> Value:
            row = b.bitcast(b.load(b.gep(a[0], [INDEX(lane)])), INT.as_pointer())
            return emit_read(b, b.gep(row, [a[1]]), ir.VectorType(INT, QUAD))

        def join(x: Value, y: Value) -> Value:
            return emit_shuffle(b, x, y, range(2 * x.type.count))

        def weave(x: Value, y: Value, *order: int) -> Value:
            return emit_shuffle(b, x, y, [at + i for at in range(0, LANES, QUAD) for i in order])

        # Four squares of QUAD words a side are transposed side by side.
        w, x, y, z = (
            join(join(quad(lane), quad(lane + 4)), join(quad(lane + 8), quad(lane + 12)))
            for lane in range(QUAD)
        )
        for half in (0, 2):
            order = half, LANES + half, half + 1, LANES + half + 1
            left, right = weave(w, x, *order), weave(y, z, *order)
            for step in (0, 1):
                i, line = 2 * step, b.gep(a[2], [INDEX((half + step) * LANES)])
                emit_write(b, line, weave(left, right, i, i + 1, LANES + i, LANES + i + 1))

    return types.none(rows, types.intp, out), emit


@intrinsic
def _pair(_: Any, first: Any, second: Any, out: Any) -> Any:
    """Two steps of a strip's depth: two lines in float32, or one in bfloat16."""
    order = list(range(2 * LANES))
    if out.dtype == types.uint16:
        order = [step * LANES + lane for lane in range(LANES) for step in (0, 1)]

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        kind = ir.VectorType(c.get_value_type(out.dtype), LANES)
        x, y = (emit_read(b, pointer, kind) for pointer in a[:2])
        emit_write(b, a[2], emit_shuffle(b, x, y, order))

    return types.none(first, second, out), emit
