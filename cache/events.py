"""What happens to blocks, noted only in namespaces that somebody is watching."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from kvlens.cache.geometry import Geometry
from kvlens.cache.hashing import Namespace
from kvlens.cache.journal import PUBLIC, Journal, KvEvent
from kvlens.cache.shapes import Shape
from kvlens.cache.tree import Block

Kind = Literal["stored", "hit", "evicted", "replaced", "cleared", "dropped"]


@dataclass
class Event(Shape):
    type: Kind
    """`replaced`: a partial block gave way to a longer one. `cleared`: these blocks and all under
    them were deleted; all the caller's if there are no hashes. `dropped`: events were lost because
    the caller read too slowly."""
    time: float
    hashes: list[str]
    tokens: int


class Events:
    def __init__(self) -> None:
        self.watched: set[Namespace] = set()
        self._noted: list[tuple[Namespace, Event]] = []
        self._journal: Journal | None = None

    def keep_journal(self, geometry: Geometry) -> None:
        self._journal = Journal(geometry)

    def note(
        self, kind: Kind, namespace: Namespace, blocks: Collection[Block], tokens: int | None = None
    ) -> None:
        """Call it once the blocks have entered the tree, or before they leave it."""
        if self._journal and namespace == PUBLIC:
            self._journal.note(kind, blocks)
        if not self.watched or namespace not in self.watched:
            return
        last = self._noted[-1] if self._noted else None
        if not (
            kind in ("stored", "evicted") and last and (last[0], last[1].type) == (namespace, kind)
        ):
            self._noted.append((namespace, Event(kind, time.time(), [], 0)))
        event = self._noted[-1][1]
        event.hashes += (block.hash.hex() for block in blocks)
        event.tokens += sum(len(block.tokens) for block in blocks) if tokens is None else tokens

    def take(self) -> list[tuple[Namespace, Event]]:
        noted, self._noted = self._noted, []
        return noted

    def take_journal(self) -> list[KvEvent]:
        return self._journal.take() if self._journal else []
