"""Writes what sequences compute through to every tier.

It keeps no record of what a tier holds, since other servers and the tier's own eviction change
that. A sequence's new entries are sent; and when it ends, each tier is told that its whole path
was used, and is sent whatever of that it lacks.
"""

import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvlens.cache.groups import StateGroup
from kvlens.cache.hashing import NO_PARENT
from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.tree import Block, Frames, closest, find
from kvlens.engine.sequence import Sequence
from kvlens.engine.tiers.entries import BLOCK, Bytes, Name, Space, seal
from kvlens.engine.tiers.payloads import Payload
from kvlens.engine.tiers.tier import WAITING_NAMES, Tier
from kvlens.model.device import Device

QUEUED_BYTES = 256 << 20  # for one tier. Tiers share the bytes of the entries that they all get.
UPKEEP_BYTES = 12 << 10  # more than any store adds to an entry
Entry = tuple[Space, Name]


class Path(NamedTuple):
    space: Space
    names: list[Name]


class Parcel:
    """Copies of pages, which the first tier's thread to get to them makes into entries."""

    def __init__(
        self, payload: Payload, names: list[Entry], parts: list[Bytes], wait: Callable[[], None]
    ) -> None:
        self._payload, self._names, self._parts, self._wait = payload, names, parts, wait
        self._entries: dict[str, Bytes] = {}
        self._lock = threading.Lock()

    def entries(self) -> dict[str, Bytes]:
        with self._lock:
            if self._parts:
                self._wait()
                for (space, name), *rows in zip(self._names, *self._parts, strict=True):
                    self._entries[key := space.key(name)] = self._payload.join(name, rows)
                    seal(key, self._entries[key])
                self._parts = []
        return self._entries


class Saver:
    def __init__(
        self, cache: PrefixCache, payloads: dict[str, Payload], device: Device, tiers: list[Tier]
    ) -> None:
        self._cache, self._payloads, self._device, self._tiers = cache, payloads, device, tiers
        # Names, not pages: what is evicted or cleared before its turn is so left out.
        self._new: deque[Entry] = deque(maxlen=WAITING_NAMES)
        self._paths: deque[Path] = deque()
        self._states = {g.name for g in cache.geometry.groups if isinstance(g, StateGroup)}

    @property
    def backlog(self) -> int:
        return len(self._new) + len(self._paths)

    @property
    def ready(self) -> bool:
        """Whether `copy` has something to do."""
        lacking = any(tier.lacking and tier.queued_bytes < QUEUED_BYTES for tier in self._tiers)
        return bool(self.backlog or lacking)

    def note_blocks(self, sequence: Sequence, space: Space) -> None:
        """Those that have filled, but for any whose scores are still to come."""
        lease, size = sequence.lease, self._cache.block_size
        length = min(lease.served, sequence.unscored.start) if sequence.unscored else lease.served
        blocks = lease.blocks[sequence.saved // size : length // size]
        self._new += ((space, name_of(block)) for block in blocks)
        sequence.saved = max(sequence.saved, length // size * size)

    def note_release(self, sequence: Sequence, space: Space) -> None:
        lease, size, names = sequence.lease, self._cache.block_size, []
        # Not the lease's own blocks: its last may have stayed out of the tree, for a longer one.
        path, _ = self._cache.tree.longest_prefix(space.namespace, sequence.tokens[: lease.served])
        for block in path:
            start = block.depth * size
            names.append(name_of(block))
            if min(start + size, lease.served) > sequence.saved:
                self._new.append((space, names[-1]))
            for name in self._beside(block):
                names.append(name)
                if start + len(name.tokens) > sequence.resumed:
                    self._new.append((space, name))
        self._paths.append(Path(space, names))

    def copy(self, until: float) -> None:
        """Hand the tiers one batch, and more until that `time.perf_counter()`."""
        while self.ready:
            if self._new:
                self._send(self._new, self._tiers)
            for tier in self._tiers if not self._new else ():
                for path in self._paths if tier.queued_bytes < 2 * QUEUED_BYTES else ():
                    # Behind its new entries, or they would be sent twice.
                    tier.touch(path.space, self._fitting(path.names, tier))
                if tier.lacking and tier.queued_bytes < QUEUED_BYTES:
                    self._send(tier.lacking, [tier])
            if not self._new:
                self._paths.clear()
            if time.perf_counter() > until:
                return

    def _fitting(self, names: list[Name], tier: Tier) -> list[Name]:
        """The end of a path that is too long for a tier would only push out its start."""
        if (room := tier.counts.total_bytes) is None:
            return names
        ends = accumulate(self._payloads[name.group].size + UPKEEP_BYTES for name in names)
        return names[: bisect_right(list(ends), room)]

    def _send(self, queue: deque[Entry], tiers: list[Tier]) -> None:
        """A batch's worth from the queue's front, which may be of several groups."""
        batches: dict[str, list[tuple[Entry, int | Frames]]] = {}
        while queue:
            space, name = entry = queue.popleft()
            if (place := self._place(space, name)) is None:
                for tier in tiers:
                    tier.counts.dropped_writes += 1
                continue
            batches.setdefault(name.group, []).append((entry, place))
            if len(batches[name.group]) == self._payloads[name.group].batch:
                break
        for group, batch in batches.items():
            takers = [tier for tier in tiers if tier.writable and tier.queued_bytes < QUEUED_BYTES]
            for tier in set(tiers).difference(takers):
                tier.counts.dropped_writes += len(batch)
            if takers:
                payload, (names, places) = (
                    self._payloads[group],
                    map(list, zip(*batch, strict=True)),
                )
                parts = payload.read(np.array(places, np.int32))
                parcel = Parcel(payload, names, parts, self._device.fence())
                for tier in takers:
                    tier.put(parcel.entries, len(batch), len(batch) * payload.size)

    def _beside(self, block: Block) -> Iterator[Name]:
        """The saved windows and states that serve it."""
        assert block.parent is not None
        for group, pages in block.parent.saved.items():
            nearest, shared = closest(pages, block.tokens)
            serving = [nearest if shared else None]
            if group in self._states:
                serving = list(map(partial(find, pages), _starts(block.tokens[:shared])))
            yield from (Name(block.parent.hash, group, page.tokens) for page in serving if page)

    def _place(self, space: Space, name: Name) -> int | Frames | None:
        """A block's page, or a window's or a state's frames, if the pool still has it."""
        tree = self._cache.tree
        first = name.parent == NO_PARENT
        parent = tree.roots.get(space.namespace) if first else tree.by_hash.get(name.parent)
        if parent is None:
            return None
        if name.group == BLOCK:
            block, shared = parent.closest_child(name.tokens)
            return block.page if block and shared == len(name.tokens) else None
        page, shared = closest(parent.saved.get(name.group, []), name.tokens)
        if page is None or shared < len(name.tokens):
            return None
        return None if name.group in self._states and page.tokens != name.tokens else page.frames


def name_of(block: Block) -> Name:
    assert block.parent is not None
    return Name(block.parent.hash, BLOCK, block.tokens)


def _starts(tokens: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return (tokens[: count + 1] for count in range(len(tokens)))
