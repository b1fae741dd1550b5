"""A bounded memory of the blocks that recent sequences had, cached or not, by their hashes alone.

A finished sequence is a *visit*. It takes over the blocks on its path, as a few *runs*: stretches
of blocks that are likely to be used again together, or not at all.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvlens.cache.forecast import Forecast, Role, Traits

Keys = Sequence[Any]  # hashes of any kind; each stands for a block and all before it
LEAST_BLOCKS, LEAST_SPELLS = 1 << 18, 1 << 14  # a small cache has as much to learn as a large one


@dataclass(eq=False, slots=True)
class Run:
    keys: Keys
    parent: Hashable  # the key before its first, or None
    uses: int  # before the last
    role: Role
    used_at: int
    order: int  # of last use. A run comes before the one that holds its parent.
    spell: int


Pieces = dict[Run, int]  # in the order of a path: how many of each run's first blocks lie on it


class Visit(NamedTuple):
    taken: Pieces  # those blocks have left those runs
    made: list[Run]  # the deepest first
    forgotten: list[Run]


class Runs:
    def __init__(self, max_blocks: int, spells: int) -> None:
        self.max_blocks, self.blocks, self.now = max(max_blocks, LEAST_BLOCKS), 0, 0
        self.forecast = Forecast(max(spells, LEAST_SPELLS))
        self.in_order: OrderedDict[Run, None] = OrderedDict()
        self._by_first: dict[Hashable, Run] = {}

    def find(self, keys: Keys) -> Pieces:
        """The longest prefix that is remembered."""
        pieces, depth = {}, 0
        while depth < len(keys) and (run := self._by_first.get(keys[depth])):
            pieces[run] = count = _shared(run.keys, keys, depth)
            depth += count
        return pieces

    def visit(
        self, keys: Keys, taken: Pieces, began_at: int, generated: int, replaced: Hashable = None
    ) -> Visit:
        """`taken` is what `find` gave. `replaced` is a partial block that this one made longer."""
        self.now += 1
        cuts = self._cut(len(keys), taken, began_at, generated)
        depth, forgotten = 0, []
        for run, count in taken.items():
            depth += count
            # An evicted run outlives a clear of its parent, so its blocks may be known twice.
            forgotten += self.forget(run.keys[count : count + 1])
            self._take(run, count, keys[depth - 1], began_at)
        made, end = [], len(keys)
        for start, traits in reversed(cuts):
            spell, parent = self.forecast.open(traits, self.now), keys[start - 1] if start else None
            run = Run(keys[start:end], parent, traits.uses, traits.role, self.now, spell, spell)
            self._by_first[keys[start]], self.in_order[run], end = run, None, start
            made.append(run)
        self.blocks += len(keys) - depth
        forgotten += self.forget([replaced])
        forecast = self.forecast
        while self.in_order and (
            (oldest := next(iter(self.in_order))).order < forecast.opened - forecast.capacity
            or self.blocks > self.max_blocks
        ):
            forgotten.append(self._drop(oldest))
        forecast.learn(self.now)
        return Visit(taken, made, forgotten)

    def forget(self, keys: Keys) -> list[Run]:
        """The runs that start at any of these."""
        return [self._drop(self._by_first[key]) for key in keys if key in self._by_first]

    def _cut(
        self, length: int, taken: Pieces, began_at: int, generated: int
    ) -> list[tuple[int, Traits]]:
        """Where each of a path's runs starts. Neighbours that are used about as often join."""
        cuts: list[tuple[int, Traits]] = []
        depth, continues = 0, False
        for run, count in taken.items():
            start, uses, gap = depth, run.uses + 1, max(began_at - run.used_at, 0)
            if cuts and cuts[-1][1].uses.bit_length() == uses.bit_length():
                start = cuts.pop()[0]
            depth += count
            cuts.append((start, Traits(Role.SHARED, uses, depth - start, gap)))
            # A sequence's last block is partial, so its next turn has another.
            continues = run.role is not Role.SHARED and count >= len(run.keys) - 1
        if continues:
            start = cuts.pop()[0]
            cuts.append((start, Traits(Role.CONTINUED, uses, length - depth, gap, generated)))
        elif depth < length:
            cuts.append((depth, Traits(Role.FRESH, 0, length - depth, None, generated)))
        return cuts

    def _take(self, run: Run, count: int, last: Hashable, when: int) -> None:
        self.forecast.close(run.spell, when, count / len(run.keys))
        del self._by_first[run.keys[0]]
        run.keys, run.parent, run.role = run.keys[count:], last, Role.LEFT
        if run.keys:
            run.spell = self.forecast.open(Traits(Role.LEFT, run.uses, len(run.keys)), self.now)
            self._by_first[run.keys[0]] = run
        else:
            del self.in_order[run]

    def _drop(self, run: Run) -> Run:
        self.forecast.close(run.spell, self.now, 0)
        del self.in_order[run], self._by_first[run.keys[0]]
        self.blocks -= len(run.keys)
        return run


def _shared(known: Keys, keys: Keys, start: int) -> int:
    """Keys are chained, so once they differ they stay different."""
    most = min(len(known), len(keys) - start)
    if known[most - 1] == keys[start + most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda at: known[at] != keys[start + at])
