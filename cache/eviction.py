"""Which unheld block or page goes next, and a bounded memory of those that went."""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple

from kvlens.cache.tree import Block, Page

if TYPE_CHECKING:  # a lease holds pages through the shelf, which needs this module
    from kvlens.cache.lease import Lease


class Stamp(NamedTuple):
    """When the latest sequence to end ran, by the policy's clock."""

    began: int = 0
    ended: int = 0


class Lru:
    """Blocks and saved pages that no sequence holds, least recently used first.

    Whoever holds one holds its ancestors, and lets go from the leaf up, so each comes before its
    parent.
    """

    def __init__(self, block_frames: int) -> None:
        self._block_frames, self.stamp = block_frames, Stamp()
        self.entries: OrderedDict[Block | Page, Stamp] = OrderedDict()
        self.blocks = self._page_frames = 0
        self.pages: Counter[str] = Counter()  # by group

    @property
    def frames(self) -> int:
        return self.blocks * self._block_frames + self._page_frames

    def add(self, blocks: Sequence[Block]) -> None:
        entries, stamp = self.entries, self.stamp
        for block in blocks:
            entries[block] = stamp
        self.blocks += len(blocks)

    def remove(self, blocks: Sequence[Block]) -> None:
        entries = self.entries
        for block in blocks:
            del entries[block]
        self.blocks -= len(blocks)

    def add_page(self, page: Page) -> None:
        self.entries[page] = self.stamp
        self.pages[page.group] += 1
        self._page_frames += len(page.frames)

    def discard_page(self, page: Page) -> None:
        if self.entries.pop(page, None):
            self.pages[page.group] -= 1
            self._page_frames -= len(page.frames)

    def victims(self, count: int) -> list[Block] | Page:
        """A page; or about `count` blocks of one namespace, each before its parent."""
        blocks: list[Block] = []
        for entry in islice(self.entries, count):
            if isinstance(entry, Page):
                return blocks or entry
            if blocks and entry.namespace is not blocks[0].namespace:
                break
            blocks.append(entry)
        return blocks

    def begin(self, lease: "Lease", tokens: int) -> None:
        """For a policy that learns, as are the next three: a lease holds its match."""

    def end(self, lease: "Lease", generated: int | None) -> None:
        """It is about to let go of its blocks."""

    def forget(self, hashes: Sequence[bytes]) -> None:
        """These blocks were cleared."""

    def restart(self) -> None:
        """Everything was cleared, so what follows should not depend on what went before."""


Exit = Literal["evicted", "cleared", "partial_block"]  # the last was never kept


class Departure(NamedTuple):
    reason: Exit
    time: float


class History:
    def __init__(self, limit: int) -> None:
        self._room = limit
        self.departures: dict[bytes, Departure] = {}  # by hash
        self._batches: deque[tuple[Departure, list[bytes]]] = deque()  # oldest first

    def note(self, hashes: list[bytes], reason: Exit) -> None:
        departures, departure = self.departures, Departure(reason, time.time())
        for digest in hashes:
            departures[digest] = departure
        self._batches.append((departure, hashes))
        self._room -= len(hashes)
        while self._room + len(self._batches[0][1]) <= 0:
            departure, hashes = self._batches.popleft()
            self._room += len(hashes)
            for digest in hashes:
                if departures.get(digest) is departure:  # or it has come back and gone again
                    del departures[digest]
