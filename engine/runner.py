"""Runs a plan through the decoder, and keeps the hidden states that come out."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvlens.engine.request import Rows
from kvlens.engine.scheduler import Plan, Span
from kvlens.engine.sequence import Sequence
from kvlens.model.batch import Chunk, Pages
from kvlens.model.decoder import Decoder
from kvlens.model.storage import Frames, HiddenPages, indices

KV, HIDDEN = 0, 1  # the order of the token groups
GATHER_ROWS = 1024


class Forward(NamedTuple):
    spans: list[Span]  # in the order of their rows
    final: Tensor | None  # [row, width] on the device, until the next launch
    states: dict[int, Tensor]  # by layer: [row, width], on its way to the host


class Runner:
    def __init__(self, decoder: Decoder, kv: Frames, hidden: HiddenPages) -> None:
        self.decoder, self.kv, self.hidden = decoder, kv, hidden
        self.cached_layers = frozenset(hidden.rows)

    def launch(self, plan: Plan, drawn: Tensor | None) -> Forward:
        """`drawn` has the tokens of the step in flight, which only the device knows."""
        for source, target in plan.copies:
            self.kv.copy(np.array([source[KV]]), np.array([target[KV]]))
            self.hidden.copy(source[HIDDEN], target[HIDDEN])
        if not plan.spans:
            return Forward([], None, {})
        # Sorted, sequences that share a prefix are neighbours, and attend to it together.
        spans = sorted(plan.spans, key=lambda span: span.lease.pages[KV])
        chunks = [
            Chunk(
                seq.tokens[start:end] or [0],
                start,
                [Pages(np.array(lease.pages[KV], np.int32)[:, None], lease.served)],
                draw=seq.drawing,
            )
            for seq, lease, start, end in spans
        ]
        taps = self.cached_layers.union(*(span.sequence.taps for span in spans))
        states = self.decoder.forward(chunks, taps, drawn)
        download = self.decoder.ops.device.download
        return Forward(spans, states[max(taps)], {tap: download(states[tap]) for tap in taps})

    def land(self, forward: Forward) -> list[Span]:
        """Store the hidden states, which must have arrived. Returns the spans that still count."""
        rows: list[int] = []
        slots: list[int] = []
        row = 0
        for sequence, lease, start, end in forward.spans:
            row += end - start
            if lease.released:
                continue
            first_new = max(start, lease.served)
            rows += range(row - (end - first_new), row)
            slots += self.hidden.slots(lease.pages[HIDDEN], first_new, end)
            if sequence.hidden and sequence.taps and sequence.tapped < end:
                unseen = slice(row - (end - sequence.tapped), row)
                for layer in sequence.taps:
                    sequence.hidden.add(layer, sequence.tapped, forward.states[layer][unseen])
                sequence.tapped = end
        if rows:
            sources, targets = indices(rows), indices(slots)
            self.hidden.scores["rank"][targets.numpy()] = 0
            for layer, stored in self.hidden.rows.items():
                stored.index_copy_(0, targets, forward.states[layer].index_select(0, sources))
        return [span for span in forward.spans if not span.lease.released]

    def hidden_states(self, sequence: Sequence) -> dict[int, Rows]:
        collector, length = sequence.hidden, len(sequence.tokens)
        if collector is None:
            return {}
        pages = sequence.lease.pages[HIDDEN]
        for start in range(collector.first_position, length, GATHER_ROWS):
            slots = indices(self.hidden.slots(pages, start, min(start + GATHER_ROWS, length)))
            for layer in self.cached_layers.intersection(collector.query.layers):
                collector.add(layer, start, self.hidden.rows[layer].index_select(0, slots))
        return collector.result(length)
