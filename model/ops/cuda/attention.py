"""Causal attention over pages, for any mix of prefill, hit and decode rows.

A *query* is a (row, member of a KV head's group), and a *tile* is up to QUERIES consecutive ones of
a chunk. Keys are taken in splits that start at multiples of SPLIT. Each split's softmax starts
afresh, and the splits are folded in order. In a large batch one program does that for a tile. In
a small one, *lanes* of programs share out the splits and a second kernel folds them. The compiled
code for a split is the same in both, and so is the order of every sum.

A tile skips the keys before its first row's window. Keys that a row does not see change none of
its bits, so neither do its neighbours in the tile.

A shard numbers only the keys that it keeps, so its splits depend on positions alone too.
"""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from kvlens.model.batch import Batch, Table
from kvlens.model.ops.cuda.card import Card
from kvlens.model.ops.cuda.jit import (
    DOT_MIN,
    INFINITY,
    LOG2_E,
    Block,
    Pointer,
    Scalar,
    ceil_div,
    kernel,
    launch,
    power_of_two,
    subroutine,
)
from kvlens.model.ops.cuda.pages import prepare_heads, prepare_latent_heads
from kvlens.model.ops.interface import Heads

SPLIT = tl.constexpr(256)
FLOOR = tl.constexpr(-1e30)  # a peak before any key; finite, so that differences are never NaN
PROGRAMS_PER_PROCESSOR = 2  # of `attend`, at one time
PROGRAM_HEADS, FOLDED_HEADS = 8, 4  # in one program of `prepare_heads`, and of those that fold
PART_BYTES = 2 << 30  # the most scratch that lanes may have for their splits


