"""Launches the attention kernels: their tile sizes, lanes and scratch."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvlens.model.batch import Batch, Table
from kvlens.model.ops.cuda.attention import SPLIT, TILE_FIELDS, attend, fold_splits, merge_shards
from kvlens.model.ops.cuda.card import Card
from kvlens.model.ops.cuda.jit import (
    DOT_MIN,
    aligned,
    ceil_div,
    launch,
    power_of_two,
)
from kvlens.model.ops.cuda.pages import prepare_heads, prepare_latent_heads
from kvlens.model.ops.cuda.tiles import count_common, plan_tiles
from kvlens.model.ops.interface import Heads
from kvlens.model.spec import AttentionSpec

PROGRAMS_PER_PROCESSOR = 2  # of `attend`, at one time
PROGRAM_HEADS, FOLDED_HEADS = 8, 4  # in one program of `prepare_heads`, and of those that fold
PART_BYTES = 2 << 30  # the most scratch that lanes may have for their splits
MOST_RUNS = 16  # that there are joint tiles for; a spare tile costs a program that does nothing


class Plan(NamedTuple):
    attention: "Attention"
    table: Table
    tiles: Tensor  # [tile, TILE_FIELDS]
    own_tiles: int  # the rest are joint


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
        most_tiles = self._own_tiles(batch.max_rows) + self._joint_tiles(batch.max_rows)
        self._tiles = cache(lambda _: zeros(most_tiles, TILE_FIELDS.value, dtype=torch.int32))
        self._common, self._none_common = zeros(2, aligned(batch.max_chunks), dtype=torch.int32)
        parts = max(self._shared_rows * self._splits, batch.max_rows) * heads
        self._part_sums, self._part_weights = zeros(parts, values), zeros(parts, 2) + 1

    def plan(self, rows: int, spec: AttentionSpec, table: Table) -> Plan:
        batch, chunks = self._batch, min(rows, self._batch.max_chunks)
        own, joint = self._own_tiles(rows), 0 if spec.window else self._joint_tiles(rows)
        tiles, common = self._tiles(table.pages)[: own + joint], self._none_common
        shape = {"GROUP": self._group, "QUERIES": self._tuning["QUERIES"]}
        if joint:
            common = self._common
            launch(
                count_common,
                (chunks - 1,),
                *(table.pages, table.pages.stride(0), batch.starts, batch.ends),
                *(batch.positions, common),
                RANK=spec.shard.rank,
                RANKS=spec.shard.ranks,
                PAGE_TOKENS=batch.layout.page_tokens,
                **shape,
            )
        arguments = batch.starts, batch.ends, common, chunks, tiles, own
        launch(plan_tiles, (len(tiles),), *arguments, CHUNKS=power_of_two(len(common)), **shape)
        return Plan(self, table, tiles, own)

    def run(self, qkv: Tensor, heads: Heads, pages: Tensor, plan: Plan, out: Tensor) -> None:
        batch, spec, table, rows = self._batch, heads.spec, plan.table, len(qkv)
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
        # With one lane, own tiles start from what joint ones have folded, and so come after them.
        own, joint = plan.tiles.tensor_split([plan.own_tiles])
        for tiles in filter(len, [plan.tiles] if lanes > 1 else [joint, own]):
            launch(
                attend,
                (spec.kv_heads, len(tiles), lanes),
                *(self._queries, pages, pages.stride(0), table.pages, table.pages.stride(0)),
                *(batch.positions, tiles, spec.scale, sinks, *parts, lanes),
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

    def _own_tiles(self, rows: int) -> int:
        """Each chunk leaves at most one tile partly empty."""
        chunks = min(rows, len(self._batch.starts))
        return chunks + (rows * self._group - chunks) // self._tuning["QUERIES"]

    def _joint_tiles(self, rows: int) -> int:
        """Enough for two rows of each sequence. Chunks that come too late go without."""
        most, queries = self._batch.max_chunks, self._tuning["QUERIES"]
        runs = min(rows // 2, most // 2, MOST_RUNS)
        if not runs or self._group >= queries:
            return 0
        return runs + (min(rows, 2 * most) * self._group - 1) // queries
