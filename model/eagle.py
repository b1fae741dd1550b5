"""An EAGLE-3 head: a small decoder that drafts tokens from its target's hidden states."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kvlens.errors import ConfigError
from kvlens.model.batch import Batch, Chunk
from kvlens.model.checkpoint import Checkpoint, SafetensorsCheckpoint
from kvlens.model.eagle_spec import HeadSpec, read_head_spec, with_attention
from kvlens.model.layers import Layer, Pass
from kvlens.model.layout import Layout
from kvlens.model.loader import Loader
from kvlens.model.ops.interface import Matrix, Ops
from kvlens.model.spec import ModelSpec
from kvlens.model.storage import Frames


class Target(Protocol):
    """What a head needs of the model that it drafts for."""

    spec: ModelSpec
    ops: Ops
    max_tokens: int
    load: Loader

    @property
    def embedding(self) -> Matrix: ...

    @property
    def head(self) -> Matrix: ...


class HeadWeights:
    """A head on the device. One with no embedding or output layer takes its target's, unscaled."""

    def __init__(self, spec: HeadSpec, checkpoint: Checkpoint, target: Target) -> None:
        load = Loader(checkpoint, target.ops, target.max_tokens, target.load.quantized)
        self.spec, body, tokens = spec, spec.body, _vocabulary(spec, checkpoint, target)
        self.vocabulary = None if tokens is None else tokens.to(target.ops.device.place)
        self.tap_norms = [load.norm(norm) for norm in spec.tap_norms]
        self.combine, self.state_norm = load.matrix(spec.combine), load.norm(spec.state_norm)
        self.layers = [Layer(layer, load) for layer in body.layers]
        self.final_norm = load.norm(body.final_norm)
        fits = body.width == target.spec.width
        if fits and not checkpoint.has("embed_tokens.weight"):
            self.embedding = replace(target.embedding, scale=1.0)
        else:
            self.embedding = load.unquantized(body.embedding)
        if not fits or checkpoint.has("lm_head.weight"):
            self.output = load.output_layer(replace(body, head=spec.output))
        elif tokens is None:
            self.output = replace(target.head, scale=1.0)
        else:
            self.output = target.load.output_layer(target.spec, tokens)


