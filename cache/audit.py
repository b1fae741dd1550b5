"""Recomputes the cache's invariants from first principles."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from kvlens.cache.adaptive import Adaptive
from kvlens.cache.columns import State
from kvlens.cache.hashing import block_hash
from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.tree import Block, Page


def audit(cache: PrefixCache) -> list[str]:
    """The problems found. They name no tokens or hashes, which would be a tenant's text."""
    published: list[Block] = []
    problems = [*_check_tree(cache, published), *_check_leases(cache)]
    held = Counter(block for lease in cache.leases for block in lease.blocks)
    live = {*published, *held}
    if any(block.ref_count != held[block] for block in live):
        problems.append("a reference count differs from the number of leases")
    saved: list[Page] = []
    problems += _check_saved([*cache.tree.roots.values(), *published], saved)
    holds = Counter(page for lease in cache.leases for hold in lease.holds for page in hold.pages)
    pages = {*saved, *holds}
    if any(page.ref_count != holds[page] for page in pages):
        problems.append("a page's reference count differs from the number of leases")
    problems += _check_lru(
        cache, {block for block in published if block not in held}, {*saved} - {*holds}
    )
    problems += _check_pool(cache, live, pages)
    problems += _check_columns(cache, live)
    return list(dict.fromkeys(problems))


def _check_tree(cache: PrefixCache, published: list[Block]) -> Iterator[str]:
    """Also collects the tree's blocks in `published`."""
    for namespace, root in cache.tree.roots.items():
        if not root.children:
            yield "a namespace with no blocks is kept"
        parents = [root]
        for parent in parents:
            parents += parent.children
            for before, block in zip([None, *parent.children], parent.children, strict=False):
                if block.parent is not parent or block.depth != parent.depth + 1:
                    yield "a block's parent or depth is wrong"
                if block.hash != block_hash(namespace, parent.hash, block.tokens):
                    yield "a block's hash does not match its tokens"
                if not 0 < len(block.tokens) <= cache.block_size:
                    yield "a block has too few or too many tokens"
                if block.children and len(block.tokens) < cache.block_size:
                    yield "a partial block has children"
                if before and before.tokens >= block.tokens[: len(before.tokens)]:
                    yield "siblings are out of order, or one is a prefix of another"
        published += parents[1:]
    if cache.tree.by_hash != {block.hash: block for block in published}:
        yield "the index of hashes differs from the tree"


def _check_saved(parents: list[Block], saved: list[Page]) -> Iterator[str]:
    """Also collects the saved pages in `saved`."""
    for parent in parents:
        for group, pages in parent.saved.items():
            saved += pages
            if not pages or any(a.tokens >= b.tokens for a, b in pairwise(pages)):
                yield "saved pages are out of order"
            if any(page.parent is not parent or page.group != group for page in pages):
                yield "a saved page's parent or group is wrong"
            if not parent.children:
                yield "a page is saved with no block beside it"


def _check_leases(cache: PrefixCache) -> Iterator[str]:
    writable: Counter[Block] = Counter()
    for lease in cache.leases:
        if not lease.computed <= lease.served <= len(lease.blocks) * cache.block_size:
            yield "a lease's lengths do not fit its blocks"
        if lease.pages != [block.page for block in lease.blocks]:
            yield "a lease's page table differs from its blocks"
        index, offset = divmod(lease.served, cache.block_size)
        for block in [] if lease.borrowed else lease.blocks[index:]:
            writable[block] += 1
            if block.parent is not None and (block.depth > index or len(block.tokens) > offset):
                yield "a lease may write over published tokens"
    if any(count > 1 for count in writable.values()):
        yield "two leases may write to one block"


def _check_lru(cache: PrefixCache, blocks: set[Block], pages: set[Page]) -> Iterator[str]:
    """`blocks` and `pages` are those that nobody holds."""
    lru = cache.lru
    frames = len(blocks) * cache.geometry.block_frames + sum(len(page.frames) for page in pages)
    counts = len(blocks), frames, Counter(page.group for page in pages)
    if lru.entries.keys() != blocks | pages or (lru.blocks, lru.frames, lru.pages) != counts:
        yield "the eviction list differs from what nobody holds"
    if isinstance(lru, Adaptive) and not lru.plan.adds_up():
        yield "the eviction policy's counts do not add up"
    passed: set[Block | Page] = set()
    for entry in lru.entries:
        if isinstance(entry, Block) and not passed.issuperset(entry.children):
            yield "a block would be evicted before its child"
        passed.add(entry)


def _check_columns(cache: PrefixCache, live: set[Block]) -> Iterator[str]:
    tree, columns = cache.tree, cache.tree.columns
    pins = Counter(block for lease in cache.pins.values() for block in lease.blocks)
    states = np.zeros_like(columns.state)
    for block in live:
        held = State.IN_USE if block.ref_count else State.CACHED
        states[block.page] = State.PINNED if pins[block] else held
        if block.pins != pins[block] or (block.pins and block.parent is None):
            yield "a block's count of pins is wrong, or a pinned block is outside the tree"
        if block.parent is not None:
            facts = (
                column[block.page] for column in (columns.parent, columns.depth, columns.length)
            )
            if tuple(facts) != (block.parent.page, block.depth, len(block.tokens)):
                yield "a block differs from its columns"
    if not np.array_equal(states, columns.state):
        yield "the column of states differs from the blocks"
    pages = {block.page: block for block in tree.by_hash.values()}
    if tree.by_page != pages or np.flatnonzero(columns.namespace).tolist() != sorted(pages):
        yield "the index of pages differs from the tree"


def _check_pool(cache: PrefixCache, live: set[Block], pages: set[Page]) -> Iterator[str]:
    pool, geometry = cache.pool, cache.geometry
    used = np.array([block.page for block in live], np.int32)
    frames = [pool.block_frames[used].ravel(), *(page.frames for page in pages)]
    for name, parts, total in (
        ("block", [used, pool.blocks[: pool.free_blocks]], geometry.total_blocks),
        ("frame", [*frames, pool.frames[: pool.free_frames]], geometry.total_frames),
    ):
        if not np.array_equal(np.sort(np.concatenate(parts)), np.arange(total)):
            yield f"a {name} is lost, or has two owners"
    if pool.used_pages != Counter(page.group for page in pages):
        yield "a group's count of pages does not add up"
