"""Adaptive eviction in the real cache: it tells a `Plan` of each sequence, and takes its advice.

Only hits depend on that advice. What may be evicted is still decided by the list of `Lru`.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kvlens.cache.eviction import Lru, Stamp
from kvlens.cache.geometry import Geometry
from kvlens.cache.guard import Edge
from kvlens.cache.lease import Lease
from kvlens.cache.plan import Plan
from kvlens.cache.runs import Runs
from kvlens.cache.tree import Block, Page, Tree

REMEMBERED_POOLS = 5  # the blocks that are cached, and those in `History`, whose hashes it shares


class Start(NamedTuple):
    time: int
    edge: Edge
    tokens: int
    served: int


class Adaptive(Lru):
    def __init__(self, geometry: Geometry, tree: Tree) -> None:
        super().__init__(geometry.block_frames)
        self._tree, self._size = tree, geometry.total_blocks
        self.restart()
        self._starts: dict[Lease, Start] = {}
        self._queued: OrderedDict[Page, int] = OrderedDict()  # with the time that each joined

    def restart(self) -> None:
        self.runs = Runs(REMEMBERED_POOLS * self._size, spells=self._size // 2)
        self.plan, self.stamp = Plan(self.runs), Stamp()

    def begin(self, lease: Lease, tokens: int) -> None:
        self._starts[lease] = Start(self.runs.now, self.plan.guard.edge, tokens, lease.served)

    def end(self, lease: Lease, generated: int | None) -> None:
        start, size = self._starts.pop(lease), self._tree.block_size
        if keys := [block.hash for block in lease.blocks if block.parent is not None]:
            taken = self.runs.find(keys)
            self.plan.guard.score(taken, start.edge, start.tokens // size, start.served // size)
            generated = max(lease.served - start.tokens, 0) if generated is None else generated
            self.plan.note(self.runs.visit(keys, taken, start.time, generated, lease.replaced))
            self.stamp = Stamp(start.time, self.runs.now)

    def forget(self, hashes: Sequence[bytes]) -> None:
        self.plan.forget(self.runs.forget(hashes))

    def add_page(self, page: Page) -> None:
        super().add_page(page)
        self._queued[page] = self.runs.now

    def discard_page(self, page: Page) -> None:
        super().discard_page(page)
        self._queued.pop(page, None)

    def victims(self, count: int) -> list[Block] | Page:
        if self._queued and (page := self._spent_page()):
            return page
        while self.blocks and self.plan.kept and not self._oldest_is_unplanned():
            run, start, end = self.plan.evict(count)
            if blocks := self._evictable(run.keys[start:end]):
                return blocks
        return super().victims(1)

    def _oldest_is_unplanned(self) -> bool:
        """Its run was forgotten, or was given up while a sequence held it."""
        entry, stamp = next(iter(self.entries.items()))
        return isinstance(entry, Block) and stamp.ended < next(iter(self.plan.kept)).used_at

    def _evictable(self, hashes: Sequence[bytes]) -> list[Block]:
        """Those that are cached and not held, each after all that is under it."""
        blocks = [b for b in map(self._tree.by_hash.get, hashes) if b and not b.ref_count]
        if blocks and sum([len(block.children) for block in blocks]) >= len(blocks):
            blocks = blocks[0].subtree()  # there are children that the plan has lost sight of
        return blocks[::-1]

    def _spent_page(self) -> Page | None:
        """A window or a state goes when LRU would evict it, unless its block depends on it."""
        horizon = self.plan.guard.edge.used_at
        while (page := next(iter(self._queued))) and self._queued[page] < horizon:
            assert page.parent is not None
            block, shared = page.parent.closest_child(page.tokens)
            stamp = self.entries.get(block) if block and shared == len(page.tokens) else None
            if stamp is None or self.entries[page].ended < stamp.began:
                return page
            self._queued[page] = self.runs.now  # the block's last sequence saved it, or used it
            self._queued.move_to_end(page)
        return None
