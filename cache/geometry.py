"""The sizes that the cache and the tensors behind it must agree on.

Attention and recurrent groups share one store of equal *frames*, and a page is some number of
them, so any mix of pages fits with no gaps. Other groups have a page for each block.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from kvlens.cache.groups import Group, StateGroup, TokenGroup, WindowGroup

SHORTEST_INTERVAL, LONGEST_INTERVAL = 256, 8192  # tokens
WINDOWS_PER_INTERVAL = 4


@dataclass(frozen=True)
class Geometry:
    block_size: int  # tokens
    groups: tuple[Group, ...]
    total_blocks: int
    total_frames: int = 0
    lead_tokens: int = 1  # how far past its computed tokens a sequence's steps may write

    @cached_property
    def token_groups(self) -> tuple[TokenGroup, ...]:
        return tuple(group for group in self.groups if isinstance(group, TokenGroup))

    @cached_property
    def checkpointed_groups(self) -> tuple[WindowGroup | StateGroup, ...]:
        return tuple(group for group in self.groups if not isinstance(group, TokenGroup))

    @cached_property
    def block_frames(self) -> int:
        return sum(group.frames for group in self.token_groups)

    @cached_property
    def block_bytes(self) -> int:
        return sum(group.page_bytes for group in self.token_groups)

    @cached_property
    def frame_bytes(self) -> int:
        return next((group.page_bytes // group.frames for group in self.groups if group.frames), 0)

    @property
    def budget_bytes(self) -> int:
        return self.bytes_of(self.total_blocks, self.total_frames)

    def bytes_of(self, blocks: int, frames: int) -> int:
        """`frames` includes those of the blocks."""
        return blocks * self.block_bytes + (frames - blocks * self.block_frames) * self.frame_bytes

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def working_frames(self, tokens: int) -> int:
        """The most that a running sequence of this length needs in windows and states."""
        frames = 0
        for group in self.checkpointed_groups:
            pages = 2  # the state that a step reads, and the one that it writes
            if isinstance(group, WindowGroup):
                reach = self.blocks_for(group.window + self.lead_tokens) + 1
                pages = min(reach, self.blocks_for(tokens)) + 1  # and one that is being copied
            frames += pages * group.frames
        return frames

    def frames_for(self, tokens: int) -> int:
        return self.blocks_for(tokens) * self.block_frames + self.working_frames(tokens)

    @cached_property
    def max_tokens(self) -> int:
        """The longest sequence that can run."""
        lengths = range(1, self.total_blocks * self.block_size + 1)
        return bisect_right(lengths, self.total_frames, key=self.frames_for)

    @cached_property
    def checkpoint_frames(self) -> int:
        """What saving the windows and states at one length takes."""
        return sum(
            group.frames * (self.blocks_for(group.window) if isinstance(group, WindowGroup) else 1)
            for group in self.checkpointed_groups
        )

    @cached_property
    def interval_tokens(self) -> int:
        """Between routine checkpoints: so many that they take no more room than the blocks."""
        even = self.checkpoint_frames * self.block_size // max(self.block_frames, 1)
        windows = (group.window for group in self.groups if isinstance(group, WindowGroup))
        tokens = max(SHORTEST_INTERVAL, min(even, LONGEST_INTERVAL))
        tokens = max(tokens, WINDOWS_PER_INTERVAL * max(windows, default=0))
        return 1 << (tokens - 1).bit_length()
