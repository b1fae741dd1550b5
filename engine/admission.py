"""The order in which waiting sequences start: by arrival, with a head start for those that hit.

A hit costs little, and may be evicted while it waits. A head start is bounded in seconds and in
places, so no stream of hits can starve a miss.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from kvlens.cache.prefix_cache import PrefixCache
from kvlens.engine.sequence import Sequence

HEAD_START_SECONDS = 10.0  # for a full hit; for a partial one, in proportion
HEAD_START_PLACES = 64
RENEWALS_PER_STEP = 2  # a match takes as long as its prompt, so old ones are renewed in turn


@dataclass(eq=False, slots=True)
class Place:
    sequence: Sequence
    number: int
    due: float  # its arrival, less its head start
    matched: int = 0  # the step at which its hit was last measured


class Queue:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache, self._numbers, self._step = cache, itertools.count(), 0
        self._places: dict[Sequence, Place] = {}  # oldest first
        self._preempted: deque[Sequence] = deque()

    def __len__(self) -> int:
        return len(self._preempted) + len(self._places)

    def append(self, sequence: Sequence) -> None:
        self._places[sequence] = Place(sequence, next(self._numbers), sequence.arrived_at)

    def put_back(self, sequence: Sequence) -> None:
        """It was preempted, and goes before all others."""
        self._preempted.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._places.pop(sequence, None) is None:
            self._preempted.remove(sequence)

    def in_order(self) -> Iterator[Sequence]:
        """Any of them may be removed meanwhile."""
        yield from list(self._preempted)
        places = list(self._places.values())
        last = places[0].number + HEAD_START_PLACES if places else 0
        front = [place for place in places[: HEAD_START_PLACES + 1] if place.number <= last]
        if len(front) > 1:
            self._measure(front)
        for place in itertools.chain(sorted(front, key=attrgetter("due")), places[len(front) :]):
            yield place.sequence

    def _measure(self, front: list[Place]) -> None:
        self._step += 1
        firsts = [place for place in front if not place.sequence.request.choice]
        firsts.sort(key=attrgetter("matched"))
        for place in firsts[: sum(not place.matched for place in firsts) + RENEWALS_PER_STEP]:
            sequence = place.sequence
            hit = self._cache.match(sequence.request.namespace, sequence.tokens).resumable
            hit -= hit % self._cache.block_size  # a few tokens in common are only chance
            head_start = HEAD_START_SECONDS * hit / len(sequence.tokens)
            place.due, place.matched = sequence.arrived_at - head_start, self._step
        # A prompt's other choices follow its first, whose hit is the one that is reported.
        for before, place in itertools.pairwise(front):
            if place.sequence.request.choice and before.number + 1 == place.number:
                place.due = before.due
