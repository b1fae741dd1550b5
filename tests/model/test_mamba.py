"""Mamba-2's ops against float64 torch, and each row against the same row resumed from a state."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvlens.model.batch import Batch, Chunk, States
from kvlens.model.ops.interface import MambaWeights, StatePart
from kvlens.model.spec import MambaSpec
from kvlens.model.storage import Frames
from support.devices import OP_DEVICES
from support.ops import NO_PAGES, check_close, layout_of, noise, placed

pytestmark = pytest.mark.parametrize("device", OP_DEVICES)

LENGTH, STATES = 40, 8
# heads, head_dim, state_size, groups, taps
SHAPES = [(4, 10, 7, 2, 4), (2, 64, 128, 1, 4), (3, 176, 2, 1, 2)]


class Recurring:
    """The second of two Mamba layers, a store that is all NaN, and a sequence's projected rows."""

    def __init__(self, ops, shape, block_size=16):
        self.ops = ops
        self.spec = spec = MambaSpec("", *shape, True, (0.02, 1.5), 0.0, None, None)
        self.layout = layout_of(ops, [spec, spec], 16 * block_size, block_size)
        count = STATES * self.layout.state_frames
        self.states = (
            np.random.default_rng(0).permutation(count).astype(np.int32).reshape(STATES, -1)
        )
        self.store = Frames(self.layout, count).tensor.flatten(0, 1).view(torch.float32)
        self.store.fill_(torch.nan)
        self.projected = noise(LENGTH, spec.inner + spec.channels + spec.heads)
        step_bias, rates, skips = noise(3, spec.heads)
        taps, conv_bias = noise(spec.taps, spec.channels), noise(spec.channels)
        self.values = taps, conv_bias, step_bias - 1, -(rates - 2).exp(), skips
        self.weights = MambaWeights(spec, *map(ops.constant, self.values))

    def parts(self, projected):
        return projected.tensor_split([self.spec.inner, -self.spec.heads], 1)

    def step(self, *spans, padding=0):
        """A span is (start, end, the state to start from, {length: the state to save it in})."""
        ops, spec, chunks = self.ops, self.spec, []
        for start, end, source, saves in spans:
            saves = {length: self.states[state] for length, state in saves.items()}
            states = States(None if source is None else self.states[source], saves)
            chunks.append(Chunk([0] * (end - start), start, NO_PAGES, states))
        rows = torch.cat([self.projected[start:end] for start, end, *_ in spans])
        size = len(rows) + padding
        batch = Batch(self.layout, size, len(spans) + 1)
        batch.load(chunks, size)
        state = StatePart(batch, self.store, self.layout.state_offsets[1])
        padded = functional.pad(rows, (0, 0, 0, padding), value=torch.nan)
        gate, signal, steps = self.parts(placed(ops, padded))
        x, out = (ops.buffer(size, width, torch.float32) for width in (spec.channels, spec.inner))
        ops.convolve(signal, self.weights, state, x)
        ops.recur(x, steps, gate, self.weights, state, out)
        return out[: len(rows)].cpu()

    def reference(self):
        spec, (gate, signal, steps) = self.spec, self.parts(self.projected.double())
        taps, conv_bias, step_bias, rates, skips = (part.double() for part in self.values)
        windows = functional.pad(signal, (0, 0, spec.taps - 1, 0)).unfold(0, spec.taps, 1)
        convolved = functional.silu((windows * taps.T).sum(2) + conv_bias)
        x = convolved[:, : spec.inner].view(LENGTH, spec.heads, -1)
        shared = convolved[:, spec.inner :].view(LENGTH, 2, spec.groups, -1)
        b, c = shared.repeat_interleave(spec.heads // spec.groups, 2).unbind(1)
        steps = functional.softplus(steps + step_bias).clamp(*spec.step_limits)
        state, outputs = 0, []
        for t in range(LENGTH):
            push = (steps[t, :, None] * x[t])[:, :, None] * b[t, :, None]
            state = state * (steps[t] * rates).exp()[:, None, None] + push
            outputs.append((state * c[t, :, None]).sum(2) + skips[:, None] * x[t])
        return torch.stack(outputs).flatten(1) * functional.silu(gate)

    def bits(self, state):
        return self.store[:, self.states[state].tolist()].view(torch.int32).cpu()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mamba(device, ops, costly, shape):
    if device == "interpreter" and shape == SHAPES[-1]:
        pytest.skip("it takes the interpreter half a minute")
    first = Recurring(ops, shape)
    whole = first.step((0, LENGTH, None, {1: 0, 2: 1, 16: 2, 17: 3, 37: 4, LENGTH: 5}))
    check_close(whole, first.reference(), torch.float32)

    spans = [(2, 3, 1, {}), (37, LENGTH, 4, {}), (0, 2, None, {}), (1, 20, 0, {}), (16, 18, 2, {})]
    assert first.step(*spans).equal(torch.cat([whole[start:end] for start, end, *_ in spans]))

    # Chunks that are shorter than the convolution carry part of its state over.
    chunked, ends = Recurring(ops, shape, block_size=64), [0, 1, 2, 4, 21, 22, LENGTH]
    for index, (start, end) in enumerate(pairwise(ends)):
        rows = chunked.step((start, end, index - 1 if start else None, {end: index}))
        assert rows.equal(whole[start:end])


def test_only_the_layers_part_of_a_saved_state_is_written(ops, costly):
    layer = Recurring(ops, SHAPES[0])
    layer.step((0, 5, None, {5: 0}))
    source, padding = layer.bits(0), 9 if ops.batch_sizes(2) else 0
    layer.step((5, 9, 0, {7: 1}), (5, 6, 0, {}), padding=padding)
    assert layer.bits(0).equal(source)
    assert layer.store[:, layer.states[2:].flatten().tolist()].isnan().all()
    values = layer.bits(1).view(torch.float32).transpose(0, 1).flatten()
    floats, offset = ops.state_floats(layer.spec), layer.layout.state_offsets[1]
    before, own, after = values.tensor_split([offset, offset + floats])
    assert before.isnan().all() and own.isfinite().any() and after.isnan().all()