class Head:
    """The row at position p, from 1, is made of token p and a state for p - 1, and drafts p + 1.

    Its pages are one frame each, and a chunk has one `Pages`, with every block in it.
    """

    def __init__(
        self, folder: Path, target: Target, max_rows: int, max_chunks: int, block_size: int
    ) -> None:
        try:
            spec = read_head_spec(folder, target.spec)
            self._weights = HeadWeights(spec, SafetensorsCheckpoint(folder), target)
        except ConfigError as error:
            raise ConfigError(f"Cannot use the speculator in {folder}. {error}") from None
        ops, body = target.ops, spec.body
        self.ops, self.layers, self.width = ops, spec.taps, body.width
        # A window only limits what is seen: no page is given up for it.
        unwindowed = tuple(with_attention(layer, window=None) for layer in body.layers)
        layout = Layout(replace(body, layers=unwindowed), ops, block_size, target.max_tokens)
        self.page_bytes = layout.frame_bytes
        self._batch = Batch(layout, max_rows, max_chunks)
        self._sizes, self._logit_sizes = ops.batch_sizes(max_rows), ops.batch_sizes(ops.logit_rows)
        self._buffer = cache(lambda _, width, dtype: ops.buffer(max_rows, width, dtype))
        tap_dtype = torch.float32 if spec.tap_norms else ops.operand_dtype
        # By width: the target's states, or the head's own.
        self._inputs = {
            spec.combine.inputs: self._buffer("taps", spec.combine.inputs, tap_dtype),
            body.width: self._buffer("residual", body.width, torch.float32),
        }
        self._output = self._buffer("output", body.width, torch.float32)
        for_logits = partial(ops.buffer, ops.logit_rows)
        self._final = for_logits(body.width, torch.float32)
        self._normed = for_logits(body.width, ops.operand_dtype)
        self._draft_logits = self._logits = for_logits(spec.output.outputs, torch.float32)
        if self._weights.vocabulary is not None:
            self._logits = for_logits(body.vocab_size, torch.float32).fill_(-torch.inf)
        self._logits_program = ops.record(self._run_logits, ops.logit_rows)

    def attach(self, pages: int) -> None:
        """Use this many new pages from now on, and get every size of batch ready."""
        batch = self._batch
        self.frames = Frames(batch.layout, pages)
        self._programs = {
            width: self.ops.record(partial(self._run, width != self.width), batch.max_rows)
            for width in self._inputs
        }
        for size in reversed(self._sizes):
            batch.load([], size)
            for program in self._programs.values():
                program(size)
        for size in self._logit_sizes:
            self._logits_program(size)

    def forward(
        self, chunks: Sequence[Chunk], states: Tensor, drawn: Tensor | None = None
    ) -> Tensor:
        """The head's output, as [row, width] in float32, valid until the next call.

        `states` is for the position before each row: the target's `layers` side by side, or the
        head's own output.
        """
        rows, width = states.shape
        size = _padded(rows, self._sizes)
        self._batch.load(chunks, size, drawn)
        self._inputs[width][:rows] = states
        self._programs[width](size)
        return self._output[:rows]

    def logits(self, output: Tensor) -> Tensor:
        """[row, the target's vocabulary] for up to `logit_rows` outputs, valid until the next call.

        Tokens outside the draft vocabulary have minus infinity.
        """
        vocabulary, rows = self._weights.vocabulary, len(output)
        self._final[:rows] = output
        self._logits_program(_padded(rows, self._logit_sizes))
        logits = self._draft_logits[:rows]
        if vocabulary is None:
            return logits
        return self._logits[:rows].scatter_(1, vocabulary.expand(rows, -1), logits)

    def _run_logits(self, rows: int) -> None:
        weights, final, x = self._weights, self._final[:rows], self._normed[:rows]
        if weights.spec.norm_output:
            self.ops.convert(final, x)
        else:
            self.ops.norm(final, weights.final_norm, x)
        self.ops.linear(x, weights.output, self._draft_logits[:rows])

    def confidence(self, rows: int) -> Tensor:
        """The likeliest token's probability, in each row of the last `logits`."""
        return self._draft_logits[:rows].softmax(1).amax(1)

    def _run(self, from_target: bool, rows: int) -> None:
        ops, weights, spec = self.ops, self._weights, self._weights.spec
        run = Pass(self._batch, self.frames.tensor, self._buffer, rows, self.width)
        if from_target:
            self._combine(run, self._inputs[spec.combine.inputs][:rows])
        first, *rest = weights.layers
        embedded, x = run.scratch("embedded", self.width), run.operand("joined", 2 * self.width)
        ops.embed(self._batch.tokens[:rows], weights.embedding, embedded)
        # From left to right, since a norm may write a little past its last column.
        ops.norm(embedded, first.mixer_norm, x[:, : self.width])
        ops.norm(run.residual, weights.state_norm, x[:, self.width :])
        if spec.norm_before_residual:
            ops.norm(run.residual, weights.state_norm, run.residual)
        first.mixer.add(run, x, 0)
        x = run.operand("normed", self.width)
        ops.norm(run.residual, first.feed_forward_norm, x)
        first.feed_forward.add(run, x)
        for index, layer in enumerate(rest, 1):
            layer.add(run, index)
        if spec.norm_output:
            ops.norm(run.residual, weights.final_norm, self._output[:rows])
        else:
            ops.convert(run.residual, self._output[:rows])

    def _combine(self, run: Pass, taps: Tensor) -> None:
        """Starts the residual stream from the target's states."""
        x = taps
        if norms := self._weights.tap_norms:
            x = run.operand("normed taps", taps.shape[1])
            for part in zip(taps.chunk(len(norms), 1), norms, x.chunk(len(norms), 1), strict=True):
                self.ops.norm(*part)
        self.ops.linear(x, self._weights.combine, run.residual)


def _padded(rows: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, rows)] if sizes else rows


def _vocabulary(spec: HeadSpec, checkpoint: Checkpoint, target: Target) -> Tensor | None:
    """The target's id for each of the head's; None if they are the same."""
    count, limit = spec.output.outputs, target.spec.vocab_size
    if count == limit:
        return None
    offsets = checkpoint.read("d2t", count)
    if offsets.dtype not in (torch.int32, torch.int64):
        raise ConfigError(f"d2t must hold integers, not {offsets.dtype}.")
    ids = offsets + torch.arange(count)
    if ids.min() < 0 or ids.max() >= limit:
        raise ConfigError(f"d2t points outside the model's vocabulary of {limit} tokens.")
    if len(set(ids.tolist())) < count:
        raise ConfigError("d2t points to one token twice.")
    return ids
