"""Experts: each row chooses some, the rows are grouped by expert, and the results are summed.

A *pick* is one choice of one row, numbered `row * chosen + rank`. Each has its own row of scratch,
so no two programs write the same cell, and a row's terms are summed by rank whatever the grouping.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from kvlens.model.batch import Batch
from kvlens.model.ops.cuda.jit import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    ceil_div,
    kernel,
    launch,
    power_of_two,
    subroutine,
)
from kvlens.model.ops.cuda.linear import Products, Routes
from kvlens.model.ops.interface import ExpertWeights

UNCHOSEN = tl.constexpr(-1)
ROUTED_ROWS, GROUPED_ROWS, SUMMED_COLUMNS = 16, 1024, 1024  # that a program takes at a time


@subroutine
def _best(logits: Block, expert: Block, free: Block) -> Block:
    """Of each row's free experts, the first with the highest logit."""
    highest = tl.max(tl.where(free, logits, -INFINITY), 1, keep_dims=True)
    return tl.min(tl.where(free & (logits == highest), expert, expert.shape[1]), 1, keep_dims=True)


@kernel
def route(
    logits: Pointer,
    logits_stride: Scalar,
    rows: Scalar,
    owners: Pointer,
    ends: Pointer,
    ranks: Pointer,  # out: [expert, row], or UNCHOSEN
    max_rows: Scalar,
    weights: Pointer,  # out: [pick]
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, PADDED_EXPERTS)[None, :]
    inside = (row < rows) & (expert < EXPERTS)
    x = tl.load(
        logits + tl.minimum(row, rows - 1) * logits_stride + expert, expert < EXPERTS, -INFINITY
    )
    x = tl.where(x > -INFINITY, x, -INFINITY)  # a NaN would equal nothing below
    rank = tl.full((ROWS, PADDED_EXPERTS), UNCHOSEN, tl.int32)
    allowed = tl.full((ROWS, PADDED_EXPERTS), GROUPS == CHOSEN_GROUPS, tl.int1)
    if CHOSEN_GROUPS < GROUPS:
        for _ in range(CHOSEN_GROUPS):
            best = _best(x, expert, ~allowed)
            allowed |= expert // (EXPERTS // GROUPS) == best // (EXPERTS // GROUPS)
    for turn in range(CHOSEN):
        rank = tl.where(expert == _best(x, expert, allowed & (rank == UNCHOSEN)), turn, rank)
    shares = tl.exp(x - tl.max(x, 1, keep_dims=True))
    if RENORMALIZE:
        shares = tl.where(rank == UNCHOSEN, 0.0, shares)
    shares /= tl.sum(shares, 1, keep_dims=True)
    tl.store(weights + row * CHOSEN + rank, shares, inside & (rank != UNCHOSEN))
    # A padding row chooses none, or it would have more experts' weights read.
    padding = row >= tl.load(ends + tl.load(owners + row, row < rows, 0))
    tl.store(ranks + expert * max_rows + row, tl.where(padding, UNCHOSEN, rank), inside)


@kernel
def group_picks(
    ranks: Pointer,
    picks: Pointer,  # out: [expert, index], in the order of their rows
    max_rows: Scalar,
    rows: Scalar,
    counts: Pointer,  # out: [expert]
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for at in range(0, rows, ROWS):
        row = at + tl.arange(0, ROWS)
        rank = tl.load(ranks + expert * max_rows + row, row < rows, UNCHOSEN)
        chose = (rank != UNCHOSEN).to(tl.int32)
        index = count + tl.cumsum(chose, 0) - chose
        tl.store(picks + expert * max_rows + index, row * CHOSEN + rank, rank != UNCHOSEN)
        count += tl.sum(chose)
    tl.store(counts + expert, count)


@kernel
def sum_picks(
    terms: Pointer,  # [pick, width]
    terms_stride: Scalar,
    weights: Pointer,
    out: Pointer,
    out_stride: Scalar,
    width: Scalar,
    CHOSEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A padding row sums whatever its picks hold, and nothing reads the result."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        pick = row * CHOSEN + rank
        term = tl.load(terms + pick * terms_stride + column, column < width)
        total += tl.load(weights + pick) * term
    cells = out + row * out_stride + column
    tl.store(cells, tl.load(cells, column < width) + total, column < width)


class Experts:
    """Launches the kernels, with scratch that stays in place for as long as graphs use it."""

    def __init__(
        self,
        products: Products,
        buffer: Callable[[int, int, torch.dtype], Tensor],
        batch: Batch,
        shape: tuple[int, int, int],  # of the `down` weights
        chosen: int,
    ) -> None:
        self._products, self._batch = products, batch
        (count, width, inner), picks = shape, batch.max_rows * chosen
        self._inner = buffer(picks, inner, products.dtype)
        self._terms = buffer(picks, width, torch.float32)
        self._weights = self._terms.new_zeros(picks)
        integers = partial(self._terms.new_zeros, dtype=torch.int32)
        self._ranks = integers((count, batch.max_rows))
        self._routes = Routes(integers((count,)), integers((count, batch.max_rows)))

    def run(self, x: Tensor, logits: Tensor, experts: ExpertWeights, out: Tensor) -> None:
        batch, spec, routes, (rows, width) = self._batch, experts.spec, self._routes, out.shape
        launch(
            route,
            (ceil_div(rows, ROUTED_ROWS),),
            *(logits, logits.stride(0), rows, batch.owners, batch.ends),
            *(self._ranks, batch.max_rows, self._weights),
            EXPERTS=spec.count,
            PADDED_EXPERTS=power_of_two(spec.count),
            CHOSEN=spec.chosen,
            GROUPS=spec.groups,
            CHOSEN_GROUPS=spec.chosen_groups,
            RENORMALIZE=spec.renormalize,
            ROWS=ROUTED_ROWS,
        )
        launch(
            group_picks,
            (spec.count,),
            *(self._ranks, routes.picks, batch.max_rows, rows, routes.counts),
            CHOSEN=spec.chosen,
            ROWS=GROUPED_ROWS,
        )
        inner, terms = (scratch[: rows * spec.chosen] for scratch in (self._inner, self._terms))
        self._products.run(x, experts.up, inner, spec.activation, routes=routes)
        self._products.run(inner, experts.down, terms, routes=routes)
        launch(
            sum_picks,
            (rows, ceil_div(width, SUMMED_COLUMNS)),
            *(terms, terms.stride(0), self._weights, out, out.stride(0), width),
            CHOSEN=spec.chosen,
            COLUMNS=SUMMED_COLUMNS,
        )
