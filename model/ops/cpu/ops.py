"""`Ops` on the CPU: each op becomes a kernel call, run now or recorded into a program."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvlens.model.batch import Batch, Table
from kvlens.model.device import Device, Host
from kvlens.model.host import Arena, allocate
from kvlens.model.ops.cpu import attention, linear, norm, pages, sampling, spans
from kvlens.model.ops.cpu.jit import BUILD, NATIVE_BFLOAT16
from kvlens.model.ops.cpu.program import Call, Kernel, Program, Threads
from kvlens.model.ops.cpu.simd import LANES
from kvlens.model.ops.cpu.tile import PANEL
from kvlens.model.ops.interface import SCORE_WORDS, Draw, Heads, Matrix, Norm
from kvlens.model.spec import Activation, AttentionSpec

ABSENT = torch.zeros(1)  # stands for a float32 argument that a flag turns off


class CpuOps:
    step_rows, logit_rows = 512, 96

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.device: Device = Host()
        self.dtype = dtype
        # Without bfloat16 instructions, narrowing an activation would only cost widening it again.
        self.operand_dtype = dtype if NATIVE_BFLOAT16 else torch.float32
        self.identity = f"cpu-{BUILD}"
        self._threads, self._arena = Threads(threads), Arena()
        self._recording: list[Call] | None = None

    def buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        # Kernels write whole panels and read whole vectors. The odd cache line at the end also
        # keeps a tile's rows out of each other's cache sets.
        stride = _round_up(width, PANEL) + 64 // dtype.itemsize
        return self._arena.allocate((rows, stride), dtype)[:, :width]

    def constant(self, values: Tensor) -> Tensor:
        room = self._arena.allocate((_round_up(values.numel(), LANES),), torch.float32)
        return room[: values.numel()].view(values.shape).copy_(values)

    def matrix(self, weight: Tensor, bias: Tensor | None, gated: bool = False) -> Matrix:
        if bias is not None:
            bias = self.constant(linear.arrange(bias, gated))
        return Matrix(linear.pack(weight, gated, self.dtype, self._arena), bias, gated)

    def kv_token_bytes(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * 2 * _round_up(spec.head_dim, LANES) * self.dtype.itemsize

    def kv_pages(self, specs: Sequence[AttentionSpec], pages: int, block_size: int) -> Tensor:
        page = block_size * 2 * _round_up(specs[0].head_dim, LANES)
        return allocate((len(specs), specs[0].kv_heads, pages, page), self.dtype)

    def batch_sizes(self, max_rows: int) -> list[int]:
        return []

    def record(self, forward: Callable[[int], None], max_rows: int) -> Callable[[int], None]:
        # Kernels take the number of rows from their worker, so one recording serves any batch.
        self._recording = []
        try:
            forward(max_rows)
            return Program(self._recording, self._threads)
        finally:
            self._recording = None

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, accumulate: bool = False) -> None:
        lines, width = table.data.shape[1], out.shape[1]
        arguments = linear.Embed(ids, table.data, lines, width, accumulate, *_strided(out))
        self._launch(linear.embed, arguments, len(ids))

    def convert(self, x: Tensor, out: Tensor) -> None:
        self._launch(norm.convert, norm.Convert(*_strided(x), x.shape[1], *_strided(out)), len(x))

    def norm(self, x: Tensor, weights: Norm, out: Tensor, /) -> None:
        arguments = norm.Normalize(
            *_strided(x),
            x.shape[1],
            weights.gain,
            *_optional(weights.bias),
            float(weights.eps),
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
        strips, lines = matrix.data.shape[:2]
        arguments = linear.Linear(
            *_strided(x),
            matrix.data,
            strips * LANES // PANEL,
            lines,
            *_optional(matrix.bias),
            int(activation),
            matrix.gated,
            accumulate,
            *_strided(out),
        )
        self._launch(linear.linear, arguments, len(x))

    def plan_attention(self, batch: Batch, rows: int, spec: AttentionSpec, table: Table) -> Any:
        plan = spans.Plan(
            batch.positions,
            batch.owners,
            *_strided(table.pages),
            page_shift=(batch.block_size // pages.TILE).bit_length() - 1,
            kv_heads=spec.kv_heads,
            group=spec.heads // spec.kv_heads,
            spans=torch.zeros(1 + rows * spans.FIELDS, dtype=torch.int64),
        )
        self._launch(spans.plan_spans, plan, rows)
        return plan, table.slots

    def attend(self, qkv: Tensor, heads: Heads, storage: Tensor, plan: Any, out: Tensor, /) -> None:
        (layout, slots), spec = plan, heads.spec
        query_norm, key_norm = heads.query_norm, heads.key_norm
        arguments = pages.Attention(
            *_strided(qkv),
            kv_heads=layout.kv_heads,
            group=layout.group,
            head_dim=spec.head_dim,
            padded_dim=_round_up(spec.head_dim, LANES),
            scale=float(spec.scale),
            normed=query_norm is not None,
            query_gain=query_norm.gain if query_norm else ABSENT,
            key_gain=key_norm.gain if key_norm else ABSENT,
            eps=float(query_norm.eps if query_norm else 0),
            rotated=heads.rotary is not None,
            rotary=_optional(heads.rotary)[0],
            pages=storage,
            head_stride=storage.stride(0),
            page_shift=layout.page_shift,
            positions=layout.positions,
            slots=slots,
            owners=layout.owners,
            tables=layout.tables,
            table_stride=layout.table_stride,
            spans=layout.spans,
            out=out,
            out_stride=out.stride(0),
        )
        self._launch(pages.store_keys_and_values, arguments, len(qkv))
        self._launch(attention.attend, arguments, len(qkv))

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

    def _launch(self, kernel: Kernel, arguments: tuple[Any, ...], rows: int) -> None:
        call = Call(kernel, arguments)
        if self._recording is None:
            Program([call], self._threads)(rows)
        else:
            self._recording.append(call)


def _round_up(count: int, size: int) -> int:
    return -(-count // size) * size


def _strided(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)


def _optional(values: Tensor | None) -> tuple[Tensor, bool]:
    return (ABSENT, False) if values is None else (values, True)
