"""How keys and values are laid out in pages, and the kernel that writes them there.

One head's page is a run of *tiles* of TILE tokens. A tile is its keys, as one strip whose columns
are the tokens, then its values, as strips whose depth is the tokens. Heads are padded with zeros
to whole vectors.
"""

from typing import NamedTuple

import numpy as np

from kvlens.model.batch import NO_SLOT
from kvlens.model.ops.cpu.jit import Pointer, inlined
from kvlens.model.ops.cpu.norm import normalize
from kvlens.model.ops.cpu.simd import (
    LANES,
    ceil_div,
    fetch,
    fetch_to_write,
    first_lanes,
    load,
    pointer_to,
    splat,
    store,
)
from kvlens.model.ops.cpu.team import Worker, scratch, take_job
from kvlens.model.ops.cpu.tile import steps_per_line

TILE = LANES
TILE_SHIFT = TILE.bit_length() - 1


class Attention(NamedTuple):
    """The arguments of `store_keys_and_values` and `attend`."""

    qkv: Pointer  # [row][queries, keys, values]
    qkv_stride: int
    kv_heads: int
    group: int  # query heads to a KV head
    head_dim: int
    padded_dim: int
    value_dim: int
    latent: bool  # then the KV heads are one and the same memory
    scale: float
    sinks: Pointer
    has_sinks: bool
    normed: bool
    query_gain: Pointer
    key_gain: Pointer
    eps: float
    rotated: bool
    rotary: Pointer
    pages: Pointer  # [KV head][page][tile][keys, values]
    head_stride: int
    page_shift: int  # log2 of the tokens in a page
    positions: Pointer
    firsts: Pointer  # these two are a `Plan`'s
    lasts: Pointer
    slots: Pointer
    owners: Pointer
    tables: Pointer
    table_stride: int
    spans: Pointer
    operand: Pointer  # only its type matters: that of queries and weights in a product
    partial: bool  # each head's result is followed by its log-sum-exp
    out: Pointer  # [row][query head][value_dim]
    out_stride: int


@inlined
def copy_padded(x: Pointer, width: int, out: Pointer) -> None:
    for at in range(0, width, LANES):
        store(out + at, first_lanes(width - at, load(x + at), splat(0.0)))


@inlined
def prepare_head(op: Attention, row: int, head: int, gain: Pointer, out: Pointer) -> None:
    """A query or key head of `qkv`, normed, rotated and padded, in float32."""
    x = op.qkv + (row * op.qkv_stride + head * op.head_dim)
    if op.normed:
        normalize(x, op.head_dim, gain, gain, False, op.eps, out)
    else:
        copy_padded(x, op.head_dim, out)
    if op.rotated:
        half, angles = op.head_dim // 2, op.rotary + op.positions[row] * op.head_dim
        whole = half // LANES * LANES
        for at in range(0, whole, LANES):
            low, high = load(out + at), load(out + (half + at))
            cos, sin = load(angles + at), load(angles + (half + at))
            store(out + at, low * cos - high * sin)
            store(out + (half + at), high * cos + low * sin)
        for i in range(whole, half):
            first, second, c, s = out[i], out[half + i], angles[i], angles[half + i]
            out[i], out[half + i] = first * c - second * s, second * c + first * s


def store_keys_and_values(arguments: Pointer, worker: Worker) -> None:
    op, rows = arguments[0], worker.rows
    steps, dim = steps_per_line(op.pages), op.padded_dim
    head, narrow = scratch(worker, dim, np.float32(0)), scratch(worker, dim, op.pages[0])
    size = max(min(TILE, ceil_div(rows, worker.threads)), 1)
    blocks = ceil_div(rows, size)
    while take_job(worker, op.kv_heads * blocks):
        kv_head, block = divmod(worker.job, blocks)
        first, end = block * size, min((block + 1) * size, rows)
        pages = op.pages + kv_head * op.head_stride
        _fetch_rows(op, pages, kv_head, first, end)
        for row in range(first, end):
            if op.slots[row] == NO_SLOT:
                continue
            tile, token = divmod(op.slots[row], TILE)
            keys = pages + tile * 2 * TILE * dim
            prepare_head(op, row, op.kv_heads * op.group + kv_head, op.key_gain, head)
            for at in range(0, dim, LANES):
                store(narrow + at, load(head + at))
            words, key_words = pointer_to(narrow, np.int32(0)), pointer_to(keys, np.int32(0))
            for line in range(dim // steps):
                key_words[line * TILE + token] = words[line]

            x = op.qkv + (
                row * op.qkv_stride + (op.kv_heads * (op.group + 1) + kv_head) * op.head_dim
            )
            values = keys + (TILE * dim + token // steps * LANES * steps + token % steps)
            for at in range(0, dim, LANES):
                store(narrow + at, first_lanes(op.head_dim - at, load(x + at), splat(0.0)))
                for lane in range(LANES):
                    values[at * TILE + lane * steps] = narrow[at + lane]


@inlined
def _fetch_rows(op: Attention, pages: Pointer, kv_head: int, first: int, end: int) -> None:
    """Their keys and values, and the tiles that those go to, so that the misses overlap."""
    size = TILE * op.padded_dim
    for row in range(first, end):
        for head in (op.kv_heads * op.group + kv_head, op.kv_heads * (op.group + 1) + kv_head):
            fetch(op.qkv + (row * op.qkv_stride + head * op.head_dim), op.head_dim)
        tile = op.slots[row] // TILE
        if tile >= 0 and (row == first or tile != op.slots[row - 1] // TILE):
            fetch_to_write(pages + tile * 2 * size, 2 * size)
