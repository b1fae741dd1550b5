"""Facts about every block, in arrays, so that a million are counted or sorted in milliseconds."""

import time
from enum import IntEnum
from typing import Any

import numpy as np

NO_NAMESPACE, NO_PAGE = 0, -1


class State(IntEnum):
    FREE = 0
    CACHED = 1  # kept for reuse, and evictable
    IN_USE = 2  # held by a running request
    PINNED = 3  # held by a pin, whether or not it is in use too


class Columns:
    """Indexed by `Block.page`. Only `state` and `namespace` mean anything outside the tree."""

    def __init__(self, blocks: int) -> None:
        self.state = np.zeros(blocks, np.int8)
        self.namespace = np.zeros(blocks, np.int64)  # its number in the tree
        self.parent = np.zeros(blocks, np.int32)
        self.depth = np.zeros(blocks, np.int32)
        self.length = np.zeros(blocks, np.int16)  # tokens
        self.hits = np.zeros(blocks, np.int64)
        self.created_at, self.last_used_at = np.zeros(blocks), np.zeros(blocks)
        # The same two events by a counter, so that no two blocks tie.
        self.created, self.last_used = np.zeros(blocks, np.int64), np.zeros(blocks, np.int64)
        self._ticks = 0
        facts = self.namespace, self.parent, self.depth, self.length, self.created, self.last_used
        # One cell is written in half the time through a memoryview.
        self._cells: list[Any] = [c.data for c in (*facts, self.created_at, self.last_used_at)]

    def create(self, pages: list[int], namespace: int, parent: int, depth: int, size: int) -> None:
        """A chain of blocks of this size, of which the first has this parent and depth."""
        spaces, parents, depths, lengths, created, used, created_at, used_at = self._cells
        now, tick = time.time(), self._ticks
        for page in pages:
            tick += 1
            spaces[page], parents[page], depths[page], lengths[page] = (
                namespace,
                parent,
                depth,
                size,
            )
            created[page] = used[page] = tick
            created_at[page] = used_at[page] = now
            parent, depth = page, depth + 1
        self._ticks = tick

    def use(self, pages: list[int], hit: bool) -> None:
        """`pages` are a path from the root. The first counts as the last used, as in eviction."""
        path = np.array(pages, np.int64)
        self.hits[path] += hit
        self.last_used[path] = self._ticks + np.arange(len(path), 0, -1)
        self.last_used_at[path] = time.time()
        self._ticks += len(path)
