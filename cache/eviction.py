"""Which unheld block or page goes next, and a bounded memory of those that went."""

import time
from collections import Counter, OrderedDict
from typing import Literal, NamedTuple

from kvlens.cache.tree import Block, Page

Eviction = Literal["adaptive", "lru"]


class Lru:
    """Blocks and saved pages that no sequence holds, least recently used first.

    Whoever holds one holds its ancestors, and lets go from the leaf up, so each comes before its
    parent.
    """

    def __init__(self, block_frames: int) -> None:
        self._block_frames = block_frames
        self.entries: OrderedDict[Block | Page, None] = OrderedDict()
        self.blocks = self.frames = 0
        self.pages: Counter[str] = Counter()  # by group

    def add(self, entry: Block | Page) -> None:
        self.entries[entry] = None
        self._count(entry, 1)

    def discard(self, entry: Block | Page) -> None:
        if entry in self.entries:
            del self.entries[entry]
            self._count(entry, -1)

    def victim(self) -> Block | Page:
        return next(iter(self.entries))

    def _count(self, entry: Block | Page, change: int) -> None:
        if isinstance(entry, Block):
            self.blocks += change
            self.frames += change * self._block_frames
        else:
            self.pages[entry.group] += change
            self.frames += change * len(entry.frames)


Exit = Literal["evicted", "cleared", "partial_block"]  # the last was never kept


class Departure(NamedTuple):
    reason: Exit
    time: float


class History:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.departures: OrderedDict[bytes, Departure] = OrderedDict()  # by hash, oldest first

    def note(self, digest: bytes, reason: Exit) -> None:
        self.departures[digest] = Departure(reason, time.time())
        self.departures.move_to_end(digest)
        if len(self.departures) > self._limit:
            self.departures.popitem(last=False)