@kernel
def plan_tiles(
    starts: Pointer,
    ends: Pointer,
    chunks: Scalar,
    tiles: Pointer,  # out: [tile][chunk, first query, end of queries]; spare tiles are empty
    GROUP: tl.constexpr,
    CHUNKS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    tile, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    first = tl.load(starts + chunk, chunk < chunks, 0).to(tl.int32) * GROUP
    end = tl.load(ends + chunk, chunk < chunks, 0).to(tl.int32) * GROUP
    counts = tl.cdiv(end - first, QUERIES)
    index = tile - (tl.cumsum(counts, 0) - counts)  # of this tile among each chunk's
    mine = (index >= 0) & (index < counts)
    first += index * QUERIES
    tl.store(tiles + 3 * tile, tl.sum(tl.where(mine, chunk, 0)))
    tl.store(tiles + 3 * tile + 1, tl.sum(tl.where(mine, first, 0)))
    tl.store(tiles + 3 * tile + 2, tl.sum(tl.where(mine, tl.minimum(first + QUERIES, end), 0)))


@subroutine
def _seen_keys(
    position: Block,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tuple[Block, Block]:
    """The first key that a position sees, and the one after its last."""
    position = position.to(tl.int32)
    first, end = tl.zeros_like(position) + FIRST_KEY, position + 1
    if WINDOW is not None:
        first = tl.maximum(first, end - WINDOW)
    if RANKS > 1:
        first, end = (first + (RANKS - 1 - RANK)) // RANKS, (end + (RANKS - 1 - RANK)) // RANKS
    return first, end


@subroutine
def _before_keys(sinks: Pointer, head: Block, live: Block) -> tuple[Block, Block]:
    """The peak and total that splits are folded into. A sink is a key with no value."""
    peak, total = tl.full(head.shape, FLOOR, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head, live, 0.0) * LOG2_E, total + 1.0
    return peak, total


@subroutine
def _finish(
    rows: Pointer,
    head: Block,
    live: Block,
    peak: Block,
    total: Block,
    sums: Block,
    VALUES: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    """Store each mean, which is zeros if no key was seen; and if partial, its log-sum-exp."""
    starts, entry = rows + head * (VALUES + PARTIAL), tl.arange(0, sums.shape[1])[None, :]
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(starts[:, None] + entry, sums / divisor[:, None], live[:, None] & (entry < VALUES))
    if PARTIAL:
        tl.store(starts + VALUES, tl.where(total == 0, -INFINITY, peak + tl.log2(divisor)), live)


@subroutine
def _fold(
    peak: Block, total: Block, sums: Block, more_peak: Block, more_total: Block, more_sums: Block
) -> tuple[Block, Block, Block]:
    """Join the next split's softmax to that of the ones before. An empty split changes no bit."""
    highest = tl.maximum(peak, more_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(more_peak - highest)
    sums = tl.fma(sums, old[:, None], more_sums * new[:, None])
    return highest, tl.fma(total, old, more_total * new), sums


@kernel
def attend(
    queries: Pointer,  # [row, query head, DIM]
    pages: Pointer,
    head_stride: Scalar,
    tables: Pointer,
    table_stride: Scalar,
    positions: Pointer,
    tiles: Pointer,
    scale: Scalar,
    sinks: Pointer,  # [query head], or None
    part_sums: Pointer,  # [row, query head, split, VALUES]
    part_weights: Pointer,  # [row, query head, split, (peak, total)]
    splits: Scalar,
    lanes: Scalar,
    out: Pointer,
    out_stride: Scalar,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,  # less than DIM for a latent, which is the start of its key
    PADDED_VALUES: tl.constexpr,
    PADDED_REST: tl.constexpr,  # holds DIM - VALUES
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # The last tiles of a chunk have most keys, so they start first.
    tile = tiles + 3 * (tl.num_programs(1) - 1 - tl.program_id(1))
    kv_head, lane = tl.program_id(0), tl.program_id(2)
    first, end = tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return
    query, entry = first + tl.arange(0, QUERIES), tl.arange(0, PADDED_VALUES)[None, :]
    live = query < end
    row, head = (query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    inside = live[:, None] & (entry < VALUES)
    queries += (row * HEADS + head)[:, None] * DIM
    q = tl.load(queries + entry, inside, 0.0)
    if VALUES < DIM:  # in two parts, since a block's width is a power of two
        rest = VALUES + tl.arange(0, PADDED_REST)[None, :]
        q_rest = tl.load(queries + rest, live[:, None] & (rest < DIM), 0.0)
    position = tl.load(positions + row, live, 0)
    first_seen, end_seen = _seen_keys(position, WINDOW, FIRST_KEY, RANK, RANKS)
    begin = _seen_keys(tl.load(positions + first // GROUP), WINDOW, FIRST_KEY, RANK, RANKS)[0]
    length = tl.max(end_seen)
    table = tables + tl.load(tile) * table_stride
    pages += kv_head.to(tl.int64) * head_stride

    peak, total = _before_keys(sinks, head, live)
    sums = tl.zeros((QUERIES, PADDED_VALUES), tl.float32)
    for split in range(begin // SPLIT + lane, tl.cdiv(length, SPLIT), lanes):
        new_peak, new_total = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros_like(total)
        new_sums = tl.zeros_like(sums)
        first_start = tl.maximum(split * SPLIT, begin // KEYS * KEYS)
        for start in range(first_start, tl.minimum((split + 1) * SPLIT, length), KEYS):
            # Slots that no row of the tile sees are never loaded: they may hold NaNs.
            key = start + tl.arange(0, KEYS)
            wanted, seen = key < length, key[None, :] < end_seen[:, None]
            if WINDOW is not None or FIRST_KEY > 0:
                wanted &= key >= begin
                seen &= key[None, :] >= first_seen[:, None]
            page = tl.load(table + key // PAGE_TOKENS, wanted, 0).to(tl.int64)
            slot = (page * PAGE_TOKENS + key % PAGE_TOKENS)[:, None]
            written = wanted[:, None] & (entry < VALUES)
            if VALUES < DIM:
                v = tl.load(pages + slot * DIM + entry, written, 0.0)
                k = tl.load(pages + slot * DIM + rest, wanted[:, None] & (rest < DIM), 0.0)
                scores = tl.dot(q, tl.trans(v), input_precision="ieee")
                scores = tl.dot(q_rest, tl.trans(k), scores, input_precision="ieee")
            else:
                cells = pages + slot * (2 * DIM) + entry
                k, v = tl.load(cells, written, 0.0), tl.load(cells + DIM, written, 0.0)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = tl.where(seen, scores * (scale * LOG2_E), -INFINITY)
            highest = tl.maximum(new_peak, tl.max(scores, 1))
            decay, weights = tl.exp2(new_peak - highest), tl.exp2(scores - highest[:, None])
            new_peak, new_total = highest, tl.fma(new_total, decay, tl.sum(weights, 1))
            new_sums *= decay[:, None]
            new_sums = tl.dot(weights.to(v.dtype), v, new_sums, input_precision="ieee")
        if lanes > 1:
            part = (row * HEADS + head) * splits + split
            tl.store(part_sums + part[:, None] * VALUES + entry, new_sums, inside)
            tl.store(part_weights + 2 * part, new_peak, live)
            tl.store(part_weights + 2 * part + 1, new_total, live)
        else:
            peak, total, sums = _fold(peak, total, sums, new_peak, new_total, new_sums)
    if lanes == 1:
        _finish(out + row * out_stride, head, live, peak, total, sums, VALUES, RANKS > 1)


@kernel
def fold_splits(
    part_sums: Pointer,
    part_weights: Pointer,
    splits: Scalar,
    positions: Pointer,
    sinks: Pointer,
    out: Pointer,
    out_stride: Scalar,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED_VALUES: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr,
) -> None:
    """A padding row folds whatever its first part holds, and nothing reads the result."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS)
    entry = tl.arange(0, PADDED_VALUES)[None, :]
    live = head < HEADS
    inside = live[:, None] & (entry < VALUES)
    peak, total = _before_keys(sinks, head, live)
    sums = tl.zeros((PROGRAM_HEADS, PADDED_VALUES), tl.float32)
    begin, end = _seen_keys(tl.load(positions + row), WINDOW, FIRST_KEY, RANK, RANKS)
    for split in tl.range(begin // SPLIT, tl.cdiv(end, SPLIT), num_stages=4):
        part = (row * HEADS + head) * splits + split
        new_peak = tl.load(part_weights + 2 * part, live, 0.0)
        new_total = tl.load(part_weights + 2 * part + 1, live, 1.0)
        new_sums = tl.load(part_sums + part[:, None] * VALUES + entry, inside, 0.0)
        peak, total, sums = _fold(peak, total, sums, new_peak, new_total, new_sums)
    _finish(out + row * out_stride, head, live, peak, total, sums, VALUES, RANKS > 1)


@kernel
def merge_shards(
    parts: Pointer,  # [rank][row][head][mean, log-sum-exp]
    rank_stride: Scalar,
    row_stride: Scalar,
    out: Pointer,
    out_stride: Scalar,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED_VALUES: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr,
) -> None:
    """Each shard folds in as a split would whose total is 1."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS)
    entry, live = tl.arange(0, PADDED_VALUES)[None, :], head < HEADS
    peak, total = _before_keys(None, head, live)
    sums = tl.zeros((PROGRAM_HEADS, PADDED_VALUES), tl.float32)
    part = parts + row * row_stride + head * (VALUES + 1)
    for _ in tl.static_range(RANKS):
        weight = tl.load(part + VALUES, live, 0.0)
        wanted = (live & (weight != -INFINITY))[:, None] & (entry < VALUES)
        mean = tl.load(part[:, None] + entry, wanted, 0.0)
        peak, total, sums = _fold(peak, total, sums, weight, 1.0, mean)
        part += rank_stride
    _finish(out + row * out_stride, head, live, peak, total, sums, VALUES, False)


def merge(parts: Tensor, value_dim: int, out: Tensor) -> None:
    heads = out.shape[1] // value_dim
    launch(
        merge_shards,
        (len(out), ceil_div(heads, FOLDED_HEADS)),
        *(parts, parts.stride(0), parts.stride(1), out, out.stride(0)),
        RANKS=len(parts),
        HEADS=heads,
        VALUES=value_dim,
        PADDED_VALUES=_padded(value_dim),
        PROGRAM_HEADS=FOLDED_HEADS,
    )


def _padded(dim: int) -> int:
    return max(power_of_two(dim), DOT_MIN)


class Attention:
    """Launches the kernels, with scratch that stays in place for as long as graphs use it."""

    def __init__(self, card: Card, dtype: torch.dtype, batch: Batch) -> None:
        self._batch, spec = batch, batch.layout.heads
        heads, values = spec.heads, spec.value_dim
        self._group = heads // spec.kv_heads
        self._splits = ceil_div(batch.max_tokens, spec.shard.ranks * SPLIT.value)
        # Never by the batch, since these decide the order of a row's sums.
        self._tuning = {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3}
        if values > 128:  # registers and shared memory would overflow
            self._tuning |= {"QUERIES": 32, "num_warps": 8, "num_stages": 2}
        if values > 256:
            self._tuning |= {"QUERIES": 64 // dtype.itemsize, "KEYS": 32}
        if dtype.itemsize > 2:
            self._tuning |= {"KEYS": 16, "num_warps": 8, "num_stages": 2}
        # Up to this many rows, a program for each tile and KV head would leave processors idle.
        row_programs = spec.kv_heads * max(self._group // self._tuning["QUERIES"], 1)
        idle_rows = PROGRAMS_PER_PROCESSOR * card.processors // row_programs
        self._busy_rows = min(idle_rows, batch.max_rows)
        room = PART_BYTES // (heads * self._splits * values * 4)
        self._shared_rows = min(self._busy_rows, room)
        zeros = partial(torch.zeros, device=card.place)
        self._queries = zeros(batch.max_rows, heads, spec.head_dim, dtype=dtype)
        self._tiles = zeros(self._most_tiles(batch.max_rows), 3, dtype=torch.int32)
        parts = max(self._shared_rows, 1), heads, self._splits
        self._part_sums, self._part_weights = (
            zeros(*parts, values),
            torch.ones(*parts, 2, device=card.place),
        )

    def plan(self, rows: int) -> None:
        batch, chunks = self._batch, len(self._batch.starts)
        launch(
            plan_tiles,
            (self._most_tiles(rows),),
            *(batch.starts, batch.ends, chunks, self._tiles),
            GROUP=self._group,
            CHUNKS=power_of_two(chunks),
            QUERIES=self._tuning["QUERIES"],
        )

    def run(self, qkv: Tensor, heads: Heads, pages: Tensor, table: Table, out: Tensor) -> None:
        batch, spec, rows = self._batch, heads.spec, len(qkv)
        self._prepare(qkv, heads, pages, table)
        lanes, sinks = 1, heads.sinks if spec.shard.rank == 0 else None
        if rows <= self._shared_rows:
            splits = ceil_div(spec.window or batch.max_tokens, SPLIT.value)
            lanes = min(ceil_div(2 * self._busy_rows, rows), splits, self._splits)
        parts = self._part_sums, self._part_weights, self._splits
        common = {
            "HEADS": spec.heads,
            "VALUES": spec.value_dim,
            "PADDED_VALUES": _padded(spec.value_dim),
            "WINDOW": spec.window,
            "FIRST_KEY": spec.first_key,
            "RANK": spec.shard.rank,
            "RANKS": spec.shard.ranks,
        }
        launch(
            attend,
            (spec.kv_heads, self._most_tiles(rows), lanes),
            *(self._queries, pages, pages.stride(0), table.pages, table.pages.stride(0)),
            *(batch.positions, self._tiles, spec.scale, sinks, *parts, lanes),
            *(out, out.stride(0)),
            GROUP=self._group,
            DIM=spec.head_dim,
            PADDED_REST=_padded(spec.head_dim - spec.value_dim),
            PAGE_TOKENS=batch.layout.page_tokens,
            **common,
            **self._tuning,
        )
        if lanes > 1:
            launch(
                fold_splits,
                (rows, ceil_div(spec.heads, FOLDED_HEADS)),
                *(*parts, batch.positions, sinks, out, out.stride(0)),
                PROGRAM_HEADS=FOLDED_HEADS,
                **common,
            )

    def _prepare(self, qkv: Tensor, heads: Heads, pages: Tensor, table: Table) -> None:
        spec, norm = heads.spec, heads.key_norm
        grid = len(qkv), ceil_div(spec.heads + spec.vectors * spec.kv_heads, PROGRAM_HEADS)
        gain, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
        rest = gain, eps, heads.rotary, self._batch.positions, table.slots, self._queries, pages
        shape = {"HEADS": spec.heads, "DIM": spec.head_dim, "PADDED_DIM": _padded(spec.head_dim)}
        shape["PROGRAM_HEADS"] = PROGRAM_HEADS
        if spec.latent:
            arguments = qkv, qkv.stride(0), *rest
            launch(prepare_latent_heads, grid, *arguments, LATENT=spec.value_dim, **shape)
        else:
            query_gain = heads.query_norm and heads.query_norm.gain
            plain = qkv, qkv.stride(0), query_gain, *rest, pages.stride(0)
            launch(prepare_heads, grid, *plain, KV_HEADS=spec.kv_heads, **shape)

    def _most_tiles(self, rows: int) -> int:
        """Each chunk leaves at most one tile partly empty."""
        chunks = min(rows, len(self._batch.starts))
        return chunks + (rows * self._group - chunks) // self._tuning["QUERIES"]
