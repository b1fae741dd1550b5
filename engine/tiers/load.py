"""One sequence's way in from the tiers: its blocks, and then a checkpoint, into its own lease.

Other threads fetch batches, and the engine's writes them to pages between steps. It may stop
after any batch. The sequence then computes the rest.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from itertools import groupby, takewhile
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.tree import Frames
from kvlens.engine.sequence import Sequence
from kvlens.engine.tiers.entries import BLOCK, Bytes, Name, Space
from kvlens.engine.tiers.payloads import BATCH_BYTES, Payload
from kvlens.engine.tiers.search import Found
from kvlens.engine.tiers.tier import Tier


class Means(NamedTuple):
    """What all loads share."""

    cache: PrefixCache
    payloads: dict[str, Payload]
    run_copies: Callable[[], None]  # those that the cache has asked for
    threads: Executor
    pays: Callable[[float, int], bool]  # whether so many seconds beat computing so many tokens
    ring: Callable[[object], None]  # wakes the engine
    patience: float  # seconds, for one batch


class Batch(NamedTuple):
    names: list[Name]  # of one group
    tier: Tier
    payload: Payload

    @property
    def size(self) -> int:
        return len(self.names) * self.payload.size


class Load:
    def __init__(
        self, means: Means, sequence: Sequence, space: Space, found: Found, fallback: Tier
    ) -> None:
        """`fallback` is asked for blocks that the pool had at the time of the search."""
        self._means, self._sequence, self._space, self._found = means, sequence, space, found
        self._lease, self._cache = sequence.lease, means.cache
        self.length, self._start = found.match.resumable, self._lease.computed
        self._block = self._lease.served // self._cache.block_size  # the next to write
        last = self._cache.geometry.blocks_for(self.length)
        blocks = range(self._block, last) if self._lease.served < self.length else ()
        self._batches = deque(self._cut([*map(found.block, blocks), *found.checkpoint], fallback))
        self._unasked: Counter[Tier] = Counter()  # bytes
        for batch in self._batches:
            self._unasked[batch.tier] += batch.size
        self._asked: deque[tuple[Batch, Future[list[Bytes]]]] = deque()
        self._frames: deque[Frames] | None = None  # of the checkpoint's pages, once it has some
        self._needs_checkpoint = bool(self._lease.holds) and found.match.goes_on
        self._tokens_from: list[tuple[str, int]] = []  # a tier, and the length that it brought
        self.origins: dict[int, str] = {}  # by index: the tier that each block came from
        self._moved_at, self._whole = time.monotonic(), True

    @property
    def asked_bytes(self) -> int:
        return sum(batch.size for batch, _ in self._asked)

    @property
    def ready(self) -> bool:
        """Whether `advance` has something to do."""
        return not self._asked or self._asked[0][1].done()

    def begin(self) -> bool:
        """False, with nothing changed, if computing would be quicker."""
        if not self._pays(self._unasked, self.length - self._start):
            return False
        self._cache.drop_holds(self._lease)
        return True

    def ask(self, room: int) -> int:
        """Fetch ahead: always one batch, and more within `room` bytes. Returns the room left."""
        while self._batches and (room > 0 or not self._asked):
            batch, at_stake = self._batches.popleft(), self.length - self._start
            if not self._needs_checkpoint:  # then the blocks before are a gain already
                ahead = sum(len(earlier.names) for earlier, _ in self._asked)
                at_stake = self.length - (self._block + ahead) * self._cache.block_size
            future = self._means.threads.submit(self._fetch, batch, self._unasked.copy(), at_stake)
            future.add_done_callback(self._means.ring)
            self._asked.append((batch, future))
            self._unasked[batch.tier] -= batch.size
            room -= batch.size
        return room

    def advance(self) -> bool:
        """Write the next batch, if it has come. True once there is no more to wait for."""
        if self._asked and self._asked[0][1].done():
            batch, future = self._asked.popleft()
            parts, self._moved_at = future.result(), time.monotonic()
            if not (parts and self._write(batch, parts) and len(parts[0]) == len(batch.names)):
                self.stop()
        elif self._asked and time.monotonic() > self._moved_at + self._means.patience:
            self._asked[0][0].tier.time_out()
            self.stop()
        return not (self._asked or self._batches)

    def stop(self) -> None:
        for _, future in self._asked:
            future.cancel()
        self._asked.clear()
        self._batches.clear()
        self._whole = False

    def finish(self) -> dict[str, int]:
        """Leave the lease fit to run. Returns the tokens gained, by tier."""
        cache, lease, tokens = self._cache, self._lease, self._sequence.tokens
        if self._whole and self._needs_checkpoint and self._has_blank_pages():
            cache.mark(lease, self.length)
            cache.advance(lease, tokens, self.length)
        elif self._whole and not self._needs_checkpoint:
            cache.advance(lease, tokens, self.length)
        elif cache.geometry.checkpointed_groups:
            cache.hold_resident(lease, tokens, self.length)
        cache.publish_tail(lease, tokens)
        gains, position = Counter[str](), self._start
        for tier, length in self._tokens_from:
            if (end := min(length, lease.computed)) > position:
                gains[tier], position = gains[tier] + end - position, end
        return dict(gains)

    def _cut(self, names: list[Name], fallback: Tier) -> Iterator[Batch]:
        sources = self._found.sources
        for (group, tier), run in groupby(names, lambda n: (n.group, sources.get(n, fallback))):
            payload, alike = self._means.payloads[group], list(run)
            for at in range(0, len(alike), payload.batch):
                yield Batch(alike[at : at + payload.batch], tier, payload)

    def _pays(self, sizes: Counter[Tier], tokens: int) -> bool:
        seconds = {t: t.speed.seconds(-(-n // BATCH_BYTES), n) for t, n in sizes.items() if n}
        if not seconds or self._means.pays(sum(seconds.values()), tokens):
            return True
        slowest = max(seconds, key=seconds.__getitem__)
        slowest.counts.declined_loads += 1
        slowest.speed.doubt()
        return False

    def _fetch(self, batch: Batch, sizes: Counter[Tier], tokens: int) -> list[Bytes]:
        """The parts of as many of its first entries as are sound. `sizes` and `tokens` are what is
        left from here on, since the batches before may have shown a tier to be slow."""
        if not (self._whole and self._pays(sizes, tokens)):
            return []
        payloads = batch.tier.fetch(self._space, batch.names, batch.payload.size)
        sound = [payloads[name] for name in takewhile(payloads.__contains__, batch.names)]
        return batch.payload.split(sound) if sound else []

    def _write(self, batch: Batch, parts: list[Bytes]) -> bool:
        lease, count, length = self._lease, len(parts[0]), self.length
        if batch.names[0].group == BLOCK:
            pages = lease.pages[self._block : self._block + count]
            batch.payload.write(np.array(pages, np.int32), parts)
            self.origins |= dict.fromkeys(range(self._block, self._block + count), batch.tier.name)
            self._block += count
            length = min(self._block * self._cache.block_size, length)
            self._cache.advance(lease, self._sequence.tokens, length)
        elif self._has_blank_pages():
            assert self._frames is not None
            batch.payload.write(np.array([self._frames.popleft() for _ in range(count)]), parts)
        else:
            return False
        self._tokens_from.append((batch.tier.name, length))
        return True

    def _has_blank_pages(self) -> bool:
        if self._frames is None and self._cache.hold_blank(self._lease, self.length):
            self._means.run_copies()  # one may have to read a page that was just given to us
            pages = (page for hold in self._lease.holds for page in hold.pages)
            self._frames = deque(map(attrgetter("frames"), pages))
        return self._frames is not None
