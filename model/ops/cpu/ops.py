"""`Ops` on the CPU: each op becomes a kernel call, run now or recorded into a program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlens.model.batch import Batch, Table
from kvlens.model.device import Device, Host
from kvlens.model.host import Arena, allocate
from kvlens.model.int8 import Quantized
from kvlens.model.ops.cpu import (
    attention,
    experts,
    linear,
    mamba,
    merge,
    norm,
    pages,
    quantize,
    sampling,
    slots,
    spans,
)
from kvlens.model.ops.cpu.jit import BUILD, NATIVE_BFLOAT16
from kvlens.model.ops.cpu.lines import INTEGER_DOT, adapt_bytes
from kvlens.model.ops.cpu.program import Call, Kernel, Program, Step, Threads, link
from kvlens.model.ops.cpu.simd import LANES
from kvlens.model.ops.cpu.tile import PANEL
from kvlens.model.ops.interface import (
    SCORE_WORDS,
    Draw,
    ExpertWeights,
    Heads,
    MambaWeights,
    Matrix,
    Norm,
    StatePart,
    Unpacked,
    Weight,
)
from kvlens.model.spec import Activation, AttentionSpec, ClampedGate, MambaSpec

ABSENT = torch.zeros(1)  # stands for a float32 argument that a flag turns off
NO_BLOCKS = torch.zeros(1, dtype=torch.int64)
MIN_LATENT_GROUP = 4  # query heads; with fewer, making tiles would cost more than using them


class Pairs(NamedTuple):
    """Scratch for experts, with a row for each (row, chosen expert)."""

    choices: Tensor
    weights: Tensor
    places: Tensor
    inputs: Tensor
    inner: Tensor
    outputs: Tensor


class CpuOps:
    step_rows, logit_rows = 512, 96

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.device: Device = Host()
        self.dtype = dtype
        # Without bfloat16 instructions, narrowing an activation would only cost widening it again.
        self.operand_dtype = dtype if NATIVE_BFLOAT16 else torch.float32
        self.identity = f"cpu-{BUILD}"
        self._threads, self._arena = Threads(threads), Arena()
        self._recording: list[Call | Step] | None = None
        self._operand = torch.zeros(1, dtype=self.operand_dtype)
        self._pairs, self._quantized_rows = cache(self._new_pairs), cache(self._new_quantized_rows)

    def buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        # Kernels write whole panels and read whole vectors. The odd cache line at the end also
        # keeps a tile's rows out of each other's cache sets.
        stride = _round_up(width, PANEL) + 64 // dtype.itemsize
        return self._arena.allocate((rows, stride), dtype)[:, :width]

    def constant(self, values: Tensor) -> Tensor:
        # A vector that starts at any value may be read whole.
        room = self._arena.allocate((values.numel() + LANES,), torch.float32)
        return room[: values.numel()].view(values.shape).copy_(values)

    def matrix(self, weight: Weight, bias: Tensor | None, gated: bool = False) -> Matrix:
        alone = self.stack(lambda _: (weight, bias), 1, gated)
        return replace(alone, data=alone.data[0])

    def stack(self, read: Callable[[int], Unpacked], count: int, gated: bool) -> Matrix:
        """The data is [expert, strip, line, LANES, steps of depth in a line]."""
        biases, scales, dtype, input_scales = [], [], self.dtype, None
        for expert in range(count):
            weight, bias = read(expert)
            if isinstance(weight, Quantized):
                scales.append(linear.arrange(weight.output_scales, gated))
                input_scales = weight.input_scales
                weight, dtype = weight.values, torch.int8
            words = linear.pack(weight, gated, dtype)
            if expert == 0:
                data = self._arena.allocate((count, *words.shape), torch.int32)
            data[expert] = words
            if dtype == torch.int8:
                adapt_bytes(data[expert])
            if bias is not None:
                biases.append(linear.arrange(bias, gated))
        return Matrix(
            data.unsqueeze(-1).view(dtype),
            self.constant(torch.cat(biases)) if biases else None,
            gated,
            output_scales=self.constant(torch.cat(scales)) if scales else None,
            input_scales=None if input_scales is None else self.constant(input_scales),
        )

    def state_floats(self, spec: MambaSpec) -> int:
        return sum(mamba.state_floats(spec))

    def kv_token_bytes(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * _token_entries(spec) * self.dtype.itemsize

    def kv_pages(self, specs: Sequence[AttentionSpec], pages: int, block_size: int) -> Tensor:
        page = block_size // specs[0].shard.ranks * _token_entries(specs[0])
        return allocate((len(specs), specs[0].kv_heads, pages, page), self.dtype)

    def batch_sizes(self, max_rows: int) -> list[int]:
        return []

    def record(self, forward: Callable[[int], None], max_rows: int) -> Callable[[int], None]:
        # Kernels take the number of rows from their worker, so one recording serves any batch.
        self._recording = []
        try:
            forward(max_rows)
            return link(self._recording, self._threads)
        finally:
            self._recording = None

    def call(self, function: Step, rows: int) -> None:
        if self._recording is None:
            function(rows)
        else:
            self._recording.append(function)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, accumulate: bool = False) -> None:
        lines, width = table.data.shape[1], out.shape[1]
        arguments = linear.Embed(
            ids, table.data, lines, width, float(table.scale), accumulate, *_strided(out)
        )
        self._launch(linear.embed, arguments, len(ids))

    def convert(self, x: Tensor, out: Tensor) -> None:
        self._launch(norm.convert, norm.Convert(*_strided(x), x.shape[1], *_strided(out)), len(x))

    def norm(self, x: Tensor, weights: Norm, out: Tensor, /, accumulate: bool = False) -> None:
        arguments = norm.Normalize(
            *_strided(x),
            x.shape[1],
            weights.gain,
            *_optional(weights.bias),
            float(weights.eps),
            accumulate,
            *_strided(out),
        )
        self._launch(norm.norm, arguments, len(x))

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        activation: Activation = Activation.NONE,
        accumulate: bool = False,
    ) -> None:
        self._linear(len(x), x, matrix, out, activation, accumulate)

    def linear_by_head(self, x: Tensor, matrices: Matrix, out: Tensor) -> None:
        heads, _, lines = matrices.data.shape[:3]
        inputs, outputs = x.shape[1] // heads, out.shape[1] // heads
        arguments = linear.HeadProducts(
            *_strided(x), inputs, matrices.data, heads, lines, *_strided(out), outputs
        )
        self._launch(linear.linear_by_head, arguments, len(x))

    def mix_experts(
        self, x: Tensor, logits: Tensor, weights: ExpertWeights, batch: Batch, out: Tensor, /
    ) -> None:
        spec, (rows, width) = weights.spec, x.shape
        pairs = self._pairs(batch.max_rows * spec.chosen, width, spec.down.inputs)
        # Not shared between layers, since the number of jobs comes from it.
        most_blocks = spec.count + len(pairs.places) // linear.ROW_BLOCK
        blocks = torch.zeros(1 + most_blocks * linear.BLOCK_FIELDS, dtype=torch.int64)
        route = experts.Route(
            *_strided(logits),
            spec.count,
            spec.chosen,
            spec.groups,
            spec.chosen_groups,
            bool(spec.renormalize),
            pairs.choices,
            pairs.weights,
            pairs.places,
            blocks,
        )

        def exchange(own: Tensor, paired: Tensor) -> experts.Exchange:
            sides = *_strided(own), *_strided(paired)
            return experts.Exchange(*sides, width, spec.chosen, pairs.places, pairs.weights)

        self._launch(experts.choose_experts, route, rows)
        self._launch(experts.sort_pairs, route, rows)
        self._launch(experts.spread_rows, exchange(x, pairs.inputs), rows)
        routed = partial(self._linear, rows, blocks=blocks, rows_each=spec.chosen)
        routed(pairs.inputs, weights.up, pairs.inner, spec.activation)
        routed(pairs.inner, weights.down, pairs.outputs, Activation.NONE)
        self._launch(experts.combine_pairs, exchange(out, pairs.outputs), rows)

    def plan_attention(self, batch: Batch, rows: int, spec: AttentionSpec, table: Table) -> Any:
        kv_heads = self._latent_groups(spec.heads) if spec.latent else spec.kv_heads
        plan = spans.Plan(
            batch.positions,
            batch.owners,
            *_strided(table.pages),
            page_shift=batch.layout.page_tokens.bit_length() - 1,
            kv_heads=kv_heads,
            group=spec.heads // kv_heads,
            window=spec.window or batch.max_tokens,
            first_key=spec.first_key,
            rank=spec.shard.rank,
            ranks=spec.shard.ranks,
            firsts=torch.zeros(rows, dtype=torch.int64),
            lasts=torch.zeros(rows, dtype=torch.int64),
            spans=torch.zeros(1 + rows * spans.FIELDS, dtype=torch.int64),
        )
        self._launch(spans.plan_spans, plan, rows)
        return plan, table.slots

    def attend(self, qkv: Tensor, heads: Heads, storage: Tensor, plan: Any, out: Tensor, /) -> None:
        (layout, row_slots), spec = plan, heads.spec
        query_norm, key_norm = heads.query_norm, heads.key_norm
        kind, store = pages.Attention, pages.store_keys_and_values
        if _has_slots(spec):
            kind, store = slots.Slotted, slots.store_slots
        arguments = kind(
            *_strided(qkv),
            kv_heads=layout.kv_heads,
            group=layout.group,
            head_dim=spec.head_dim,
            padded_dim=_round_up(spec.head_dim, LANES),
            value_dim=spec.value_dim,
            latent=spec.latent is not None,
            scale=float(spec.scale),
            sinks=_optional(heads.sinks)[0],
            has_sinks=heads.sinks is not None and spec.shard.rank == 0,
            normed=query_norm is not None,
            query_gain=query_norm.gain if query_norm else ABSENT,
            key_gain=key_norm.gain if key_norm else ABSENT,
            eps=float(key_norm.eps if key_norm else 0),
            rotated=heads.rotary is not None,
            rotary=_optional(heads.rotary)[0],
            pages=storage,
            head_stride=0 if spec.latent else storage.stride(0),
            page_shift=layout.page_shift,
            positions=layout.positions,
            firsts=layout.firsts,
            lasts=layout.lasts,
            slots=row_slots,
            owners=layout.owners,
            tables=layout.tables,
            table_stride=layout.table_stride,
            spans=layout.spans,
            operand=self._operand,
            partial=spec.shard.ranks > 1,
            out=out,
            out_stride=out.stride(0),
        )
        self._launch(store, arguments, len(qkv))
        self._launch(attention.attend, arguments, len(qkv))

    def merge_attention(self, parts: Tensor, value_dim: int, out: Tensor) -> None:
        heads = out.shape[1] // value_dim
        arguments = merge.Merge(
            *_strided(parts), parts.stride(1), len(parts), heads, value_dim, *_strided(out)
        )
        self._launch(merge.merge_shards, arguments, len(out))

    def convolve(self, x: Tensor, weights: MambaWeights, state: StatePart, out: Tensor, /) -> None:
        after_heads = state._replace(offset=state.offset + mamba.state_floats(weights.spec)[0])
        arguments = mamba.describe(x, out, ABSENT, ABSENT, weights, after_heads)
        self._launch(mamba.convolve, arguments, len(x))

    def recur(
        self,
        x: Tensor,
        steps: Tensor,
        gate: Tensor,
        weights: MambaWeights,
        state: StatePart,
        out: Tensor,
        /,
    ) -> None:
        self._launch(mamba.recur, mamba.describe(x, out, steps, gate, weights, state), len(x))

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        reals, integers, edits = [], [], 0
        for draw in draws:
            reals.append((draw.temperature, draw.top_p, draw.min_p))
            first, edits = edits, edits + len(draw.edits)
            integers.append((draw.top_k, draw.seed, draw.choice, draw.position, first, edits))
        out = torch.empty(len(draws), dtype=torch.int64)
        arguments = sampling.Sample(
            *_strided(logits),
            logits.shape[1],
            torch.from_numpy(np.array(reals, np.float64)),
            torch.from_numpy(np.array(integers, np.int64)),
            torch.from_numpy(np.concatenate([draw.edits for draw in draws])),
            out,
        )
        self._launch(sampling.sample, arguments, len(draws))
        return out

    def score(self, logits: Tensor, tokens: Tensor) -> Tensor:
        out = torch.zeros(len(tokens), SCORE_WORDS, dtype=torch.int32)
        arguments = sampling.Score(*_strided(logits), logits.shape[1], tokens, out)
        self._launch(sampling.score, arguments, len(tokens))
        return out

    def _linear(
        self,
        rows: int,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        activation: Activation | ClampedGate,
        accumulate: bool = False,
        blocks: Tensor = NO_BLOCKS,
        rows_each: int = 1,
    ) -> None:
        (strips, lines), row_terms = matrix.data.shape[-4:-2], ABSENT
        if matrix.output_scales is not None:
            room = 1 << (len(x) - 1).bit_length()  # so that few are ever made
            levels, row_terms = self._quantized_rows(room, lines * matrix.data.shape[-1])
            rounding = quantize.Quantize(
                *_strided(x),
                x.shape[1],
                rows_each,
                *_optional(matrix.input_scales),
                *_strided(levels),
                row_terms,
            )
            self._launch(quantize.quantize, rounding, rows)
            x = levels
        if isinstance(activation, ClampedGate):
            kind, alpha, limit = linear.CLAMPED, float(activation.alpha), float(activation.limit)
        else:
            kind, alpha, limit = int(activation), 0.0, 0.0
        arguments = linear.Linear(
            *_strided(x),
            matrix.data,
            strips * LANES // PANEL,
            lines,
            *_optional(matrix.bias),
            kind,
            alpha,
            limit,
            matrix.gated,
            float(matrix.scale),
            accumulate,
            *_strided(out),
            blocks is not NO_BLOCKS,
            blocks,
            row_terms,
            _optional(matrix.output_scales)[0],
        )
        self._launch(linear.linear, arguments, rows)

    def _new_quantized_rows(self, rows: int, depth: int) -> tuple[Tensor, Tensor]:
        return self.buffer(rows, depth, INTEGER_DOT.operand), torch.zeros(rows, 2)

    def _latent_groups(self, heads: int) -> int:
        """Query heads go to a latent in groups, as if to KV heads, so that threads share a row."""
        most = min(len(self._threads.workers), max(heads // MIN_LATENT_GROUP, 1))
        return max(count for count in range(1, most + 1) if heads % count == 0)

    def _new_pairs(self, count: int, width: int, inner: int) -> Pairs:
        return Pairs(
            choices=torch.zeros(count, dtype=torch.int64),
            weights=torch.zeros(count),
            places=torch.zeros(count, dtype=torch.int64),
            inputs=self.buffer(count, width, self.operand_dtype),
            inner=self.buffer(count, inner, self.operand_dtype),
            outputs=self.buffer(count, width, torch.float32),
        )

    def _launch(self, kernel: Kernel, arguments: tuple[Any, ...], rows: int) -> None:
        call = Call(kernel, arguments)
        if self._recording is None:
            Program([call], self._threads)(rows)
        else:
            self._recording.append(call)


def _has_slots(spec: AttentionSpec) -> bool:
    """Whether its pages are runs of slots, rather than of tiles."""
    return spec.latent is not None or spec.shard.ranks > 1


def _token_entries(spec: AttentionSpec) -> int:
    return spec.vectors * _round_up(spec.head_dim, LANES)


def _round_up(count: int, size: int) -> int:
    return -(-count // size) * size


def _strided(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)


def _optional(values: Tensor | None) -> tuple[Tensor, bool]:
    return (ABSENT, False) if values is None else (values, True)
