"""Loads one rank's part of the weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from kvlens.model.checkpoint import Checkpoint
from kvlens.model.loader import Loader
from kvlens.model.ops.interface import Matrix, Norm, Weight
from kvlens.model.parallel.ops import ShardOps, SpreadNorm, Term, Vocabulary
from kvlens.model.parallel.shard import Cut, SpreadMambaSpec, TermSpec, VocabularySpec
from kvlens.model.spec import ExpertsSpec, LinearSpec, MambaSpec, ModelSpec


class CutCheckpoint:
    """A checkpoint's weights are mapped into memory, so what is cut away is never read."""

    def __init__(self, whole: Checkpoint, cuts: dict[str, list[Cut]]) -> None:
        self._whole, self._cuts, self.identity = whole, cuts, whole.identity

    def read(self, name: str, *shape: int) -> Tensor:
        # A weight that is read twice may be cut in two ways, which differ in size.
        for dim, size, runs in self._cuts.get(name, ()):
            if shape[dim] == sum(map(len, runs)):
                stored = [*shape]
                stored[dim] = size
                weight = self._whole.read(name, *stored)
                kept = [weight.narrow(dim, run.start, len(run)) for run in runs]
                return torch.cat(kept, dim) if len(kept) > 1 else kept[0]
        return self._whole.read(name, *shape)

    def has(self, name: str) -> bool:
        return self._whole.has(name)


class ShardLoader(Loader):
    """Marks the weights whose results need the other ranks, so that `ShardOps` knows them."""

    ops: ShardOps

    def experts(self, experts: ExpertsSpec, spec: LinearSpec, gated: bool) -> Matrix:
        return _marked(super().experts(experts, spec, gated), spec)

    def group_norms(self, spec: MambaSpec) -> list[Norm]:
        if not isinstance(spec, SpreadMambaSpec):
            return super().group_norms(spec)
        gain = self.vector(f"{spec.name}.norm.weight", spec.inner * len(spec.group_ranks))
        return [SpreadNorm(gain, None, spec.eps, spec.group_ranks)]

    def _matrix(
        self, spec: LinearSpec, prepare: Callable[[Tensor], Weight], gated: bool = False
    ) -> Matrix:
        if isinstance(spec, VocabularySpec):
            return self._vocabulary(spec, prepare)
        return _marked(super()._matrix(spec, prepare, gated), spec)

    def _vocabulary(self, spec: VocabularySpec, prepare: Callable[[Tensor], Weight]) -> Vocabulary:
        group, (whole, _) = self.ops.group, self.unpacked(spec)
        count = -(-spec.outputs // group.size)
        first = count * group.rank
        own = whole[first : first + count]
        padded = torch.nn.functional.pad(own, (0, 0, 0, count + 1 - len(own)))
        rows = torch.full((spec.outputs,), count)
        rows[first : first + count] = torch.arange(len(own))
        matrix = replace(self.ops.matrix(prepare(padded), None), scale=spec.scale)
        return Vocabulary(**vars(matrix), count=count, rows=rows.to(matrix.data.device))


class WholeEnds:
    """A cut model as a draft head sees it. Each end is loaded again, whole, if it is borrowed."""

    def __init__(self, spec: ModelSpec, load: Loader, max_tokens: int) -> None:
        self.spec, self.ops, self.max_tokens, self.load = spec, load.ops, max_tokens, load

    @cached_property
    def embedding(self) -> Matrix:
        return self.load.unquantized(self.spec.embedding)

    @property
    def head(self) -> Matrix:
        return self.embedding if self.load.ties(self.spec) else self.load.output_layer(self.spec)


def _marked(matrix: Matrix, spec: LinearSpec) -> Matrix:
    if isinstance(spec, TermSpec):
        return Term(**vars(matrix), joins_experts=spec.joins_experts)
    return matrix
