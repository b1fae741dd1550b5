"""Turns specs into weights on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from kvlens.model import int8, mxfp4
from kvlens.model.checkpoint import Checkpoint
from kvlens.model.ops.interface import Matrix, Norm, Ops, Unpacked, Weight
from kvlens.model.spec import (
    ExpertsSpec,
    LinearSpec,
    MambaSpec,
    ModelSpec,
    NormSpec,
    RotarySpec,
    Stored,
)

Plain = tuple[Tensor, Tensor | None]  # a weight as the checkpoint has it, and its bias


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, ops: Ops, max_tokens: int, quantized: bool = False
    ) -> None:
        self.read, self._has = checkpoint.read, checkpoint.has
        self.ops, self._max_tokens, self.quantized = ops, max_tokens, quantized
        self.rotary = cache(self._rotary)  # layers share their tables

    def vector(self, name: str, width: int) -> Tensor:
        return self.ops.constant(self.read(name, width))

    def matrix(self, spec: LinearSpec, gated: bool = False) -> Matrix:
        return self._matrix(spec, self._prepared, gated)

    def unquantized(self, spec: LinearSpec) -> Matrix:
        """For tables, and for routers, where a small error can choose another expert."""
        return self._matrix(spec, lambda weight: weight)

    def ties(self, model: ModelSpec) -> bool:
        """Whether the embedding's matrix can serve as the output layer."""
        return model.head is None and not self.quantized

    def output_layer(self, model: ModelSpec, tokens: Tensor | None = None) -> Matrix:
        """For these tokens, or all. It is unscaled."""
        gain, rows = self._gain(model.final_norm), slice(None) if tokens is None else tokens
        spec = replace(model.head or model.embedding, scale=1.0)
        return self._matrix(spec, lambda weight: self._prepared(weight[rows], gain))

    def experts(self, experts: ExpertsSpec, spec: LinearSpec, gated: bool) -> Matrix:
        """`spec` is the experts' `up` or `down`. They are unpacked one at a time."""
        read = self._expert_reader(experts.stored, experts.count, spec, gated)

        def prepared(expert: int) -> Unpacked:
            weight, bias = read(expert)
            return self._prepared(weight), bias

        return replace(self.ops.stack(prepared, experts.count, gated), scale=spec.scale)

    def norm(self, spec: NormSpec) -> Norm:
        bias = self.vector(f"{spec.name}.bias", spec.width) if spec.centered else None
        return Norm(self.ops.constant(self._gain(spec)), bias, spec.eps)

    def optional_norm(self, spec: NormSpec | None) -> Norm | None:
        return self.norm(spec) if spec else None

    def group_norms(self, spec: MambaSpec) -> list[Norm]:
        gains = self.read(f"{spec.name}.norm.weight", spec.inner).chunk(spec.groups)
        return [Norm(self.ops.constant(gain), None, spec.eps) for gain in gains]

    def _matrix(
        self, spec: LinearSpec, prepare: Callable[[Tensor], Weight], gated: bool = False
    ) -> Matrix:
        weight, bias = self.unpacked(spec)
        return replace(self.ops.matrix(prepare(weight), bias, gated), scale=spec.scale)

    def _prepared(self, weight: Tensor, gain: Tensor | None = None) -> Weight:
        return int8.quantize(weight.to(self.ops.device.place), gain) if self.quantized else weight

    def _gain(self, spec: NormSpec) -> Tensor:
        return self.read(f"{spec.name}.weight", spec.width).float() + spec.gain_offset

    def _rotary(self, spec: RotarySpec) -> Tensor:
        # Angles are float32, as in training. Cosines go through float64, so that their bits
        # cannot depend on where a vector loop ends, and so on the table's length.
        positions = torch.arange(self._max_tokens).float()
        angles = torch.outer(positions, spec.frequencies).double().numpy()
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * spec.amplitude
        return self.ops.constant(torch.from_numpy(table))

    def unpacked(self, spec: LinearSpec, expert: int | None = None) -> Plain:
        parts = {name.format(expert=expert): outputs for name, outputs in spec.parts.items()}
        weights = [
            self.read(f"{name}.weight", spec.inputs, outputs).T
            if spec.transposed
            else self.read(f"{name}.weight", outputs, spec.inputs)
            for name, outputs in parts.items()
        ]
        bias = None
        if spec.bias:
            bias = torch.cat([self.read(f"{name}.bias", n) for name, n in parts.items()])
        return torch.cat(weights) if len(weights) > 1 else weights[0], bias

    def _expert_reader(
        self, stored: Stored, count: int, spec: LinearSpec, gated: bool
    ) -> Callable[[int], Plain]:
        if stored is Stored.APART:
            return lambda expert: self.unpacked(spec, expert)
        ((name, outputs),) = spec.parts.items()
        if stored is Stored.STACKED:
            stack = self.read(f"{name}.weight", count, outputs, spec.inputs)
            return lambda expert: (stack[expert], None)

        biases, scales = self.read(f"{name}_bias", count, outputs), None
        if self._has(f"{name}_blocks"):
            shape = count, outputs, spec.inputs // mxfp4.BLOCK
            stack = self.read(f"{name}_blocks", *shape, mxfp4.BLOCK // 2)
            scales = self.read(f"{name}_scales", *shape)
        else:
            stack = self.read(name, count, spec.inputs, outputs).mT
        order = torch.arange(outputs).view(-1, 2 if gated else 1).T.flatten()

        def read(expert: int) -> Plain:
            weight = stack[expert].contiguous()  # picking rows of a transposed view is slow
            if scales is not None:
                weight = mxfp4.expand(weight, scales[expert], self.ops.device.place)
            bias = biases[expert][order] if spec.bias else None
            return weight.index_select(0, order.to(weight.device)), bias

        return read
