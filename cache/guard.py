"""Keeps the adaptive policy from falling behind LRU, by following what LRU would hold.

Each block that LRU holds and the cache lacks can cost one hit, and no other block can. So the
policy may give up such blocks only as far as its *credit* covers them: the hits that it has gained
over LRU, and a small allowance, without which it could never begin.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvlens.cache.runs import Pieces, Run, Visit

ALLOWANCE = 0.004  # of the blocks asked for
MOST_CREDIT = 2  # caches' worth, so that old gains do not hide a new loss, nor old losses a gain
# At first every block at risk is covered in full. That share halves after this many visits, when
# the forecast has some standing.
PROBATION_VISITS, LEAST_COVER = 1000, 0.25


class Edge(NamedTuple):
    """The oldest run that LRU holds. It has the whole of each later one."""

    order: int = -1
    blocks: int = 0
    used_at: int = 0


class Guard:
    def __init__(self, kept: Mapping[Run, int]) -> None:
        """`kept`, like `lru`, says how many of a run's first blocks are cached."""
        self._kept = kept
        self.lru: OrderedDict[Run, int] = OrderedDict()
        self.blocks = self.at_risk = 0
        self.credit = 0.0

    @property
    def edge(self) -> Edge:
        for run, blocks in self.lru.items():
            return Edge(run.order, blocks, run.used_at)
        return Edge()

    def room(self, now: int) -> int:
        """How many more of LRU's blocks the cache may give up."""
        cover = max(PROBATION_VISITS / (PROBATION_VISITS + now), LEAST_COVER)
        return int(self.credit / cover) - self.at_risk

    def score(self, taken: Pieces, edge: Edge, asked: int, hit: int) -> None:
        """A prompt hit `hit` of its `asked` blocks, at a time when LRU ended at `edge`."""
        would = 0
        for run, count in taken.items():
            if run.order >= edge.order:
                would += count if run.order > edge.order else min(count, edge.blocks)
        most = MOST_CREDIT * max(self.blocks, asked)
        self.credit = min(
            max(self.credit + hit - min(would, asked) + ALLOWANCE * asked, -most), most
        )

    def note_made(self, visit: Visit) -> None:
        for run in visit.made:
            self.lru[run] = len(run.keys)
            self.blocks += len(run.keys)

    def note_taken(self, run: Run, count: int) -> None:
        """Before `kept` changes: the run has lost its first blocks."""
        if held := self.lru.get(run):
            self._shrink(run, held, min(count, held), max(self._kept.get(run, 0) - count, 0))

    def note_evicted(self, run: Run, before: int, after: int) -> None:
        held = self.lru.get(run, 0)
        self.at_risk += min(held, before) - min(held, after)

    def trim(self, blocks: int) -> Iterator[Run]:
        """Evict from LRU down to this size. Yields the runs that lose blocks."""
        while self.blocks > blocks and self.lru:
            run, held = next(iter(self.lru.items()))
            self._shrink(run, held, min(self.blocks - blocks, held), self._kept.get(run, 0))
            yield run

    def _shrink(self, run: Run, held: int, count: int, kept_after: int) -> None:
        self.at_risk += max(held - count - kept_after, 0) - max(held - self._kept.get(run, 0), 0)
        self.blocks -= count
        if count < held:
            self.lru[run] = held - count
        else:
            del self.lru[run]
