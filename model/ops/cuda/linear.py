"""The matrix product, with its bias, activation, gate and residual sum.

One program owns a tile of the output and walks the whole depth in ascending order: depth is never
split. Tiles vary with the batch, but only those are used that give the same bits on this card.
A quantised weight takes the same path, with rows that are first made int8, and sums in int32.

For experts, each row tile is made of one expert's picks, and is multiplied by that one's weights.
"""

import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvlens.model.ops.cuda.card import Card
from kvlens.model.ops.cuda.jit import (
    Block,
    Pointer,
    Scalar,
    ceil_div,
    kernel,
    launch,
    power_of_two,
    subroutine,
)
from kvlens.model.ops.cuda.quantize import Quantizer
from kvlens.model.ops.interface import Matrix
from kvlens.model.spec import Activation, ClampedGate

log = logging.getLogger(__name__)

SILU, GELU, GELU_TANH, RELU = (
    tl.constexpr(int(kind))
    for kind in (Activation.SILU, Activation.GELU, Activation.GELU_TANH, Activation.RELU)
)
BAND = tl.constexpr(8)  # row tiles that go past the same weights together, while those are in L2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int  # loads in flight, if shared memory holds that many


class Routes(NamedTuple):
    """Which rows of the output each expert makes."""

    counts: Tensor  # [expert]
    picks: Tensor  # [expert, index below its count]


# By bytes of an operand; largest first. The first of each is the one that the others must equal.
TILES = {
    2: (
        Tile(128, 128, 64, 8, 4),
        Tile(128, 256, 64, 8, 4),
        Tile(128, 64, 64, 4, 6),
        Tile(64, 128, 64, 4, 6),
        Tile(64, 64, 128, 4, 5),
        Tile(64, 32, 128, 4, 6),
        Tile(32, 64, 128, 4, 5),
        Tile(32, 32, 256, 4, 5),
        Tile(16, 64, 128, 4, 5),
        Tile(16, 32, 256, 4, 5),
        Tile(16, 16, 256, 2, 5),
    ),
    4: (Tile(64, 64, 32, 4, 3), Tile(16, 32, 32, 4, 4)),
}
TILES[1] = tuple(tile._replace(depth=2 * tile.depth) for tile in TILES[2])


@subroutine
def sigmoid_weighted(x: Block, by: Block) -> Block:
    """x * sigmoid(by)"""
    return x / (1.0 + tl.exp(-tl.maximum(by, -80.0)))


@subroutine
def _activate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    if ACTIVATION == SILU:
        x = sigmoid_weighted(x, x)
    elif ACTIVATION == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        x = sigmoid_weighted(x, 1.5957691216 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == GELU:
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067812))
    elif ACTIVATION == RELU:
        x = tl.maximum(x, 0.0)
    return x


