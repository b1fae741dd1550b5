"""Groups: the kinds of thing cached for a sequence, and the lengths at which each can resume.

A set of lengths is an int whose bit n stands for n tokens, so that an intersection is `&`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from kvlens.cache.tree import Block, Tokens, closest, find

Kind = Literal["tokens", "window", "state"]


def lengths_up_to(length: int) -> int:
    return (2 << length) - 1


def longest(lengths: int) -> int:
    return lengths.bit_length() - 1


@dataclass(frozen=True)
class TokenGroup:
    """An entry for every token, in one page a block: full attention's KV, or hidden states."""

    kind: ClassVar[Kind] = "tokens"
    name: str
    page_bytes: int
    frames: int = 0  # in a page; none if it has storage of its own, with a page for each block

    def resumable(self, path: Sequence[Block], tokens: Sequence[int], block_size: int) -> int:
        return lengths_up_to(len(path) * block_size)


@dataclass(frozen=True)
class WindowGroup:
    """Sliding-window KV. It resumes where the pages of the window before were saved."""

    kind: ClassVar[Kind] = "window"
    name: str
    page_bytes: int
    frames: int
    window: int  # tokens that a token sees, itself included

    def first_seen(self, position: int) -> int:
        return max(position - self.window + 1, 0)

    def resumable(self, path: Sequence[Block], tokens: Sequence[int], block_size: int) -> int:
        lengths, since, until = 1, 0, 0  # positions from `since` up to `until` are saved
        for start, parent, part in _places(self.name, path, tokens, block_size):
            since = since if until == start else start
            until = start + closest(parent.saved[self.name], part)[1]
            shortest = max(since + self.window - 1 if since else 0, start)
            if shortest <= until:
                lengths |= lengths_up_to(until - shortest) << shortest
        return lengths


@dataclass(frozen=True)
class StateGroup:
    """One page that sums up a whole prefix, wherever one was saved: recurrent layers' state."""

    kind: ClassVar[Kind] = "state"
    name: str
    page_bytes: int
    frames: int

    def resumable(self, path: Sequence[Block], tokens: Sequence[int], block_size: int) -> int:
        lengths = 1
        for start, parent, part in _places(self.name, path, tokens, block_size):
            saved = parent.saved[self.name]
            for count in range(1, closest(saved, part)[1] + 1):
                if find(saved, part[:count]):
                    lengths |= 1 << (start + count)
        return lengths


Group = TokenGroup | WindowGroup | StateGroup


def _places(
    group: str, path: Sequence[Block], tokens: Sequence[int], block_size: int
) -> Iterator[tuple[int, Block, Tokens]]:
    """Each block that has pages of the group beside it: its position, parent and `tokens`."""
    for block in path:
        if block.parent is not None and group in block.parent.saved:
            start = block.depth * block_size
            yield start, block.parent, tuple(tokens[start : start + block_size])
