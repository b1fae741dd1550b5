"""The life of a window's or a state's page: held by sequences, saved in the tree, or both.

A saved page is evicted on its own, so a running sequence does not keep those on its path.
"""

from bisect import insort
from typing import NamedTuple

from kvlens.cache.eviction import Lru
from kvlens.cache.groups import StateGroup, WindowGroup
from kvlens.cache.pool import Pool
from kvlens.cache.tree import Block, Frames, Page, Tokens, by_tokens, index_of


class Copy(NamedTuple):
    """Copies must run in order, before any page is written."""

    source: Frames
    target: Frames
    blocks: tuple[int, int] | None = None  # source and target, for groups with their own storage


class Shelf:
    def __init__(self, pool: Pool, lru: Lru) -> None:
        self._pool, self._lru = pool, lru
        self.copies: list[Copy] = []

    def new(self, group: WindowGroup | StateGroup) -> Page:
        """Held. Its frames must be free."""
        return self.hold(self._pool.new_page(group.name, group.frames))

    def hold(self, page: Page) -> Page:
        page.ref_count += 1
        self._lru.discard_page(page)
        return page

    def let_go(self, page: Page) -> None:
        page.ref_count -= 1
        if page.ref_count == 0 and page.parent is None:
            self._pool.free_page(page)
        elif page.ref_count == 0:
            self._lru.add_page(page)

    def save(self, page: Page, parent: Block, tokens: Tokens) -> None:
        """`page` must be held."""
        page.parent, page.tokens = parent, tokens
        insort(parent.saved.setdefault(page.group, []), page, key=by_tokens)

    def remove(self, page: Page) -> None:
        assert page.parent is not None
        siblings = page.parent.saved[page.group]
        del siblings[index_of(siblings, page.tokens)]
        if not siblings:
            del page.parent.saved[page.group]
        page.parent = None
        if page.ref_count == 0:
            self._lru.discard_page(page)
            self._pool.free_page(page)

    def remove_orphans(self, parent: Block) -> None:
        """Those whose tokens no child of `parent` has any more."""
        for page in [page for pages in parent.saved.values() for page in pages]:
            if parent.closest_child(page.tokens)[1] < len(page.tokens):
                self.remove(page)