@subroutine
def _expert_of(
    row_tile: Scalar, counts: Pointer, experts: Scalar, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """A tile's expert, its place among that one's tiles, and that one's count: 0 if it is spare."""
    expert = tl.arange(0, EXPERTS)
    count = tl.load(counts + expert, expert < experts, 0)
    tiles = tl.cdiv(count, ROWS)
    index = row_tile - (tl.cumsum(tiles, 0) - tiles)
    mine = ((index >= 0) & (index < tiles)).to(tl.int32)
    return tl.sum(mine * expert), tl.sum(mine * index), tl.sum(mine * count)


@kernel
def linear(
    x: Pointer,
    x_stride: Scalar,
    weight: Pointer,  # [expert or head if any, outputs, inputs]; gates and their values alternate
    row_scales: Pointer,  # both are None unless x and the weight are int8
    output_scales: Pointer,
    bias: Pointer,
    scale: Scalar,
    alpha: Scalar,  # None unless the gate is a ClampedGate
    limit: Scalar,
    out: Pointer,
    out_stride: Scalar,
    rows: Scalar,
    row_tiles: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    counts: Pointer,  # None unless there are experts
    picks: Pointer,  # [expert, max_rows]
    max_rows: Scalar,
    experts: Scalar,
    EXPERTS: tl.constexpr,  # a power of two that holds `experts`
    BY_HEAD: tl.constexpr,  # each head has a weight, and a run of columns in x and in out
    REPEATS: tl.constexpr,  # consecutive picks that read one row of x
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    RAGGED: tl.constexpr,  # whether `inputs` ends inside a tile
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    band_tiles = BAND * tl.cdiv(outputs, COLUMNS)
    first, within = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(row_tiles - first, BAND)
    row_tile = first + within % height
    if counts is not None:
        expert, row_tile, rows = _expert_of(row_tile, counts, experts, EXPERTS, ROWS)
        if rows == 0:
            return
        picks += expert * max_rows
        weight += expert.to(tl.int64) * outputs * inputs
        if bias is not None:
            bias += expert * outputs
        if output_scales is not None:
            output_scales += expert * outputs
    if BY_HEAD:
        head = tl.program_id(1).to(tl.int64)
        x, weight, out = x + head * inputs, weight + head * outputs * inputs, out + head * outputs
    index = row_tile * ROWS + tl.arange(0, ROWS)
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)
    step = tl.arange(0, DEPTH)

    # Past the edge, the last row or column is read again and its result dropped.
    row, last_column = tl.minimum(index, rows - 1), tl.minimum(column, outputs - 1)
    if counts is not None:
        row = tl.load(picks + row)
    xs = x + (row // REPEATS).to(tl.int64)[:, None] * x_stride + step[None, :]
    weights = weight + last_column.to(tl.int64)[None, :] * inputs + step[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32 if row_scales is None else tl.int32)
    for at in range(0, inputs, DEPTH):
        if RAGGED:
            left = tl.load(xs, (step < inputs - at)[None, :], 0)
            right = tl.load(weights, (step < inputs - at)[:, None], 0)
        else:
            left, right = tl.load(xs), tl.load(weights)
        sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)
        xs += DEPTH
        weights += DEPTH

    if row_scales is not None:
        sums = sums.to(tl.float32) * tl.load(row_scales + row // REPEATS)[:, None]
        sums *= tl.load(output_scales + last_column)[None, :]
    if bias is not None:
        sums += tl.load(bias + last_column)[None, :]
    if GATED:
        gate, value = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        if limit is not None:
            gate = tl.minimum(gate, limit)
            gate = sigmoid_weighted(gate, alpha * gate)
            value = tl.minimum(tl.maximum(value, -limit), limit) + 1.0
        result = _activate(gate, ACTIVATION) * value
        target = within // height * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        inside = (index < rows)[:, None] & (target < outputs // 2)[None, :]
    else:
        result, target = _activate(sums, ACTIVATION), column
        inside = (index < rows)[:, None] & (target < outputs)[None, :]
    result *= scale
    cells = out + row.to(tl.int64)[:, None] * out_stride + target[None, :]
    if ACCUMULATE:
        result += tl.load(cells, inside)
    tl.store(cells, result, inside)


def arrange(outputs: Tensor, gated: bool) -> Tensor:
    """If gated, put each gate of the first half before its value of the second."""
    return torch.stack(outputs.chunk(2), 1).flatten(0, 1) if gated else outputs


class Products:
    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self._card, self.dtype, self._quantizer = card, dtype, Quantizer(card.place)
        # By a weight's dtype. Sums of integers are the same in any tile.
        self.tiles = {dtype: self._exact_tiles(), torch.int8: self._fitting(TILES[1], torch.int8)}
        self._choose = cache(self._best_tile)

    def run(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        activation: Activation | ClampedGate = Activation.NONE,
        accumulate: bool = False,
        tile: Tile | None = None,
        routes: Routes | None = None,
        heads: int = 1,
    ) -> None:
        """With `routes`, `out` has a row for each pick, and `x` one for each pick or each row."""
        rows, (outputs, inputs) = len(out), matrix.data.shape[-2:]
        counts, picks = routes or (None, None)
        experts, max_rows = routes.picks.shape if routes else (1, 1)
        busy = min(experts, rows)
        tile = tile or self._choose(matrix.data.dtype, rows, outputs, busy, heads)
        row_tiles = busy + (rows - busy) // tile.rows  # each expert's last may be partly empty
        alpha = limit = None
        if isinstance(activation, ClampedGate):
            alpha, limit = float(activation.alpha), float(activation.limit)
            activation = Activation.NONE
        row_scales = None
        if matrix.output_scales is not None:
            x, row_scales = self._quantizer.run(x, matrix)
        launch(
            linear,
            (row_tiles * ceil_div(outputs, tile.columns), heads),
            *(x, x.stride(0), matrix.data, row_scales, matrix.output_scales),
            *(matrix.bias, float(matrix.scale), alpha, limit),
            *(out, out.stride(0), rows, row_tiles, outputs, inputs),
            *(counts, picks, max_rows, experts),
            EXPERTS=power_of_two(experts),
            BY_HEAD=heads > 1,
            REPEATS=rows // len(x),
            ACTIVATION=int(activation),
            GATED=matrix.gated,
            ACCUMULATE=accumulate,
            RAGGED=inputs % tile.depth != 0,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=min(tile.stages, self._stages_that_fit(tile, x.dtype)),
        )

    def _best_tile(
        self, dtype: torch.dtype, rows: int, outputs: int, experts: int, heads: int
    ) -> Tile:
        """The one whose busiest processor loads least: a tile loads `rows + columns` a step."""
        each = ceil_div(rows, experts)

        def cost(tile: Tile) -> int:
            programs = experts * ceil_div(each, tile.rows) * ceil_div(outputs, tile.columns)
            return ceil_div(heads * programs, self._card.processors) * (tile.rows + tile.columns)

        return min(self.tiles[dtype], key=cost)

    def _stages_that_fit(self, tile: Tile, dtype: torch.dtype) -> int:
        stage_bytes = (tile.rows + tile.columns) * tile.depth * dtype.itemsize
        return self._card.shared_bytes // stage_bytes

    def _fitting(self, tiles: Sequence[Tile], dtype: torch.dtype) -> list[Tile]:
        return [tile for tile in tiles if self._stages_that_fit(tile, dtype) >= 3]

    def _exact_tiles(self) -> list[Tile]:
        """Small tiles use other instructions than large ones, which need not round alike."""
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(2, 128, 1024, generator=generator) ** 3  # of many magnitudes
        x, weight = values.to(self._card.place, self.dtype)

        def product(tile: Tile) -> Tensor:
            out: Tensor = x.new_empty(len(x), len(weight), dtype=torch.float32)
            self.run(x, Matrix(weight, None, False), out, tile=tile)
            return out

        first, *others = TILES[self.dtype.itemsize]
        exact, wanted = [first], product(first)
        for tile in self._fitting(others, self.dtype):
            if product(tile).equal(wanted):
                exact.append(tile)
            else:
                log.warning("Products will not use %s: it rounds differently on this card", tile)
        return exact
