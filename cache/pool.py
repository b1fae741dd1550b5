"""The blocks and frames that are free. One that was freed is used before an untouched one."""

from collections import Counter

import numpy as np

from kvlens.cache.geometry import Geometry
from kvlens.cache.tree import Frames, Page


class Pool:
    def __init__(self, geometry: Geometry) -> None:
        self._frames_per_block = geometry.block_frames
        self.free_blocks, self.free_frames = geometry.total_blocks, geometry.total_frames
        # Stacks, of which the first `free_blocks` and `free_frames` entries count.
        self.blocks = np.arange(self.free_blocks, dtype=np.int32)[::-1]
        self.frames = np.arange(self.free_frames, dtype=np.int32)[::-1]
        self.block_frames = np.zeros((self.free_blocks, geometry.block_frames), np.int32)
        self.used_pages: Counter[str] = Counter()  # of windows and states, by group

    def new_blocks(self, count: int) -> list[int]:
        """Their pages."""
        self.free_blocks -= count
        assert self.free_blocks >= 0
        if count == 1:  # as a reply grows; a fifth of the time
            page = self.blocks.item(self.free_blocks)
            self.block_frames[page] = self._take(self._frames_per_block)
            return [page]
        pages = self.blocks[self.free_blocks : self.free_blocks + count][::-1]
        frames = self._take(count * self._frames_per_block)
        self.block_frames[pages] = frames.reshape(count, self._frames_per_block)[::-1]
        listed: list[int] = pages.tolist()
        return listed

    def free(self, pages: list[int]) -> None:
        freed = self.blocks[self.free_blocks : self.free_blocks + len(pages)]
        freed[:] = pages
        self.free_blocks += len(pages)
        self._give_back(self.block_frames.take(freed, 0).ravel())

    def new_page(self, group: str, frames: int) -> Page:
        self.used_pages[group] += 1
        return Page(group, self._take(frames).copy())

    def free_page(self, page: Page) -> None:
        self.used_pages[page.group] -= 1
        self._give_back(page.frames)

    def _take(self, count: int) -> Frames:
        self.free_frames -= count
        assert self.free_frames >= 0
        return self.frames[self.free_frames : self.free_frames + count]

    def _give_back(self, frames: Frames) -> None:
        self.frames[self.free_frames : self.free_frames + len(frames)] = frames
        self.free_frames += len(frames)
