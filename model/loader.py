"""Turns specs into weights on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from kvlens.model import mxfp4
from kvlens.model.checkpoint import Checkpoint
from kvlens.model.ops.interface import Matrix, Norm, Ops, Unpacked
from kvlens.model.spec import ExpertsSpec, LinearSpec, MambaSpec, NormSpec, RotarySpec, Stored


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, max_tokens: int) -> None:
        self.read, self._has = checkpoint.read, checkpoint.has
        self.ops, self._max_tokens = ops, max_tokens
        self.rotary = cache(self._rotary)  # layers share their tables

    def vector(self, name: str, width: int) -> Tensor:
        return self.ops.constant(self.read(name, width))

    def matrix(self, spec: LinearSpec, gated: bool = False) -> Matrix:
        return replace(self.ops.matrix(*self.unpacked(spec), gated), scale=spec.scale)

    def experts(self, experts: ExpertsSpec, spec: LinearSpec, gated: bool) -> Matrix:
        """`spec` is the experts' `up` or `down`. They are unpacked one at a time."""
        read = self._expert_reader(experts.stored, experts.count, spec, gated)
        return replace(self.ops.stack(read, experts.count, gated), scale=spec.scale)

    def norm(self, spec: NormSpec) -> Norm:
        gain = self.read(f"{spec.name}.weight", spec.width).float() + spec.gain_offset
        bias = self.vector(f"{spec.name}.bias", spec.width) if spec.centered else None
        return Norm(self.ops.constant(gain), bias, spec.eps)

    def optional_norm(self, spec: NormSpec | None) -> Norm | None:
        return self.norm(spec) if spec else None

    def group_norms(self, spec: MambaSpec) -> list[Norm]:
        gains = self.read(f"{spec.name}.norm.weight", spec.inner).chunk(spec.groups)
        return [Norm(self.ops.constant(gain), None, spec.eps) for gain in gains]

    def _rotary(self, spec: RotarySpec) -> Tensor:
        # Angles are float32, as in training. Cosines go through float64, so that their bits
        # cannot depend on where a vector loop ends, and so on the table's length.
        positions = torch.arange(self._max_tokens).float()
        angles = torch.outer(positions, spec.frequencies).double().numpy()
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * spec.amplitude
        return self.ops.constant(torch.from_numpy(table))

    def unpacked(self, spec: LinearSpec, expert: int | None = None) -> Unpacked:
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
    ) -> Callable[[int], Unpacked]:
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

        def read(expert: int) -> Unpacked:
            weight = stack[expert].contiguous()  # picking rows of a transposed view is slow
            if scales is not None:
                weight = mxfp4.expand(weight, scales[expert], self.ops.device.place)
            bias = biases[expert][order] if spec.bias else None
            return weight.index_select(0, order.to(weight.device)), bias

        return read
