"""A layer is a mixer (attention or Mamba-2) and a feed-forward (dense or experts)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvlens.model.batch import Batch
from kvlens.model.loader import Loader
from kvlens.model.ops.interface import (
    ExpertWeights,
    Heads,
    MambaWeights,
    Matrix,
    Norm,
    StatePart,
)
from kvlens.model.spec import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MambaSpec,
)

Buffers = Callable[[str, int, torch.dtype], Tensor]  # (name, width, dtype): [max_rows, width]


class Pass:
    """What the layers of one forward pass share."""

    def __init__(
        self, batch: Batch, frames: Tensor, buffers: Buffers, rows: int, width: int
    ) -> None:
        self.ops, self.batch, self.frames = batch.layout.ops, batch, frames
        self._buffers, self._rows = buffers, rows
        self._plans: dict[int, Any] = {}
        self.residual = self.scratch("residual", width)  # mixers and feed-forwards add to it

    def scratch(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """[rows, width], reused by every layer."""
        return self._buffers(name, width, dtype)[: self._rows]

    def operand(self, name: str, width: int) -> Tensor:
        return self.scratch(name, width, self.ops.operand_dtype)

    def attention_plan(self, table: int, spec: AttentionSpec) -> Any:
        if table not in self._plans:
            batch = self.batch
            plan = self.ops.plan_attention(batch, self._rows, spec, batch.tables[table])
            self._plans[table] = plan
        return self._plans[table]

    def add(self, x: Tensor, matrix: Matrix, norm: Norm | None = None) -> None:
        """residual += norm(x · matrix)"""
        if norm is None:
            self.ops.linear(x, matrix, self.residual, accumulate=True)
        else:
            product = self.scratch("product", self.residual.shape[1])
            self.ops.linear(x, matrix, product)
            self.ops.norm(product, norm, self.residual, accumulate=True)


class Attention:
    def __init__(self, spec: AttentionSpec, load: Loader) -> None:
        self.spec, self.qkv, self.out = spec, load.matrix(spec.qkv), load.matrix(spec.out)
        self.out_norm = load.optional_norm(spec.out_norm)
        self.heads = Heads(
            spec,
            load.optional_norm(spec.query_norm),
            load.optional_norm(spec.key_norm),
            load.rotary(spec.rotary) if spec.rotary else None,
            load.vector(spec.sinks, spec.heads) if spec.sinks else None,
        )

    def add(self, run: Pass, x: Tensor, layer: int) -> None:
        table, depth = run.batch.layout.places[layer]
        plan, spec = run.attention_plan(table, self.spec), self.spec
        mixed = run.operand("mixed", spec.heads // spec.shard.ranks * spec.value_dim)
        run.ops.attend(self._project(run, x), self.heads, run.frames[depth], plan, mixed)
        run.add(self._results(run, mixed), self.out, self.out_norm)

    def _project(self, run: Pass, x: Tensor) -> Tensor:
        qkv = run.scratch("qkv", self.spec.qkv.outputs)
        run.ops.linear(x, self.qkv, qkv)
        return qkv

    def _results(self, run: Pass, mixed: Tensor) -> Tensor:
        return mixed


class LatentAttention(Attention):
    def __init__(self, spec: AttentionSpec, latent: LatentSpec, load: Loader) -> None:
        super().__init__(spec, load)
        self.latent, self.query = latent, load.matrix(latent.query)
        self.query_down = load.matrix(latent.query_down) if latent.query_down else None
        self.query_down_norm = load.optional_norm(latent.query_down_norm)

        shape = -1, latent.plain_dim + latent.value_dim, latent.width
        keys = load.unpacked(latent.keys)[0].reshape(shape)[:, : latent.plain_dim].mT
        values = load.unpacked(latent.values)[0].reshape(shape)[:, latent.plain_dim :]
        # The part of a query that is to be rotated passes through.
        rotated = spec.head_dim - latent.width
        absorb = functional.pad(keys, (0, rotated, 0, rotated))
        absorb[:, -rotated:, -rotated:].diagonal(0, 1, 2).fill_(1)
        self.absorb = load.ops.stack(lambda head: (absorb[head], None), len(absorb), False)
        self.expand = load.ops.stack(lambda head: (values[head], None), len(values), False)

    def _project(self, run: Pass, x: Tensor) -> Tensor:
        ops, dim, down = run.ops, self.spec.head_dim, self.latent.query_down
        qkv = run.scratch("absorbed", (self.spec.heads + 1) * dim)
        ops.convert(super()._project(run, x), qkv[:, -dim:])
        if down and self.query_down and self.query_down_norm:
            narrow = run.scratch("narrow query", down.outputs)
            ops.linear(x, self.query_down, narrow)
            x = run.operand("normed query", down.outputs)
            ops.norm(narrow, self.query_down_norm, x)
        queries = run.operand("queries", self.latent.query.outputs)
        ops.linear(x, self.query, queries)
        ops.linear_by_head(queries, self.absorb, qkv[:, :-dim])
        return qkv

    def _results(self, run: Pass, mixed: Tensor) -> Tensor:
        results = run.operand("expanded", self.spec.out.inputs)
        run.ops.linear_by_head(mixed, self.expand, results)
        return results


class Mamba:
    def __init__(self, spec: MambaSpec, load: Loader) -> None:
        self.spec, self.project, self.out = spec, load.matrix(spec.project), load.matrix(spec.out)
        name, constant = spec.name, load.ops.constant
        taps = load.read(f"{name}.conv1d.weight", spec.channels, 1, spec.taps)
        bias = torch.zeros(spec.channels)
        if spec.conv_bias:
            bias = load.read(f"{name}.conv1d.bias", spec.channels)
        self.weights = MambaWeights(
            spec,
            taps=constant(taps[:, 0].T),
            conv_bias=constant(bias),
            step_bias=load.vector(f"{name}.dt_bias", spec.heads),
            rates=constant(-load.read(f"{name}.A_log", spec.heads).double().exp()),
            skips=load.vector(f"{name}.D", spec.heads),
        )
        self.norms = load.group_norms(spec)

    def add(self, run: Pass, x: Tensor, layer: int) -> None:
        ops, spec = run.ops, self.spec
        store = run.frames.flatten(0, 1).view(torch.float32)
        state = StatePart(run.batch, store, run.batch.layout.state_offsets[layer])
        projected = run.scratch("projected", spec.project.outputs)
        gate, signal, steps = projected.tensor_split([spec.inner, -spec.heads], 1)
        convolved, gated = run.scratch("convolved", spec.channels), run.scratch("gated", spec.inner)
        mixed = run.operand("mixed", spec.inner)
        ops.linear(x, self.project, projected)
        ops.convolve(signal, self.weights, state, convolved)
        ops.recur(convolved, steps, gate, self.weights, state, gated)
        # From left to right, since a norm may write a little past its last column.
        groups = gated.chunk(spec.groups, 1), self.norms, mixed.chunk(spec.groups, 1)
        for group in zip(*groups, strict=True):
            ops.norm(*group)
        run.add(mixed, self.out)


class Dense:
    def __init__(self, spec: DenseSpec, load: Loader) -> None:
        self.spec, self.out_norm = spec, load.optional_norm(spec.out_norm)
        self.up, self.down = load.matrix(spec.up, spec.gated), load.matrix(spec.down)

    def add(self, run: Pass, x: Tensor) -> None:
        inner = run.operand("inner", self.spec.down.inputs)
        run.ops.linear(x, self.up, inner, self.spec.activation)
        run.add(inner, self.down, self.out_norm)


class Experts:
    def __init__(self, spec: ExpertsSpec, load: Loader) -> None:
        self.spec, self.router = spec, load.unquantized(spec.router)
        up, down = load.experts(spec, spec.up, True), load.experts(spec, spec.down, False)
        self.weights = ExpertWeights(spec, up, down)
        self.shared = Dense(spec.shared, load) if spec.shared else None

    def add(self, run: Pass, x: Tensor) -> None:
        logits = run.scratch("routing", self.spec.count)
        run.ops.linear(x, self.router, logits)
        run.ops.mix_experts(x, logits, self.weights, run.batch, run.residual)
        if self.shared:
            self.shared.add(run, x)


def _mixer(spec: AttentionSpec | MambaSpec, load: Loader) -> Attention | Mamba:
    if isinstance(spec, MambaSpec):
        return Mamba(spec, load)
    return LatentAttention(spec, spec.latent, load) if spec.latent else Attention(spec, load)


class Layer:
    def __init__(self, spec: LayerSpec, load: Loader) -> None:
        feed = spec.feed_forward
        self.mixer_norm, self.mixer = load.norm(spec.mixer_norm), _mixer(spec.mixer, load)
        self.feed_forward_norm = load.norm(spec.feed_forward_norm)
        self.feed_forward = (
            Dense(feed, load) if isinstance(feed, DenseSpec) else Experts(feed, load)
        )

    def add(self, run: Pass, index: int) -> None:
        x = run.operand("normed", run.residual.shape[1])
        run.ops.norm(run.residual, self.mixer_norm, x)
        self.mixer.add(run, x, index)
        run.ops.norm(run.residual, self.feed_forward_norm, x)
        self.feed_forward.add(run, x)
