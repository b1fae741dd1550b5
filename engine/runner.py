"""Runs a plan through the decoder, and keeps the hidden states that come out."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvlens.cache.prefix_cache import PrefixCache
from kvlens.engine.request import Rows
from kvlens.engine.scheduler import Span
from kvlens.engine.sequence import Sequence
from kvlens.engine.speculation.eagle import Eagle
from kvlens.model.batch import Chunk, Pages, States
from kvlens.model.decoder import Decoder
from kvlens.model.storage import Frames, HiddenPages, indices

GATHER_ROWS = 1024


class Forward(NamedTuple):
    spans: list[Span]  # in the order of their rows
    final: Tensor | None  # [row, width] on the device, until the next launch
    states: dict[int, Tensor]  # by layer: [row, width], on its way to the host


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        cache: PrefixCache,
        frames: Frames,
        hidden: HiddenPages,
        eagle: Eagle | None,
    ) -> None:
        self.decoder, self._cache = decoder, cache
        self.frames, self.hidden, self.eagle = frames, hidden, eagle
        self.cached_layers = frozenset(hidden.rows)

    def copy_pages(self) -> None:
        """Those that the cache has asked for. This must come before any page is written."""
        for source, target, blocks in self._cache.take_copies():
            self.frames.copy(source, target)
            if blocks:
                self.hidden.copy(*blocks)
            if blocks and self.eagle:
                self.eagle.head.frames.copy(*np.array(blocks, np.int32)[:, None])

    def launch(self, spans: list[Span], drawn: Tensor | None) -> Forward:
        """`drawn` has the tokens of the step in flight, which only the device knows."""
        if not spans:
            return Forward([], None, {})
        # Sorted, sequences that share a prefix are neighbours, and attend to it together.
        spans = sorted(spans, key=lambda span: span.lease.pages)
        taps = self.cached_layers.union(*(span.sequence.taps for span in spans))
        states = self.decoder.forward(list(map(self._chunk, spans)), taps, drawn)
        download = self.decoder.ops.device.download
        return Forward(spans, states[max(taps)], {tap: download(states[tap]) for tap in taps})

    def land(self, forward: Forward) -> list[Span]:
        """Store the hidden states, which must have arrived. Returns the spans that still count."""
        rows: list[int] = []
        slots: list[int] = []
        fresh: list[tuple[Sequence, int, int]] = []
        row = 0
        for span in forward.spans:
            sequence, lease, end = span.sequence, span.lease, span.kept
            shift, row = row - span.start, row + span.end - span.start  # from a position to its row
            if lease.released:
                continue
            first_new = max(span.start, lease.served)
            fresh.append((sequence, first_new, end))
            rows += range(first_new + shift, end + shift)
            slots += self.hidden.slots(lease.pages, first_new, end)
            if sequence.hidden and sequence.taps and sequence.tapped < end:
                unseen = slice(sequence.tapped + shift, end + shift)
                for layer in sequence.taps:
                    sequence.hidden.add(layer, sequence.tapped, forward.states[layer][unseen])
                sequence.tapped = end
        if rows:
            sources, targets = indices(rows), indices(slots)
            self.hidden.scores["rank"][targets.numpy()] = 0
            for layer, stored in self.hidden.rows.items():
                stored.index_copy_(0, targets, forward.states[layer].index_select(0, sources))
        if self.eagle:
            self.eagle.rebuild(fresh)
        return [span for span in forward.spans if not span.lease.released]

    def hidden_states(self, sequence: Sequence) -> dict[int, Rows]:
        collector, length = sequence.hidden, len(sequence.tokens)
        if collector is None:
            return {}
        pages = sequence.lease.pages
        for start in range(collector.first_position, length, GATHER_ROWS):
            slots = indices(self.hidden.slots(pages, start, min(start + GATHER_ROWS, length)))
            for layer in self.cached_layers.intersection(collector.query.layers):
                collector.add(layer, start, self.hidden.rows[layer].index_select(0, slots))
        return collector.result(length)

    def _chunk(self, span: Span) -> Chunk:
        sequence, lease, start, end = span[:4]
        tokens, draw = sequence.tokens[start:end], None
        if sequence.draft:
            tokens += sequence.draft.tokens
        elif end > len(sequence.tokens):
            tokens, draw = [*tokens, 0], sequence.drawing
        pages = [Pages(hold.table(), hold.written) for hold in lease.windows]
        if self._cache.geometry.block_frames:
            pages.insert(0, Pages(self._cache.pool.block_frames.take(lease.pages, 0), lease.served))
        states = States(*span.transitions[0]) if span.transitions else None
        return Chunk(tokens, start, pages, states, draw)
