"""`Ops` for one rank: a device's own, with collectives wherever a result needs the other ranks."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvlens.model.batch import Batch
from kvlens.model.ops.interface import ExpertWeights, Heads, Matrix, Norm, Ops
from kvlens.model.parallel.group import Group, by_rank
from kvlens.model.spec import Activation


@dataclass(frozen=True)
class Term(Matrix):
    """Its product is summed over the ranks."""

    joins_experts: bool = False


@dataclass(frozen=True, kw_only=True)
class Vocabulary(Matrix):
    """The rows of this rank's `count` tokens, then one of zeros for all the others."""

    count: int
    rows: Tensor  # [token]


@dataclass(frozen=True)
class SpreadNorm(Norm):
    """Over the columns of these ranks, side by side."""

    ranks: range


class ShardOps:
    """Every rank has the whole residual stream, with the same bits. Only rank 0 gets logits.

    `context` has the ranks among which this one's keys and values are spread.
    """

    def __init__(self, ops: Ops, group: Group, context: Group, max_rows: int) -> None:
        self._ops, self.group, self._context = ops, group, context
        self._buffer = cache(lambda _, rows, width, dtype: ops.buffer(rows, width, dtype))
        self._max_rows = max_rows
        self._token_rows = torch.zeros(max_rows, dtype=torch.int64, device=ops.device.place)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, accumulate: bool = False) -> None:
        if not isinstance(table, Vocabulary):
            return self._ops.embed(ids, table, out, accumulate)
        own, term = self._token_rows[: len(ids)], self._term(out)

        def look_up(rows: int) -> None:
            torch.index_select(table.rows, 0, ids[:rows], out=own[:rows])

        self._ops.call(look_up, len(ids))
        self._ops.embed(own, table, term)
        return self._sum(term, out, accumulate)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        activation: Activation = Activation.NONE,
        accumulate: bool = False,
    ) -> None:
        if isinstance(matrix, Term):
            self._ops.linear(x, matrix, term := self._term(out), accumulate=matrix.joins_experts)
            self._sum(term, out, accumulate)
        elif isinstance(matrix, Vocabulary):
            self._logits(x, matrix, out)
        else:
            self._ops.linear(x, matrix, out, activation, accumulate)

    def mix_experts(
        self, x: Tensor, logits: Tensor, experts: ExpertWeights, batch: Batch, out: Tensor, /
    ) -> None:
        term = self._term(out)

        def clear(rows: int) -> None:
            term[:rows].zero_()

        self._ops.call(clear, len(x))
        self._ops.mix_experts(x, logits, experts, batch, term)
        if not experts.spec.shared:  # or that comes next, and one sum serves both
            self._sum(term, out, accumulate=True)

    def norm(self, x: Tensor, norm: Norm, out: Tensor, /, accumulate: bool = False) -> None:
        if not isinstance(norm, SpreadNorm):
            return self._ops.norm(x, norm, out, accumulate)
        ranks, width = norm.ranks, len(norm.gain)
        whole = self._scratch("spread", len(x), width)
        normed = self._scratch("spread normed", len(x), width, out.dtype)

        def join(rows: int) -> None:
            parts = self.group.share(x[:rows])[ranks.start : ranks.stop]
            by_rank(whole[:rows], len(ranks)).copy_(parts)

        def keep_own(rows: int) -> None:
            out[:rows] = by_rank(normed[:rows], len(ranks))[ranks.index(self.group.rank)]

        self._ops.call(join, len(x))
        self._ops.norm(whole, norm, normed)
        return self._ops.call(keep_own, len(x))

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, plan: Any, out: Tensor, /) -> None:
        spec, ranks, count = heads.spec, self._context.size, len(qkv)
        if ranks == 1:
            return self._ops.attend(qkv, heads, pages, plan, out)
        # Over this rank's keys, for every head; then over each rank's keys, for this rank's heads.
        width = spec.heads * (spec.value_dim + 1)
        attended = self._scratch("attended", count, width)
        room = self._buffer("parts", ranks * self._max_rows, width // ranks, torch.float32)
        parts = torch.unflatten(room, 0, (ranks, -1))[:, :count]

        def exchange(rows: int) -> None:
            parts[:, :rows] = self._context.exchange(by_rank(attended[:rows], ranks))

        self._ops.attend(qkv, heads, pages, plan, attended)
        self._ops.call(exchange, count)
        return self._ops.merge_attention(parts, spec.value_dim, out)

    def _logits(self, x: Tensor, table: Vocabulary, out: Tensor) -> None:
        """The output layer is never recorded."""
        own = self._buffer("logits", self._ops.logit_rows, table.count + 1, torch.float32)[: len(x)]
        self._ops.linear(x, table, own)
        if (parts := self.group.gather(own[:, :-1])) is not None:
            for columns, part in zip(torch.split(out, table.count, 1), parts, strict=False):
                columns.copy_(part[:, : columns.shape[1]])

    def _sum(self, term: Tensor, out: Tensor, accumulate: bool) -> None:
        self._ops.call(lambda rows: self.group.sum(term[:rows], out[:rows], accumulate), len(out))

    def _term(self, like: Tensor) -> Tensor:
        return self._scratch("term", *like.shape)

    def _scratch(
        self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        return self._buffer(name, self._max_rows, width, dtype)[:rows]
