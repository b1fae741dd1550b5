"""What a cache of one size keeps of the remembered runs, and which of their blocks go next.

It sees only keys. The real cache follows one, and the capacity curve has one for each size.
"""

from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Hashable
from heapq import heappop, heappush

import numpy as np

from kvlens.cache.forecast import Ints, Role
from kvlens.cache.guard import Guard
from kvlens.cache.runs import Pieces, Run, Runs, Visit

Heap = list[tuple[float, int, Run]]  # by worth, then by spell: the older, or the deeper
FIRST_VISITS = 64  # are too few to learn from, so the order is LRU's
RANKINGS_PER_TURNOVER = 8  # worth changes with age, so runs are ranked afresh now and then
RANKED_SHARE, LEAST_RANKED = 0.5, 256  # the rest would not be reached before the next ranking


class Plan:
    def __init__(self, runs: Runs, adaptive: bool = True) -> None:
        self._runs, self._adaptive, self.blocks = runs, adaptive, 0
        self.kept: OrderedDict[Run, int] = OrderedDict()  # how many first blocks; oldest first
        self.guard = Guard(self.kept)
        self._parents: dict[Run, Hashable] = {}  # as they are counted in `_forks`
        self._forks: dict[Hashable, int] = {}  # by key, the kept runs that start right after it
        self._stubs: dict[Hashable, Run] = {}  # by key, a last child that waits for it to go
        self._all: Heap = []
        self._safe: Heap = []  # those with blocks that LRU would have evicted by now
        self._ranked_until = 0

    def hit(self, pieces: Pieces) -> int:
        blocks = 0
        for run, count in pieces.items():
            blocks += min(kept := self.kept.get(run, 0), count)
            if kept < count:
                break
        return blocks

    def branches_at(self, key: Hashable) -> bool:
        return key in self._forks

    def note(self, visit: Visit) -> None:
        """The visit's whole path is cached now."""
        for run, count in visit.taken.items():
            self._take(run, count)
        self.guard.note_made(visit)
        for run in visit.made:
            self.kept[run] = len(run.keys)
            self.blocks += len(run.keys)
            self._enter(run)
        self.forget(visit.forgotten)

    def forget(self, runs: list[Run]) -> None:
        for run in runs:
            self._take(run, len(run.keys))

    def evict(self, count: int) -> tuple[Run, int, int]:
        """Give up between 1 and `count` blocks, which have no children left. Some must be kept.

        Returns their run, and where they start and end in it.
        """
        for run in self.guard.trim(self.blocks - count):
            if run in self.kept:
                self._push(self._safe, run)
        if not self._adaptive or self._runs.now <= FIRST_VISITS:
            return self._evict_oldest(count)
        if self._runs.now >= self._ranked_until:
            self._rank()
        room = max(self.guard.room(self._runs.now), 0)
        heap = self._all if room else self._safe
        while heap:
            _, spell, run = heap[0]
            if spell == run.spell and (end := self.kept.get(run)):
                start = max(end - count, min(end, self.guard.lru.get(run, 0)) - room, 0)
                if start < end and (gone := self._trim(run, start, end)):
                    return gone
            heappop(heap)
        if room:  # those that were passed over may be leaves by now
            self._ranked_until = min(self._ranked_until, self._runs.now + 1)
        return self._evict_oldest(count)

    def adds_up(self) -> bool:
        """For the audit: whether its running counts equal fresh ones."""
        kept, guard = self.kept, self.guard
        at_risk = sum(max(held - kept.get(run, 0), 0) for run, held in guard.lru.items())
        return (
            (self.blocks, guard.blocks) == (sum(kept.values()), sum(guard.lru.values()))
            and guard.at_risk == at_risk
            and self._forks == Counter(run.parent for run in kept)
            and all(run in self._runs.in_order for run in (*kept, *guard.lru))
        )

    def _trim(self, run: Run, start: int, end: int) -> tuple[Run, int, int] | None:
        """Evict from `end` back to `start`, or as far as the blocks are leaves."""
        if not self._forks.keys().isdisjoint(run.keys[start:end]):
            start = next(at for at in range(end, start, -1) if run.keys[at - 1] in self._forks)
            if start == end and (stub := self._stubs.get(run.keys[end - 1])):
                return self._cut(stub, 0, 1)
        elif not start and run.role is Role.FRESH and run.parent and self._forks[run.parent] == 1:
            # A shared prefix ends inside a block, so any one child holds its last tokens.
            self._stubs[run.parent], start = run, 1
        return self._cut(run, start, end) if start < end else None

    def _evict_oldest(self, count: int) -> tuple[Run, int, int]:
        run, end = next(iter(self.kept.items()))
        return self._cut(run, max(end - count, 0), end)

    def _cut(self, run: Run, start: int, end: int) -> tuple[Run, int, int]:
        self.guard.note_evicted(run, end, start)
        self.blocks -= end - start
        if start:
            self.kept[run] = start
        else:
            del self.kept[run]
            self._leave(run)
        return run, start, end

    def _take(self, run: Run, count: int) -> None:
        self.guard.note_taken(run, count)
        if kept := self.kept.get(run):
            self._leave(run)
            self.blocks -= min(kept, count)
            if kept <= count:
                del self.kept[run]
                return
            self.kept[run] = kept - count
            self._enter(run)
            if kept - count > self.guard.lru.get(run, 0):
                self._push(self._safe, run)

    def _enter(self, run: Run) -> None:
        self._parents[run] = run.parent
        self._forks[run.parent] = self._forks.get(run.parent, 0) + 1
        self._push(self._all, run)

    def _leave(self, run: Run) -> None:
        parent = self._parents.pop(run)
        if others := self._forks.pop(parent) - 1:
            self._forks[parent] = others
        if self._stubs.get(parent) is run:
            del self._stubs[parent]

    def _push(self, heap: Heap, run: Run) -> None:
        if (now := self._runs.now) < self._ranked_until:
            heappush(heap, (self._runs.forecast.worth(run.spell, now), run.spell, run))

    def _rank(self) -> None:
        runs, now, edge = list(self.kept), self._runs.now, self.guard.edge
        spells = np.array([run.spell for run in runs])
        worths = self._runs.forecast.worths(spells, now)
        order = np.lexsort((spells, worths))

        def heap(places: Ints) -> Heap:
            places = places[: max(int(len(runs) * RANKED_SHARE), LEAST_RANKED)]
            chosen = map(runs.__getitem__, places.tolist())
            return list(zip(worths[places].tolist(), spells[places].tolist(), chosen, strict=True))

        beyond_lru = (
            bisect_right(runs, edge.order, key=lambda run: run.order) if edge.blocks else len(runs)
        )
        self._all, self._safe = heap(order), heap(order[order < beyond_lru])
        self._ranked_until = now + max(len(runs) // RANKINGS_PER_TURNOVER, 4)
