"""The rows of one forward pass, in tensors that stay in place from step to step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlens.model.layout import Layout

NO_SLOT = NO_STATE = -1
MAX_SAVES = 6  # states that one chunk may save


class Pages(NamedTuple):
    """One sequence's, in one attention group."""

    # [block, frames in a page], through the chunk's last token. Blocks wholly before the window
    # of the chunk's first row are never read.
    frames: NDArray[np.int32]
    write_from: int = 0  # earlier positions are replayed: their pages are shared, and only read


class States(NamedTuple):
    """One sequence's recurrent states, each a list of frames."""

    source: NDArray[np.int32] | None  # the state after `start` tokens, only read; None for zeros
    saves: dict[int, NDArray[np.int32]]  # by length in (start, end]: where that state goes


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[Pages]  # in the order of the layout's attention groups
    states: States | None = None
    draw: int | None = None  # if given, the one token is a stand-in for this one of those drawn


class Table(NamedTuple):
    """One frame of each page of an attention group, which is a page to the layers in it."""

    pages: Tensor  # [chunk, block] in int32; a row's owner says which chunk
    slots: Tensor  # [row]: frame * page_tokens + offset, where its key and value go, or NO_SLOT


class Batch:
    """Rows past the last chunk's are padding: they have no slot, and attend to nothing."""

    def __init__(self, layout: Layout, max_rows: int, max_chunks: int) -> None:
        self.layout, self.max_rows, self.max_chunks = layout, max_rows, max_chunks
        self.block_size, self.max_tokens = layout.block_size, layout.max_tokens
        place = layout.ops.device.place
        self._per_row = torch.zeros(4 + layout.tables, max_rows, dtype=torch.int64, device=place)
        # `saves` is the row of `states` that takes the state after this row, or NO_STATE.
        self.tokens, self.positions, self.owners, self.saves, *slots = self._per_row
        # [chunk]: its first row, the one after its last, and the row of `states` that it starts
        # from, or NO_STATE for zeros. Unused chunks come last, and start and end at 0.
        self._per_chunk = self._per_row.new_zeros(3, max_chunks)
        self.starts, self.ends, self.sources = self._per_chunk
        blocks = -(-self.max_tokens // self.block_size)
        self._pages = self._per_row.new_zeros(layout.tables, max_chunks, blocks, dtype=torch.int32)
        self.tables = [Table(*pair) for pair in zip(self._pages, slots, strict=True)]
        # [state, frame] in int32
        self.states = self._pages.new_zeros(max_chunks * (1 + MAX_SAVES), layout.state_frames)

    def load(self, chunks: Sequence[Chunk], size: int, drawn: Tensor | None = None) -> None:
        """Lay the chunks out in order, in `size` rows. `drawn` is on the device."""
        tokens: list[int] = []
        positions: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
        counts = np.array([len(chunk.tokens) for chunk in chunks], np.int64)
        owners, at = np.repeat(np.arange(len(chunks)), counts), np.array(positions, np.int64)
        per_row = np.zeros((len(self._per_row), size), np.int64)
        per_row[3:] = NO_SLOT
        per_row[:3, : len(tokens)] = tokens, at, owners
        per_chunk, ends = np.zeros(self._per_chunk.shape, np.int64), np.cumsum(counts)
        per_chunk[:2, : len(chunks)], per_chunk[2] = (ends - counts, ends), NO_STATE
        if chunks:
            per_row[4:, : len(tokens)] = self._load_pages(chunks, owners, at)
            self._load_states(chunks, per_chunk[0], per_chunk[2], per_row[3])
        self._per_row[:, :size] = self._upload(per_row)
        self._per_chunk.copy_(self._upload(per_chunk))

        stand_ins = [
            (end - 1, c.draw) for c, end in zip(chunks, ends, strict=True) if c.draw is not None
        ]
        if stand_ins:
            assert drawn is not None
            rows, draws = self._upload(np.array(stand_ins)).T
            self.tokens.index_copy_(0, rows, drawn.index_select(0, draws))

    def _load_pages(
        self, chunks: Sequence[Chunk], owners: NDArray[np.int64], positions: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Returns the slots, as [table, row]."""
        width = max(len(pages.frames) for chunk in chunks for pages in chunk.pages)
        tables = np.zeros((self.layout.tables, len(chunks), width), np.int32)
        write_from, first = np.empty(tables.shape[:2], np.int64), 0
        for index, group in enumerate(self.layout.attention):
            own = slice(first, first := first + group.frames)
            members = [chunk.pages[index] for chunk in chunks]
            write_from[own] = [pages.write_from for pages in members]
            for owner, (frames, _) in enumerate(members):
                tables[own, owner, : len(frames)] = frames.T
        self._pages[:, : len(chunks), :width] = self._upload(tables)
        blocks, offsets = np.divmod(positions, self.block_size)
        unwritten, shard = positions < write_from[:, owners], self.layout.heads.shard
        if shard.ranks > 1:
            offsets, keepers = np.divmod(offsets, shard.ranks)
            unwritten |= keepers != shard.rank
        slots = tables[:, owners, blocks].astype(np.int64) * self.layout.page_tokens + offsets
        return np.where(unwritten, NO_SLOT, slots)

    def _load_states(
        self,
        chunks: Sequence[Chunk],
        starts: NDArray[np.int64],
        sources: NDArray[np.int64],
        saves: NDArray[np.int64],
    ) -> None:
        """Fills in `sources` and `saves`."""
        states: list[NDArray[np.int32]] = []
        for owner, chunk in enumerate(chunks if self.layout.state_frames else ()):
            assert chunk.states is not None
            if chunk.states.source is not None:
                sources[owner] = len(states)
                states.append(chunk.states.source)
            for length, frames in chunk.states.saves.items():
                assert 0 < length - chunk.start <= len(chunk.tokens)
                saves[starts[owner] + length - chunk.start - 1] = len(states)
                states.append(frames)
        if states:
            self.states[: len(states)] = self._upload(np.array(states, np.int32))

    def _upload(self, values: NDArray[np.integer]) -> Tensor:
        return self.layout.ops.device.upload(torch.from_numpy(values))
