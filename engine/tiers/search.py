"""How much of a prompt the tiers hold. It runs beside the engine, and sees nothing of the pool.

What it finds is laid out as a path of blocks with no pages, so that the cache's own rules say
where that can resume, and why it goes no further.
"""

from bisect import insort
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import StateGroup, WindowGroup, lengths_up_to, longest
from kvlens.cache.hashing import block_hash
from kvlens.cache.prefix_cache import Match
from kvlens.cache.tree import Block, Page, Tokens, by_tokens, closest, common_length
from kvlens.engine.tiers.entries import BLOCK, Name, Space
from kvlens.engine.tiers.tier import Tier

FIRST_PROBE, GROWTH = 2, 16  # blocks: most searches end at the first
NO_FRAMES = np.zeros(0, np.int32)


class Wanted(NamedTuple):
    space: Space
    tokens: list[int]
    limit: int | None  # as in `PrefixCache.match`, and so is `goes_on`
    goes_on: bool
    hashes: list[bytes]  # of the whole blocks that the pool has
    served: int  # by the pool, as is `resumable`
    resumable: int


@dataclass
class Found:
    match: Match
    checkpoint: list[Name]  # its windows' and states' pages, by group and then by block
    sources: dict[Name, Tier] = field(default_factory=dict)  # the first that has each

    def block(self, index: int) -> Name:
        block = self.match.path[index]
        assert block.parent is not None
        return Name(block.parent.hash, BLOCK, block.tokens)

    def last_source(self) -> Tier | None:
        blocks = map(self.block, reversed(range(len(self.match.path))))
        return next(filter(None, map(self.sources.get, chain(self.checkpoint, blocks))), None)


class Finder:
    def __init__(self, geometry: Geometry, unit: int, tiers: list[Tier], wanted: Wanted) -> None:
        """`unit` is 1, or the block size if only whole blocks are reused."""
        self._geometry, self._size, self._unit = geometry, geometry.block_size, unit
        self._tiers, self._wanted = tiers, wanted
        self._chain = [Block(namespace=wanted.space.namespace)]  # the root, and then the path
        self._sources: dict[Name, Tier] = {}

    def find(self) -> Found:
        wanted, groups = self._wanted, self._geometry.checkpointed_groups
        for digest in wanted.hashes:
            self._chain.append(self._child(self._chain[-1], digest=digest))
        self._follow_whole_blocks()
        served = self._follow_last_block()
        path = self._chain[1:]
        if served == len(wanted.tokens) and wanted.limit is None and not wanted.goes_on:
            return Found(Match(path, served, served, goes_on=False), [], self._sources)
        bound = served if wanted.limit is None else min(served, wanted.limit)
        lengths = lengths_up_to(bound)
        for group in groups if bound > wanted.resumable else ():
            self._find_pages(group)
        for group in groups:
            lengths &= group.resumable(path, wanted.tokens, self._size)
        while (length := longest(lengths)) % self._unit:
            lengths ^= 1 << length
        checkpoint = [name for group in groups if length for name in self._pages(group, length)]
        return Found(Match(path, served, length), checkpoint, self._sources)

    def _follow_whole_blocks(self) -> None:
        count, last = FIRST_PROBE, len(self._wanted.tokens) // self._size
        while (missing := last - (len(self._chain) - 1)) > 0:
            blocks, names = [self._chain[-1]], []
            for _ in range(min(count, missing)):
                blocks.append(self._child(blocks[-1]))
                names.append(Name(blocks[-2].hash, BLOCK, blocks[-1].tokens))
            self._locate(names)
            for block, name in zip(blocks[1:], names, strict=True):
                if name not in self._sources:
                    return
                self._chain.append(block)
            count *= GROWTH

    def _follow_last_block(self) -> int:
        """Into the stored block that shares most tokens. Returns how many are served."""
        parent = self._chain[-1]
        start, tokens = (parent.depth + 1) * self._size, self._tokens(parent.depth + 1)
        best = tokens[: max(self._wanted.served - start, 0)]
        shared = len(best)
        if self._unit == 1 and shared < len(tokens):
            for name in self._neighbours([Name(parent.hash, BLOCK, tokens)]):
                if (length := common_length(name.tokens, tokens)) > shared:
                    best, shared = name.tokens, length
        if shared:
            self._chain.append(self._child(parent, best))
        return start + shared

    def _find_pages(self, group: WindowGroup | StateGroup) -> None:
        """Lay the stored ones beside the path's blocks, from where the pool can resume."""
        start = self._wanted.resumable
        first = (group.first_seen(start) if isinstance(group, WindowGroup) else start) // self._size
        parents = {parent.hash: parent for parent in self._chain[first:-1]}
        own = {digest: self._tokens(parent.depth + 1) for digest, parent in parents.items()}
        names = self._neighbours([Name(digest, group.name, own[digest]) for digest in parents])
        if isinstance(group, StateGroup):  # a state on the path need not be a neighbour
            starts = {
                name._replace(tokens=name.tokens[: count + 1])
                for name in names
                for count in range(common_length(name.tokens, own[name.parent]))
            }
            self._locate(list(starts))
            names = [name for name in starts if name in self._sources]
        for name in names:
            pages = parents[name.parent].saved.setdefault(group.name, [])
            insort(pages, Page(group.name, NO_FRAMES, name.tokens), key=by_tokens)

    def _pages(self, group: WindowGroup | StateGroup, length: int) -> list[Name]:
        start = group.first_seen(length) if isinstance(group, WindowGroup) else length - 1
        names = []
        for index in range(start // self._size, self._geometry.blocks_for(length)):
            parent, tokens = self._chain[index], self._tokens(index)[: length - index * self._size]
            page, _ = closest(parent.saved[group.name], tokens)
            assert page is not None
            names.append(Name(parent.hash, group.name, page.tokens))
        return names

    def _locate(self, names: list[Name]) -> None:
        for tier in self._tiers:
            names = [name for name in names if name not in self._sources]
            self._sources |= dict.fromkeys(tier.holding(self._wanted.space, names), tier)

    def _neighbours(self, names: list[Name]) -> list[Name]:
        found: dict[Name, Tier] = {}
        for tier in self._tiers:
            for name in tier.neighbours(self._wanted.space, names):
                found[name] = self._sources.setdefault(name, tier)
        return list(found)

    def _tokens(self, index: int) -> Tokens:
        return tuple(self._wanted.tokens[index * self._size : (index + 1) * self._size])

    def _child(self, parent: Block, tokens: Tokens = (), digest: bytes = b"") -> Block:
        tokens = tokens or self._tokens(parent.depth + 1)
        digest = digest or block_hash(self._wanted.space.namespace, parent.hash, tokens)
        return Block(tokens=tokens, hash=digest, parent=parent, depth=parent.depth + 1)
