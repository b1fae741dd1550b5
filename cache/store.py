"""The life of a block: taken from the pool, held, let go, evicted.

Methods take many blocks at once, since a call costs more than all that is done for one block.
"""

from collections.abc import Iterable, Sequence

from kvlens.cache.adaptive import Adaptive
from kvlens.cache.columns import State
from kvlens.cache.events import Events
from kvlens.cache.eviction import History, Lru
from kvlens.cache.geometry import Geometry
from kvlens.cache.lease import Lease
from kvlens.cache.policies import Eviction
from kvlens.cache.pool import Pool
from kvlens.cache.shelf import Shelf
from kvlens.cache.tree import Block, Page, Tree

# Evicted hashes are remembered for this many pools' worth of blocks, or this many blocks.
HISTORY_POOLS, LEAST_HISTORY = 4, 1 << 14
FREE, CACHED, IN_USE, PINNED = map(int, State)  # NumPy is slower to store an enum


class Store:
    """What `PrefixCache` is built on. It knows nothing of tokens or of what may be reused."""

    def __init__(self, geometry: Geometry, eviction: Eviction) -> None:
        self.geometry, self.tree = geometry, Tree(geometry.block_size, geometry.total_blocks)
        self.pool, self.events = Pool(geometry), Events()
        adaptive = eviction == "adaptive"
        self.lru = Adaptive(geometry, self.tree) if adaptive else Lru(geometry.block_frames)
        self.shelf, self._columns = Shelf(self.pool, self.lru), self.tree.columns
        self._state = self._columns.state.data  # a memoryview, which is quicker for one cell
        self.history = History(max(HISTORY_POOLS * geometry.total_blocks, LEAST_HISTORY))
        self.evicted_blocks = 0
        # A reply needs a block at a time, but evicting several costs little more than one.
        self._reply_batch = min(max(geometry.total_blocks // 512, 1), 32)

    @property
    def available(self) -> tuple[int, int]:
        """The blocks and the frames that are free or can be evicted."""
        return self.pool.free_blocks + self.lru.blocks, self.pool.free_frames + self.lru.frames

    def _hold(self, lease: Lease, index: int, blocks: Sequence[Block]) -> None:
        """Put blocks that are in use or cached in the lease, from `index` on."""
        self.lru.remove([block for block in blocks if not block.ref_count])
        state, pinned = self._state, lease.pinned
        for block in blocks:
            block.ref_count += 1
            block.pins += pinned
            state[block.page] = PINNED if block.pins else IN_USE
        places = slice(index, index + len(blocks))
        lease.blocks[places], lease.pages[places] = blocks, [block.page for block in blocks]

    def _hold_new(self, lease: Lease, count: int, batch: int = 1) -> None:
        """Add blank blocks to the lease. They must fit."""
        self._make_room(count, count * self.geometry.block_frames, batch)
        pages, state, blocks = self.pool.new_blocks(count), self._state, lease.blocks
        for page in pages:
            blocks.append(block := Block(page))
            block.ref_count, state[page] = 1, IN_USE
        lease.pages += pages

    def _let_go(self, lease: Lease, blocks: Iterable[Block]) -> None:
        """Each must come before its parent."""
        state, pinned = self._state, lease.pinned
        cached, unwanted = [], []
        for block in blocks:
            block.ref_count -= 1
            block.pins -= pinned
            if block.ref_count:
                state[block.page] = PINNED if block.pins else IN_USE
            elif block.parent is None:
                unwanted.append(block)
            else:
                state[block.page] = CACHED
                cached.append(block)
        self.lru.add(cached)
        if unwanted:
            self._free(unwanted)

    def _remove(self, blocks: Sequence[Block]) -> None:
        """Take them out of the tree. Each must come after all its children."""
        for parent in self.tree.detach(blocks):
            self.shelf.remove_orphans(parent)
        unheld = [block for block in blocks if not block.ref_count]
        self.lru.remove(unheld)
        self._free(unheld)

    def _free(self, blocks: Sequence[Block]) -> None:
        pages = [block.page for block in blocks]
        self.pool.free(pages)
        state, hits = self._state, self._columns.hits.data
        for page in pages:
            state[page], hits[page] = FREE, 0

    def _fits(self, blocks: int, frames: int) -> bool:
        """`frames` are wanted besides those of the blocks."""
        most_blocks, most_frames = self.available
        return blocks <= most_blocks and frames + blocks * self.geometry.block_frames <= most_frames

    def _make_room(self, blocks: int, frames: int, batch: int = 1) -> None:
        """If any block must go, about `batch` may."""
        pool, block_frames = self.pool, self.geometry.block_frames
        while pool.free_blocks < blocks or pool.free_frames < frames:
            for_frames = (frames - pool.free_frames) // block_frames if block_frames else 0
            victims = self.lru.victims(max(blocks - pool.free_blocks, for_frames, batch))
            if isinstance(victims, Page):
                self.shelf.remove(victims)
                continue
            self.history.note([block.hash for block in victims], "evicted")
            self.events.note("evicted", victims[0].namespace, victims)
            self._remove(victims)
            self.evicted_blocks += len(victims)
