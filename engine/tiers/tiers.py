"""The lower tiers, as the engine sees them. No call here waits for a store, but `flush`.

A sequence is searched for while it waits, and holds nothing. If that finds more than the pool has,
it is loaded once it has a lease.
"""

import logging
import select
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from kvlens.cache.hashing import Namespace
from kvlens.cache.misses import Stored
from kvlens.cache.prefix_cache import PrefixCache, Reuse
from kvlens.cache.tree import Block
from kvlens.engine.request import Counters
from kvlens.engine.runner import Runner
from kvlens.engine.sequence import Sequence
from kvlens.engine.tiers.bell import Bell
from kvlens.engine.tiers.deletion import Deletion, Subtree
from kvlens.engine.tiers.entries import Space
from kvlens.engine.tiers.load import Load, Means
from kvlens.engine.tiers.payloads import payloads
from kvlens.engine.tiers.saver import Saver, name_of
from kvlens.engine.tiers.search import Finder, Found, Wanted
from kvlens.engine.tiers.status import TierStatus
from kvlens.engine.tiers.store import Store
from kvlens.engine.tiers.tier import READERS, Tier

if TYPE_CHECKING:
    from _typeshed import HasFileno

log = logging.getLogger(__name__)

SEARCHES = 64  # at once
READ_AHEAD_BYTES = 64 << 20  # for all loads
# Between two steps, pages are copied for this share of a step's time, within these seconds.
COPY_SHARE, LEAST_COPY_SECONDS, MOST_COPY_SECONDS = 0.15, 0.001, 0.05
SEARCH_SECONDS = 0.002  # a step may wait this long, if that saves a request a whole step
SLACK_SECONDS = 0.02  # neither estimate is finer than this, and a load takes no rows from others
TICK_SECONDS = 0.1  # how late a deadline may be noticed
FLUSH_SECONDS = 5.0


@dataclass(eq=False)
class Search:
    space: Space
    future: Future[Found] | None = None  # None once it is over
    deadline: float = 0.0
    found: Found | None = None

    @property
    def stored(self) -> Stored | None:
        tier = self.found and self.found.last_source()
        return Stored(self.found.match, tier.name) if self.found and tier else None


