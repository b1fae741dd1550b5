"""The life of a block: taken from the pool, held, let go, evicted."""

from kvlens.cache.columns import State
from kvlens.cache.events import Events
from kvlens.cache.eviction import Eviction, History, Lru
from kvlens.cache.geometry import Geometry
from kvlens.cache.lease import Lease
from kvlens.cache.pool import Pool
from kvlens.cache.shelf import Shelf
from kvlens.cache.tree import Block, Page, Tree

HISTORY_POOLS = 4  # evicted hashes are remembered for this many pools' worth of blocks
FREE, CACHED, IN_USE, PINNED = map(int, State)  # NumPy is slower to store an enum


class Store:
    """What `PrefixCache` is built on. It knows nothing of tokens or of what may be reused."""

    def __init__(self, geometry: Geometry, eviction: Eviction) -> None:
        self.eviction = eviction
        self.geometry, self.tree = geometry, Tree(geometry.block_size, geometry.total_blocks)
        self.pool, self.lru, self.events = Pool(geometry), Lru(geometry.block_frames), Events()
        self.shelf, self._columns = Shelf(self.pool, self.lru), self.tree.columns
        self.history = History(HISTORY_POOLS * geometry.total_blocks + 1024)
        self.evicted_blocks = 0

    @property
    def available(self) -> tuple[int, int]:
        """The blocks and the frames that are free or can be evicted."""
        return self.pool.free_blocks + self.lru.blocks, self.pool.free_frames + self.lru.frames

    def _hold(self, lease: Lease, index: int, block: Block) -> None:
        block.ref_count += 1
        block.pins += lease.pinned
        self._columns.state[block.page] = PINNED if block.pins else IN_USE
        self.lru.discard(block)
        lease.blocks[index : index + 1], lease.pages[index : index + 1] = [block], [block.page]

    def _let_go(self, lease: Lease, block: Block) -> None:
        block.ref_count -= 1
        block.pins -= lease.pinned
        held = PINNED if block.pins else IN_USE
        self._columns.state[block.page] = held if block.ref_count else CACHED
        if block.ref_count == 0 and block.parent is None:
            self._free(block)
        elif block.ref_count == 0:
            self.lru.add(block)

    def _remove(self, block: Block) -> None:
        parent = block.parent
        self.tree.detach(block)
        if parent is not None and not parent.children:
            self.shelf.remove_orphans(parent)
            self.tree.prune(parent)
        if block.ref_count == 0:
            self.lru.discard(block)
            self._free(block)

    def _free(self, block: Block) -> None:
        self.pool.free_block(block)
        self._columns.state[block.page], self._columns.hits[block.page] = FREE, 0

    def _fits(self, blocks: int, frames: int) -> bool:
        """`frames` are wanted besides those of the blocks."""
        most_blocks, most_frames = self.available
        return blocks <= most_blocks and frames + blocks * self.geometry.block_frames <= most_frames

    def _new_block(self) -> Block:
        self._make_room(1, self.geometry.block_frames)
        return self.pool.new_block()

    def _make_room(self, blocks: int, frames: int) -> None:
        while self.pool.free_blocks < blocks or self.pool.free_frames < frames:
            victim = self.lru.victim()
            if isinstance(victim, Page):
                self.shelf.remove(victim)
                continue
            self.history.note(victim.hash, "evicted")
            self.events.note("evicted", victim.namespace, [victim])
            self._remove(victim)
            self.evicted_blocks += 1
