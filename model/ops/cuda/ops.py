"""`Ops` on a GPU: each op launches Triton kernels, and a forward pass is replayed as a graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvlens.model.batch import Batch, Table
from kvlens.model.device import Device
from kvlens.model.int8 import Quantized
from kvlens.model.ops.cuda import graphs, mamba, rows, sampling
from kvlens.model.ops.cuda.attention_launch import Attention, merge
from kvlens.model.ops.cuda.card import Card
from kvlens.model.ops.cuda.experts import Experts
from kvlens.model.ops.cuda.jit import BUILD, aligned, ceil_div, launch, power_of_two, warps_for
from kvlens.model.ops.cuda.linear import Products, arrange
from kvlens.model.ops.interface import (
    SCORE_WORDS,
    Draw,
    ExpertWeights,
    Heads,
    Matrix,
    Norm,
    Unpacked,
    Weight,
)
from kvlens.model.spec import Activation, AttentionSpec, MambaSpec

LOGIT_LANES = 4096


class CudaOps:
    step_rows, logit_rows = 2048, 256

    def __init__(self, dtype: torch.dtype, card: Card) -> None:
        self.device: Device = card
        self.dtype = self.operand_dtype = dtype
        self.identity = f"{card.name}-{BUILD}"
        self._card, self.products = card, Products(card, dtype)
        self._attention = cache(partial(Attention, card, dtype))
        self._experts = cache(partial(Experts, self.products, self.buffer))

    def buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(rows, aligned(width), dtype=dtype, device=self._card.place)[:, :width]

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self._card.place, torch.float32).contiguous()

    def matrix(self, weight: Weight, bias: Tensor | None, gated: bool = False) -> Matrix:
        if bias is not None:
            bias = self.constant(arrange(bias, gated))
        if not isinstance(weight, Quantized):
            data = arrange(weight.to(self._card.place, self.dtype), gated).contiguous()
            return Matrix(data, bias, gated)
        data = arrange(weight.values.to(self._card.place), gated)
        outputs = self.constant(arrange(weight.output_scales, gated))
        inputs = None if weight.input_scales is None else self.constant(weight.input_scales)
        return Matrix(data, bias, gated, output_scales=outputs, input_scales=inputs)

    def stack(self, read: Callable[[int], Unpacked], count: int, gated: bool) -> Matrix:
        first = self.matrix(*read(0), gated)
        stacks: dict[str, Any] = {
            name: torch.stack([part] * count)
            for name, part in vars(first).items()
            if isinstance(part, Tensor)
        }
        for expert in range(1, count):
            one = self.matrix(*read(expert), gated)
            for name, stack in stacks.items():
                stack[expert] = getattr(one, name)
        return replace(first, **stacks)

    def state_floats(self, spec: MambaSpec) -> int:
        return mamba.state_floats(spec)

    def kv_token_bytes(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * spec.vectors * spec.head_dim * self.dtype.itemsize

    def kv_pages(self, specs: Sequence[AttentionSpec], pages: int, block_size: int) -> Tensor:
        spec = specs[0]
        page = block_size // spec.shard.ranks * spec.vectors * spec.head_dim
        shape = len(specs), spec.kv_heads, pages, page
        return torch.empty(shape, dtype=self.dtype, device=self._card.place)

    def batch_sizes(self, max_rows: int) -> list[int]:
        return graphs.batch_sizes(max_rows)

    def record(self, forward: Callable[[int], None], max_rows: int) -> Callable[[int], None]:
        return graphs.Graphs(self._card, forward)

    def call(self, function: Callable[[int], None], rows: int) -> None:
        function(rows)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, accumulate: bool = False) -> None:
        _each_row(rows.copy_rows, table.data, [ids, float(table.scale)], out, ACCUMULATE=accumulate)

    def convert(self, x: Tensor, out: Tensor) -> None:
        _each_row(rows.copy_rows, x, [None, 1.0], out, ACCUMULATE=False)

    def norm(self, x: Tensor, norm: Norm, out: Tensor, /, accumulate: bool = False) -> None:
        _each_row(rows.norm, x, [norm.gain, norm.bias, float(norm.eps)], out, ACCUMULATE=accumulate)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        activation: Activation = Activation.NONE,
        accumulate: bool = False,
    ) -> None:
        self.products.run(x, matrix, out, activation, accumulate)

    def linear_by_head(self, x: Tensor, matrices: Matrix, out: Tensor) -> None:
        self.products.run(x, matrices, out, heads=len(matrices.data))

    def mix_experts(
        self, x: Tensor, logits: Tensor, experts: ExpertWeights, batch: Batch, out: Tensor, /
    ) -> None:
        spec = experts.spec
        launcher = self._experts(batch, (spec.count, x.shape[1], spec.down.inputs), spec.chosen)
        launcher.run(x, logits, experts, out)

    def plan_attention(self, batch: Batch, rows: int, spec: AttentionSpec, table: Table) -> Any:
        return self._attention(batch).plan(rows, spec, table)

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, plan: Any, out: Tensor, /) -> None:
        plan.attention.run(qkv, heads, pages, plan, out)

    merge_attention = staticmethod(merge)
    convolve = staticmethod(mamba.run_convolution)
    recur = staticmethod(mamba.run_recurrence)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        reals = np.array([(d.temperature, d.top_p, d.min_p) for d in draws], np.float32)
        integers = np.array([(d.top_k, d.seed, d.choice, d.position) for d in draws], np.int64)
        out = logits.new_empty(len(draws), dtype=torch.int64)
        settings = self._upload(reals), self._upload(integers)
        listed, ids = logits.new_empty(2, len(draws), LOGIT_LANES)
        scratch = listed, ids.view(torch.int32)
        _each_logits_row(sampling.sample, self._edited(logits, draws), *settings, *scratch, out)
        return out

    def score(self, logits: Tensor, tokens: Tensor) -> Tensor:
        out = logits.new_empty(len(tokens), SCORE_WORDS, dtype=torch.int32)
        length = power_of_two(ceil_div(logits.shape[1], LOGIT_LANES))
        _each_logits_row(sampling.score, logits, tokens, out, LANE_LENGTH=length)
        return out

    def _edited(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        counts = [len(draw.edits) for draw in draws]
        if not any(counts):
            return logits
        owners = np.repeat(np.arange(len(draws)), counts)
        edits = np.column_stack([owners, np.concatenate([draw.edits for draw in draws])])
        owner, token, penalty, shift = self._upload(edits).T
        places = owner.long(), token.long()
        old = logits[places].double()
        new = torch.where(old > 0, old / penalty, old * penalty) + shift
        edited = self.buffer(len(logits), logits.shape[1], torch.float32).copy_(logits)
        return edited.index_put_(places, new.clamp(max=3e38).float())

    def _upload(self, values: np.ndarray[Any, Any]) -> Tensor:
        return self._card.upload(torch.from_numpy(values))


def _each_row(kernel: Any, x: Tensor, between: list[Any], out: Tensor, **settings: Any) -> None:
    width = power_of_two(out.shape[1])
    arguments = x, x.stride(0), *between, out, out.stride(0), out.shape[1]
    launch(kernel, (len(out),), *arguments, WIDTH=width, num_warps=warps_for(width), **settings)


def _each_logits_row(kernel: Any, logits: Tensor, *rest: Tensor, **settings: Any) -> None:
    lanes = min(power_of_two(logits.shape[1]), LOGIT_LANES)
    arguments = logits, logits.stride(0), logits.shape[1], *rest
    launch(kernel, (len(logits),), *arguments, LANES=lanes, num_warps=warps_for(lanes), **settings)