class Tiers:
    def __init__(
        self,
        stores: dict[str, Store],
        build: str,
        cache: PrefixCache,
        runner: Runner,
        counters: Counters,
        row_seconds: float,
        patience: float,
        always_load: bool,
    ) -> None:
        """`stores` are the nearest first. `row_seconds` is a token's time, until one is measured.
        After `patience` seconds with no answer, a sequence is computed instead."""
        self._build, self._cache, self._counters = build, cache, counters
        self._row_seconds, self._patience, self._always_load = row_seconds, patience, always_load
        self._bell, kinds = Bell(), payloads(runner, cache.pool)
        self.all = [Tier(name, store, self._bell.ring) for name, store in stores.items()]
        self._space = lru_cache(1024)(partial(Space, build))
        self._saver = Saver(cache, kinds, runner.decoder.ops.device, self.all)
        # One more than a store that hangs can hold.
        self._searchers, fetchers = (ThreadPoolExecutor(READERS + 1) for _ in range(2))
        self._means = Means(
            cache, kinds, runner.copy_pages, fetchers, self._pays, self._bell.ring, patience
        )
        self._searches: dict[Sequence, Search] = {}  # of those that wait
        self._pending: deque[Search] = deque()  # oldest first
        self._unawaited: list[Future[Found]] = []
        self.loads: dict[Sequence, Load] = {}  # oldest first
        self.origins: OrderedDict[bytes, str] = OrderedDict()  # of loaded blocks, by hash

    def search(
        self, namespace: Namespace, tokens: list[int], limit: int | None, goes_on: bool
    ) -> Search | None:
        """It may be over at once. None if too many are under way."""
        if len(self._pending) >= SEARCHES:
            return None
        cache, search = self._cache, Search(self._space(namespace))
        path, served, resumable, _ = cache.match(namespace, tokens, limit, goes_on)
        gain = (len(tokens) if limit is None else limit) - resumable
        tiers = [tier for tier in self.all if tier.readable(search.space)]
        tiers = [tier for tier in tiers if self._pays(2 * tier.speed.latency, gain)]
        if gain > 0 and tiers:
            hashes = [block.hash for block in path[: served // cache.block_size]]
            wanted = Wanted(search.space, tokens[:], limit, goes_on, hashes, served, resumable)
            unit = 1 if cache.reuse is Reuse.TOKENS else cache.block_size
            search.future = self._searchers.submit(Finder(cache.geometry, unit, tiers, wanted).find)
            search.future.add_done_callback(self._bell.ring)
            search.deadline = time.monotonic() + self._patience
            self._pending.append(search)
            self._unawaited.append(search.future)
        return search

    def is_searching(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence must wait for its search, which starts if it has not."""
        if (search := self._searches.get(sequence)) is None:
            request = sequence.request
            search = self.search(
                request.namespace, sequence.tokens, sequence.limit, request.goes_on
            )
            if search and search.future:  # if not, the pool may yet lose what it has
                self._searches[sequence] = search
        return search is None or search.future is not None

    def start_load(self, sequence: Sequence) -> bool:
        """For a sequence that has just got its lease. True if it is now among `loads`."""
        search = self._searches.get(sequence)
        if not (search and search.found and search.found.match.resumable > sequence.lease.computed):
            return False
        load = Load(self._means, sequence, search.space, search.found, self.all[-1])
        if load.begin():
            self.loads[sequence] = load
            self._ask()
        return sequence in self.loads

    def move(self, step_seconds: float | None) -> list[tuple[Sequence, dict[str, int]]]:
        """Between steps: take in what has come, and hand out what is new. `step_seconds` is the
        last one's, or None if nothing is running. Returns ended loads, with their gains."""
        seconds = MOST_COPY_SECONDS if step_seconds is None else COPY_SHARE * step_seconds
        seconds = min(max(seconds, LEAST_COPY_SECONDS), MOST_COPY_SECONDS)
        until, ended = time.perf_counter() + seconds, []
        if self._unawaited:
            wait(self._unawaited, min(seconds, SEARCH_SECONDS) if step_seconds else 0)
            self._unawaited.clear()
        self._bell.hush()
        self._end_searches()
        for sequence, load in list(self.loads.items()):
            while not (over := load.advance()) and load.ready and time.perf_counter() < until:
                self._ask()
            if over:
                ended.append((sequence, self._finish(sequence)))
            if time.perf_counter() > until:
                break
        self._ask()
        if step_seconds or not ended:  # a first token comes before a write
            self._saver.copy(until)
        return ended

    def note_start(self, sequence: Sequence) -> Stored | None:
        """Returns what its search found."""
        sequence.saved, sequence.resumed = sequence.lease.served, sequence.lease.computed
        search = self._searches.pop(sequence, None)
        return search.stored if search else None

    def note_commit(self, sequence: Sequence) -> None:
        lease, size = sequence.lease, self._cache.block_size
        if lease.publishes and lease.settled > sequence.saved // size:
            for block in lease.blocks[sequence.saved // size : lease.settled]:
                self.origins.pop(block.hash, None)
            self._saver.note_blocks(sequence, self._space(lease.namespace))

    def note_release(self, sequence: Sequence, ran: bool) -> None:
        self._searches.pop(sequence, None)
        if load := self.loads.pop(sequence, None):
            load.stop()
        if ran and sequence.lease.publishes:
            self._saver.note_release(sequence, self._space(sequence.lease.namespace))

    def delete(
        self, namespace: Namespace | None, top: bytes | None = None, block: Block | None = None
    ) -> dict[str, Deletion]:
        """All, or a namespace's, or a block and all under it. `block` is the pool's, if any."""
        prefix, subtree = self._build, None
        if namespace is not None:
            prefix = (space := self._space(namespace)).prefix
            subtree = Subtree(space, top, name_of(block) if block else None) if top else None
        for search in (*self._pending, *self._searches.values()):
            if search.space.prefix.startswith(prefix):
                search.future = search.found = None
        for sequence, load in self.loads.items():
            if namespace in (None, sequence.request.namespace):
                load.stop()
        return {tier.name: tier.delete(prefix, subtree) for tier in self.all}

    def status(self) -> tuple[TierStatus, ...]:
        return tuple(tier.status(self._saver.backlog) for tier in self.all)

    def rest(self, others: Iterable["HasFileno"] = ()) -> None:
        """Until `move` has something to do, or one of `others` can be read."""
        if not (self._saver.ready or any(load.ready for load in self.loads.values())):
            timeout = TICK_SECONDS if self._pending or self.loads else None
            select.select([self._bell, *others], [], [], timeout)

    def flush(self, seconds: float = FLUSH_SECONDS) -> bool:
        """Finish the writes. False if time ran out."""
        until = time.perf_counter() + seconds
        while not all(tier.idle for tier in self.all) or self._saver.ready:
            if time.perf_counter() > until:
                return False
            select.select([self._bell], [], [], 0 if self._saver.ready else TICK_SECONDS)
            self._bell.hush()
            self._saver.copy(until)
        return True

    def close(self) -> None:
        for threads in (self._searchers, self._means.threads):
            threads.shutdown(wait=False, cancel_futures=True)
        for tier in self.all:
            tier.close()
        self._bell.close()

    def _pays(self, seconds: float, tokens: int) -> bool:
        computing = tokens * (self._counters.token_seconds or self._row_seconds)
        return self._always_load or seconds < computing + SLACK_SECONDS

    def _end_searches(self) -> None:
        """In order, so that a prompt's first choice still starts first."""
        while self._pending:
            search = self._pending[0]
            if (future := search.future) and not future.done():
                if time.monotonic() < search.deadline:
                    return
                future.cancel()
                for tier in self.all:
                    tier.time_out()
                future = None
            self._pending.popleft().future = None
            if future and (error := future.exception()):  # a damaged index may list anything
                log.error("A search of the tiers failed", exc_info=error)
            elif future:
                search.found = future.result()

    def _ask(self) -> None:
        room = READ_AHEAD_BYTES - sum(load.asked_bytes for load in self.loads.values())
        for load in self.loads.values():
            room = load.ask(room)

    def _finish(self, sequence: Sequence) -> dict[str, int]:
        load = self.loads[sequence]
        gains = load.finish()
        del self.loads[sequence]
        for index, tier in load.origins.items():
            if (block := sequence.lease.blocks[index]).parent is not None:
                self.origins[block.hash] = tier
                self.origins.move_to_end(block.hash)
        while len(self.origins) > self._cache.geometry.total_blocks:
            self.origins.popitem(last=False)
        return gains
