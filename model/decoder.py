"""The one decoder: embedding, layers of a mixer and a feed-forward, final norm, output layer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from kvlens.model.batch import Batch, Chunk
from kvlens.model.checkpoint import Checkpoint
from kvlens.model.layers import Layer, Pass
from kvlens.model.loader import Loader
from kvlens.model.ops.interface import Ops
from kvlens.model.spec import ModelSpec


class Weights:
    """A model on the device, for sequences of up to `max_tokens`."""

    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        ops: Ops,
        max_tokens: int,
        loader: Callable[[Checkpoint, Ops, int], Loader] = Loader,
    ) -> None:
        self.spec, self.ops, self.max_tokens = spec, ops, max_tokens
        self.load = load = loader(checkpoint, ops, max_tokens)
        self.embedding = load.unquantized(spec.embedding)
        self.position_table = load.unquantized(spec.positions) if spec.positions else None
        self.layers = [Layer(layer, load) for layer in spec.layers]
        self.final_norm = load.norm(spec.final_norm)
        head = self.embedding if load.ties(spec) else load.output_layer(spec)
        self.head = replace(head, scale=spec.logit_scale)


class Decoder:
    """Hidden states are numbered as in transformers: 0 is the embedding, i is the output of
    layer i, and the last is after the final norm."""

    def __init__(self, weights: Weights, batch: Batch) -> None:
        self.ops, self.batch, self._weights = weights.ops, batch, weights
        self.spec, self.sizes = weights.spec, weights.ops.batch_sizes(batch.max_rows)
        self._buffer = cache(self._new_buffer)
        self._program = lru_cache(maxsize=16)(self._record)
        rows = self.ops.logit_rows
        self._head_input = self.ops.buffer(rows, self.spec.width, self.ops.operand_dtype)
        self._logits = self.ops.buffer(rows, self.spec.vocab_size, torch.float32)

    def attach(self, frames: Tensor, taps: frozenset[int]) -> None:
        """Use these frames from now on, and get every size of batch ready for `taps`."""
        self.frames = frames
        self._program.cache_clear()  # a recording holds the addresses of the frames
        for size in reversed(self.sizes):
            self.batch.load([], size)
            self._program(taps)(size)

    def forward(
        self, chunks: Sequence[Chunk], taps: frozenset[int], drawn: Tensor | None = None
    ) -> dict[int, Tensor]:
        """Hidden states `taps`, as [row, width] in the model's dtype, valid until the next call."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        size = self.sizes[bisect_left(self.sizes, rows)] if self.sizes else rows
        self.batch.load(chunks, size, drawn)
        self._program(taps)(size)
        return {tap: self._tap(tap)[:rows] for tap in taps}

    def logits(self, hidden: Tensor) -> Tensor:
        """[row, vocabulary] for up to `logit_rows` final states, valid until the next call."""
        x, out = self._head_input[: len(hidden)], self._logits[: len(hidden)]
        self.ops.linear(x.copy_(hidden), self._weights.head, out)
        return out

    def _run(self, taps: frozenset[int], rows: int) -> None:
        ops, weights, batch = self.ops, self._weights, self.batch
        run = Pass(batch, self.frames, self._buffer, rows, self.spec.width)
        residual = run.residual
        ops.embed(batch.tokens[:rows], weights.embedding, residual)
        if weights.position_table is not None:
            ops.embed(batch.positions[:rows], weights.position_table, residual, accumulate=True)
        for index, layer in enumerate(weights.layers):
            if index in taps:
                ops.convert(residual, self._tap(index)[:rows])
            layer.add(run, index)
        ops.norm(residual, weights.final_norm, self._tap(len(weights.layers))[:rows])

    def _record(self, taps: frozenset[int]) -> Callable[[int], None]:
        return self.ops.record(partial(self._run, taps), self.batch.max_rows)

    def _tap(self, index: int) -> Tensor:
        return self._buffer(f"hidden {index}", self.spec.width, self.ops.dtype)

    def _new_buffer(self, name: str, width: int, dtype: torch.dtype) -> Tensor:
        return self.ops.buffer(self.batch.max_rows, width, dtype)
