"""Between pages and payloads. A payload is its parts end to end, with zeros for unused slots.

`read` and `write` touch pages, so only the engine's thread calls them. The rest is for others.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvlens.cache.hashing import NO_PARENT
from kvlens.cache.pool import Pool
from kvlens.engine.runner import Runner
from kvlens.engine.tiers.entries import BLOCK, HEADER, Bytes, Name
from kvlens.engine.tiers.slots import WORD, Owners, decoder_owners, draft_owners
from kvlens.model.storage import Frames, HiddenPages

# Where some entries are: the blocks' pages, or [page, frame] for windows and states.
Places = NDArray[np.int32]
BATCH_BYTES = 4 << 20


class Part(NamedTuple):
    read: Callable[[Places], Bytes]  # [entry, byte], valid after a fence
    write: Callable[[Places, Bytes], None]
    owners: Owners
    has_position_0: bool = True


class Payload:
    """Of one kind of entry."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        ends = np.cumsum([part.owners.size * WORD().itemsize for part in parts])
        self._cuts, self.size = ends[:-1], int(ends[-1])
        self._last_owners = [int(part.owners.max()) for part in parts]
        self.batch = max(BATCH_BYTES // self.size, 1)  # entries that are moved at once

    def read(self, places: Places) -> list[Bytes]:
        return [part.read(places) for part in self._parts]

    def write(self, places: Places, parts: list[Bytes]) -> None:
        for part, data in zip(self._parts, parts, strict=True):
            part.write(places, data)

    def join(self, name: Name, rows: list[Bytes]) -> Bytes:
        """An entry, with room for its header, from its row in each part."""
        entry = np.concatenate([np.empty(HEADER.size, np.uint8), *rows])
        pieces = np.split(entry[HEADER.size :], self._cuts)
        for part, piece, last in zip(self._parts, pieces, self._last_owners, strict=True):
            if last >= len(name.tokens):
                np.putmask(piece.view(WORD), part.owners >= len(name.tokens), 0)
            if name.parent == NO_PARENT and not part.has_position_0:
                np.putmask(piece.view(WORD), part.owners == 0, 0)
        return entry

    def split(self, payloads: list[Bytes]) -> list[Bytes]:
        """As `write` takes them."""
        bounds = zip([0, *self._cuts], [*self._cuts, self.size], strict=True)
        return [np.stack([payload[start:end] for payload in payloads]) for start, end in bounds]


def payloads(runner: Runner, pool: Pool) -> dict[str, Payload]:
    """By the group in an entry's name."""
    owners, hidden, parts = decoder_owners(runner), runner.hidden, []
    if "kv" in owners:
        parts.append(_in_frames(runner.frames, owners.pop("kv"), pool.block_frames.__getitem__))
    for _, rows in sorted(hidden.rows.items()):
        parts.append(_on_host(rows.view(torch.uint8).numpy(), hidden.block_size))
    parts.append(_scores(hidden))
    if head := runner.eagle and runner.eagle.head:
        draft = _in_frames(head.frames, draft_owners(runner, head))
        parts.append(draft._replace(has_position_0=False))
    beside = {group: Payload([_in_frames(runner.frames, own)]) for group, own in owners.items()}
    return {BLOCK: Payload(parts), **beside}


def _in_frames(
    frames: Frames, owners: Owners, locate: Callable[[Places], Places] = np.asarray
) -> Part:
    def read(places: Places) -> Bytes:
        return frames.read(locate(places).ravel()).numpy().reshape(len(places), -1)

    def write(places: Places, data: Bytes) -> None:
        frames.write(locate(places).ravel(), torch.from_numpy(data).view(-1, frames.stored_bytes))

    return Part(read, write, owners)


def _scores(hidden: HiddenPages) -> Part:
    slots = hidden.scores.view(np.uint8).reshape(len(hidden.scores), -1)
    part = _on_host(slots, hidden.block_size)

    def read(pages: Places) -> Bytes:
        scores = part.read(pages).view(hidden.scores.dtype)
        scores[scores["rank"] == 0] = 0  # the rest of it is some earlier token's
        return scores.view(np.uint8)

    return part._replace(read=read)


def _on_host(rows: Bytes, block_size: int) -> Part:
    """`rows` is [slot, byte]."""
    pages = rows.reshape(len(rows) // block_size, -1)
    owners = np.repeat(np.arange(block_size, dtype=np.int16), rows.shape[1] // WORD().itemsize)
    return Part(pages.__getitem__, pages.__setitem__, owners)
