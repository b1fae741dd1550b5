"""A running sequence's pages in a windowed or a recurrent group.

A *checkpoint* is a length at which every such group has saved what it needs to resume.
"""

from collections.abc import Callable, Collection

import numpy as np

from kvlens.cache.groups import StateGroup, WindowGroup
from kvlens.cache.shelf import Copy, Shelf
from kvlens.cache.tree import Block, Frames, Page, Tokens, closest, find

# For a block's index: its parent, and its tokens before the checkpoint.
Places = Callable[[int], tuple[Block, Tokens]]


class WindowHold:
    """The pages from the window of the next token on. Those behind it are let go."""

    def __init__(self, group: WindowGroup, shelf: Shelf, block_size: int) -> None:
        self.group, self._shelf, self._size = group, shelf, block_size
        self._pages: dict[int, Page] = {}  # by block, in order
        self._first = 0  # the block of the first page
        self.written = 0  # earlier positions are only read
        self._borrowed = False  # the last page is another's, and is copied before it is written

    @property
    def pages(self) -> Collection[Page]:
        return self._pages.values()

    def resume(self, places: Places, length: int) -> None:
        self.release()
        blocks = self._window(length)
        for index in blocks:
            parent, tokens = places(index)
            page, _ = closest(parent.saved[self.group.name], tokens)
            assert page is not None
            self._pages[index] = self._shelf.hold(page)
        self._first, self.written, self._borrowed = blocks.start, length, length % self._size > 0

    def blank_pages(self, length: int) -> int:
        return len(self._window(length))

    def blank(self, length: int) -> None:
        """As `resume`, on new pages that the caller fills."""
        blocks = self._window(length)
        self._pages = {index: self._shelf.new(self.group) for index in blocks}
        self._first, self.written = blocks.start, length

    def missing_frames(self, length: int) -> int:
        return (len(self._missing(length)) + self._borrowed) * self.group.frames

    def grow(self, length: int) -> None:
        if self._borrowed:
            index, target = self.written // self._size, self._shelf.new(self.group)
            source, self._pages[index], self._borrowed = self._pages[index], target, False
            self._shelf.copies.append(Copy(source.frames, target.frames))
            self._shelf.let_go(source)
        for index in self._missing(length):
            self._pages[index] = self._shelf.new(self.group)

    def table(self) -> Frames:
        """[block, frame], with zeros behind the window."""
        frames = np.zeros((self._first + len(self._pages), self.group.frames), np.int32)
        frames[self._first :] = [page.frames for page in self._pages.values()]
        return frames

    def can_resume(self, length: int) -> bool:
        return self._window(length).start >= self._first

    def save(self, places: Places, length: int) -> None:
        for index in self._window(length):
            page, (parent, tokens) = self._pages[index], places(index)
            if page.parent is not None and len(page.tokens) < len(tokens):
                self._shelf.remove(page)  # it has grown since
            rival, shared = closest(parent.saved.get(page.group, []), tokens)
            if page.parent is None and shared < len(tokens):
                if rival is not None and shared == len(rival.tokens):  # a shorter copy
                    self._shelf.remove(rival)
                self._shelf.save(page, parent, tokens)

    def advance(self, computed: int, written: int) -> None:
        self.written = max(self.written, written)
        while self._first < self._window(computed).start:
            self._shelf.let_go(self._pages.pop(self._first))
            self._first += 1

    def release(self) -> None:
        while self._pages:
            self._shelf.let_go(self._pages.popitem()[1])

    def _window(self, length: int) -> range:
        """The blocks that the token after `length` others looks back into."""
        return range(self.group.first_seen(length) // self._size, -(-length // self._size))

    def _missing(self, length: int) -> range:
        return range(self._first + len(self._pages), -(-length // self._size))


class StateHold:
    """A step reads one state and writes others, so a saved state is shared with no copy."""

    def __init__(self, group: StateGroup, shelf: Shelf, block_size: int) -> None:
        self.group, self._shelf, self._size = group, shelf, block_size
        self._states: dict[int, Page] = {}  # by the tokens that each sums up, or will
        self._spare: Page | None = None  # for the next step's last state

    @property
    def pages(self) -> Collection[Page]:
        return [*self._states.values(), *filter(None, [self._spare])]

    def resume(self, places: Places, length: int) -> None:
        self.release()
        parent, tokens = places((length - 1) // self._size)
        page = find(parent.saved[self.group.name], tokens)
        assert page is not None
        self._states[length] = self._shelf.hold(page)

    def blank_pages(self, length: int) -> int:
        return 1

    def blank(self, length: int) -> None:
        self._states[length] = self._shelf.new(self.group)

    def missing_frames(self, length: int) -> int:
        return 0 if self._spare else self.group.frames

    def grow(self, length: int) -> None:
        self._spare = self._spare or self._shelf.new(self.group)

    def source(self, length: int) -> Frames | None:
        return self._states[length].frames if length else None

    def target(self, length: int) -> Frames:
        """For a step's first target the spare is taken; for the others, free frames."""
        self._states[length], self._spare = self._spare or self._shelf.new(self.group), None
        return self._states[length].frames

    def can_resume(self, length: int) -> bool:
        return length in self._states

    def save(self, places: Places, length: int) -> None:
        page, (parent, tokens) = self._states[length], places((length - 1) // self._size)
        if page.parent is None and not find(parent.saved.get(page.group, []), tokens):
            self._shelf.save(page, parent, tokens)

    def advance(self, computed: int, written: int) -> None:
        self.drop(lambda length: length < computed)

    def recycle(self, computed: int) -> None:
        """Once a step in flight has read the state at `computed`, the next may write over it."""
        if max(self._states, default=0) > computed:
            self.drop(lambda length: length <= computed)

    def drop(self, unwanted: Callable[[int], bool]) -> None:
        for length in [*filter(unwanted, self._states)]:
            self._shelf.let_go(self._states.pop(length))

    def release(self) -> None:
        for page in self.pages:
            self._shelf.let_go(page)
        self._states, self._spare = {}, None


Hold = WindowHold | StateHold


def new_hold(group: WindowGroup | StateGroup, shelf: Shelf, block_size: int) -> Hold:
    if isinstance(group, WindowGroup):
        return WindowHold(group, shelf, block_size)
    return StateHold(group, shelf, block_size)
