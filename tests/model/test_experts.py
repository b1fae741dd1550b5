"""Experts against float64 torch, and each row against the same row in another batch."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from kvlens.model.batch import Batch, Chunk
from kvlens.model.int8 import quantize
from kvlens.model.ops.interface import ExpertWeights
from kvlens.model.spec import Activation, ClampedGate, ExpertsSpec, LinearSpec, Stored
from support.devices import OP_DEVICES
from support.ops import NO_PAGES, check_close, layout_of, noise, placed, variation

pytestmark = pytest.mark.parametrize("device", OP_DEVICES)

WIDTH, INNER, SCALE = 75, 41, 0.25


class Mixing:
    def __init__(
        self,
        ops,
        count,
        chosen,
        renormalize=True,
        activation=Activation.SILU,
        groups=(1, 1),
        prepare=torch.clone,
    ):
        self.ops, bias = ops, isinstance(activation, ClampedGate)
        shapes = (count, WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER)
        router, up, down = (LinearSpec({"": outputs}, inputs, bias) for outputs, inputs in shapes)
        self.spec = ExpertsSpec(
            router, chosen, renormalize, up, down, activation, Stored.APART, None, *groups
        )
        self.up = noise(count, 2 * INNER, WIDTH) / 4, noise(count, 2 * INNER) * bias
        self.down = noise(count, WIDTH, INNER) / 8, noise(count, WIDTH) * bias

        def stack(weights, biases, gated):
            return ops.stack(
                lambda e: (prepare(weights[e]), biases[e] if bias else None), count, gated
            )

        down = replace(stack(*self.down, False), scale=SCALE)
        self.weights = ExpertWeights(self.spec, stack(*self.up, True), down)

    def step(self, x, logits, padding=0):
        """The rows' residual starts as x."""
        ops, rows = self.ops, len(x)
        batch = Batch(layout_of(ops, [], 256), rows + padding, 1)
        batch.load([Chunk([0] * rows, 0, NO_PAGES)], rows + padding)
        x, logits = (
            functional.pad(part, (0, 0, 0, padding), value=torch.nan) for part in (x, logits)
        )
        out = placed(ops, x)
        ops.mix_experts(
            placed(ops, x, ops.operand_dtype), placed(ops, logits), self.weights, batch, out
        )
        return out[:rows].cpu()

    def reference(self, x, logits):
        spec, x = self.spec, x.double()
        grouped = logits.unflatten(1, (spec.groups, -1))
        unused = grouped.amax(2).argsort(dim=1, descending=True, stable=True)[
            :, spec.chosen_groups :
        ]
        allowed = grouped.clone()
        allowed[torch.arange(len(x))[:, None], unused] = -torch.inf
        ids = allowed.flatten(1).argsort(dim=1, descending=True, stable=True)[:, : spec.chosen]
        weights = logits.double().softmax(1).gather(1, ids)
        if spec.renormalize:
            weights /= weights.sum(1, keepdim=True)
        gate, value = (x @ self.up[0].double().mT + self.up[1][:, None]).chunk(2, 2)
        inner = functional.silu(gate) * value
        if isinstance(spec.activation, ClampedGate):
            alpha, limit = spec.activation.alpha, spec.activation.limit
            gate = gate.clamp(max=limit)
            inner = gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + 1)
        outputs = inner @ self.down[0].double().mT + self.down[1][:, None]
        terms = outputs[ids, torch.arange(len(x))[:, None]] * weights[:, :, None]
        return x + SCALE * terms.sum(1)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (40, (6, 2, False)),
        (40, (5, 3, True, ClampedGate(1.702, 2.0))),
        (9, (19, 1)),
        (150, (2, 2)),  # an expert has more rows than one block holds
        (20, (15, 4, False, Activation.SILU, (5, 2))),
    ],
    ids=["all logits", "clamped", "mostly idle", "crowded", "groups"],
)
def test_experts(ops, rows, settings):
    mixing = Mixing(ops, *settings)
    x, logits = noise(rows, WIDTH), noise(rows, mixing.spec.count)
    whole = mixing.step(x, logits)
    check_close(whole, mixing.reference(x, logits), ops.operand_dtype)
    for count in (1, 7):
        assert mixing.step(x[-count:], logits[-count:]).equal(whole[-count:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about the padding
@pytest.mark.parametrize(("rows", "count"), [(9, 5), variation(150, 2)])
def test_int8_experts(ops, costly, rows, count):
    mixing = Mixing(ops, count, 2, activation=ClampedGate(1.702, 2.0), prepare=quantize)
    x, logits = noise(rows, WIDTH), noise(rows, count)
    whole, added = mixing.step(x, logits), mixing.reference(x, logits) - x
    errors = (whole - x - added).norm(dim=1) / added.norm(dim=1)
    assert 0.005 < errors.min() < errors.max() < 0.04
    x[0], padding = torch.nan, 3 if ops.batch_sizes(2) else 0
    assert mixing.step(x[:7], logits[:7], padding)[1:].equal(whole[1:7])


groups = pytest.mark.parametrize("groups", [(1, 1), (3, 1)], ids=str)


@groups
def test_ties_go_to_the_lowest_id(ops, groups):
    mixing, x = Mixing(ops, 6, 2, groups=groups), noise(3, WIDTH)
    logits = torch.tensor([[0.0, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0], [-1, 0, -1, 0, 0, 2]])
    check_close(mixing.step(x, logits), mixing.reference(x, logits), ops.operand_dtype)


@groups
def test_a_row_of_nans_harms_no_other(ops, groups):
    mixing, x, logits = Mixing(ops, 6, 2, groups=groups), noise(4, WIDTH), noise(4, 6)
    clean = mixing.step(x, logits)
    x[1], logits[1], logits[2] = torch.nan, torch.nan, -torch.inf
    padding = 12 if ops.batch_sizes(2) else 0
    assert mixing.step(x, logits, padding)[::3].equal(clean[::3])
