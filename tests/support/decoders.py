"""A decoder with no engine, whose frames are shuffled and hold NaN until they are written."""

from functools import partial

import numpy as np
import torch

from kvlens.model.architectures import read_spec
from kvlens.model.batch import Batch, Chunk, Pages, States
from kvlens.model.checkpoint import SafetensorsCheckpoint
from kvlens.model.decoder import Decoder, Weights
from kvlens.model.layout import Layout
from kvlens.model.loader import Loader
from kvlens.model.storage import Frames
from support.checkpoints import MAX_TOKENS

SEQUENCES, STATES = 3, 24  # that the frames have room for


class Bare:
    def __init__(
        self, folder, ops, block_size=16, rows=MAX_TOKENS, checkpoint=None, quantized=False
    ):
        spec = read_spec(folder)
        self.layout = layout = Layout(spec, ops, block_size, MAX_TOKENS)
        checkpoint = checkpoint or SafetensorsCheckpoint(folder)
        weights = Weights(spec, checkpoint, ops, MAX_TOKENS, partial(Loader, quantized=quantized))
        self.decoder = Decoder(weights, Batch(layout, rows, 8))
        count = SEQUENCES * layout.tables * MAX_TOKENS // block_size + STATES * layout.state_frames
        self.frames = Frames(layout, 1 + count)
        self.frames.tensor.view(torch.uint8).fill_(0xFF)  # NaN in every dtype
        self.final = len(spec.layers)
        self.decoder.attach(self.frames.tensor, frozenset([self.final]))
        self._free = np.random.default_rng(0).permutation(count).astype(np.int32) + 1

    def take(self, count):
        taken, self._free = np.split(self._free, [count])
        assert len(taken) == count
        return taken

    def run(self, *chunks):
        """The final hidden states."""
        return self.decoder.forward(chunks, frozenset([self.final]))[self.final].cpu().clone()

    def everything(self, tokens):
        """Every hidden state of a sequence, then its logits."""
        decoder, taps = self.decoder, range(self.final + 1)
        states = decoder.forward([Text(self, tokens).chunk(0, len(tokens))], frozenset(taps))
        parts = states[self.final].split(decoder.ops.logit_rows)
        logits = torch.cat([decoder.logits(part).cpu().clone() for part in parts])
        return [*(states[tap].float().cpu().clone() for tap in taps), logits]


class Text:
    """A sequence's tokens, its frames, and the states saved for it, by length."""

    def __init__(self, bare, tokens):
        self.bare, self.tokens, self.states = bare, tokens, {0: None}
        blocks = -(-len(tokens) // bare.layout.block_size)
        groups = bare.layout.attention
        self.frames = [bare.take(blocks * group.frames).reshape(blocks, -1) for group in groups]

    def chunk(self, start, end, saves=(), write_from=0):
        """As the cache would, it gives blocks before the window as frame 0, which stays NaN."""
        layout, pages = self.bare.layout, []
        for group, frames in zip(layout.attention, self.frames, strict=True):
            held = frames[: -(-end // layout.block_size)].copy()
            held[: max(start - (group.window or end) + 1, 0) // layout.block_size] = 0
            pages.append(Pages(held, write_from))
        states = None
        if layout.state_frames:
            targets = {length: self.bare.take(layout.state_frames) for length in saves}
            states = States(self.states[start], targets)
            self.states |= targets
        return Chunk(self.tokens[start:end], start, pages, states)
