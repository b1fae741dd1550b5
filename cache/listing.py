"""One namespace's blocks: filtered, sorted and paged, or one in detail."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvlens.cache.groups import Group, StateGroup, TokenGroup
from kvlens.cache.hashing import Namespace
from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.shapes import Shape
from kvlens.cache.tree import Block, closest, find
from kvlens.cache.views import STATE_NAMES, StateName

Sort = Literal["created", "last_used", "hits", "depth"]
Order = Literal["asc", "desc"]
LAST = np.iinfo(np.int64).max
TICK_BITS = 39  # a sort key is a count of up to 2**23 above the tick that breaks ties


@dataclass
class BlockView(Shape):
    hash: str
    parent_hash: str | None
    """Null for a first block."""
    depth: int
    """How many blocks come before it."""
    partial: bool
    """Whether it has fewer than `block_size` tokens."""
    token_ids: list[int]
    state: StateName
    ref_count: int
    """The requests and pins that hold it."""
    hits: int
    """Sequences that started from it, wholly or in part."""
    created_at: float
    """Unix time, as are all times."""
    last_used_at: float
    tier: str
    """`device`: only the pool's blocks are listed."""
    groups: list[str]
    """Those that have a page for it: a window for some of its tokens, or a state within it."""
    child_count: int
    loaded_from: str | None = None
    """The lower tier that it came from; null if it was computed here."""
    text: str = ""


@dataclass
class BlockPage(Shape):
    data: list[BlockView]
    has_more: bool
    object: Literal["list"] = "list"


@dataclass(frozen=True)
class Selection:
    limit: int = 100
    after: bytes | None = None
    sort: Sort = "created"
    order: Order = "asc"
    state: StateName | None = None
    partial: bool | None = None
    min_hits: int = 0
    min_depth: int = 0
    max_depth: int | None = None
    parent: bytes | None = None


@dataclass
class Found:
    block: BlockView
    children: list[BlockView]  # the most hit
    prefix: list[int]  # every token up to its last


def list_blocks(cache: PrefixCache, namespace: Namespace, selection: Selection) -> BlockPage | None:
    """None if `after` or `parent` is not a block of the namespace."""
    tree, columns = cache.tree, cache.tree.columns
    chosen = tree.mask(namespace)
    if selection.state is not None:
        chosen &= columns.state == STATE_NAMES.index(selection.state)
    if selection.partial is not None:
        chosen &= (columns.length < cache.block_size) == selection.partial
    if selection.min_hits:
        chosen &= columns.hits >= selection.min_hits
    if selection.min_depth:
        chosen &= columns.depth >= selection.min_depth
    if selection.max_depth is not None:
        chosen &= columns.depth <= selection.max_depth
    if selection.parent is not None:
        if (parent := tree.find(namespace, selection.parent)) is None:
            return None
        chosen &= columns.parent == parent.page
    keys = _keys(cache, selection.sort, selection.order, slice(None))
    if selection.after is not None:
        if (last := tree.find(namespace, selection.after)) is None:
            return None
        chosen &= keys > keys[last.page]
    pages = _least(np.where(chosen, keys, LAST), selection.limit + 1)
    views = [describe(cache, tree.by_page[page]) for page in pages[: selection.limit]]
    return BlockPage(views, len(pages) > selection.limit)


def find_block(cache: PrefixCache, namespace: Namespace, digest: bytes, limit: int) -> Found | None:
    if (block := cache.tree.find(namespace, digest)) is None:
        return None
    children = [describe(cache, child) for child in most_hit(cache, namespace, block, limit)]
    return Found(describe(cache, block), children, block.prefix())


def most_hit(cache: PrefixCache, namespace: Namespace, parent: Block, limit: int) -> list[Block]:
    """Its children, or as many as `limit`: most hit first, then newest first."""
    tree = cache.tree
    if len(parent.children) > len(tree.columns.parent) // 50:  # then a scan is the quicker
        pages = np.flatnonzero(tree.mask(namespace) & (tree.columns.parent == parent.page))
    else:
        pages = np.array([child.page for child in parent.children], np.int64)
    best = pages[_least(_keys(cache, "hits", "desc", pages), limit)]
    return [tree.by_page[page] for page in best.tolist()]


def describe(cache: PrefixCache, block: Block) -> BlockView:
    columns, page = cache.tree.columns, block.page
    return BlockView(
        hash=block.hash.hex(),
        parent_hash=block.parent.hash.hex() if block.parent and block.depth else None,
        depth=block.depth,
        partial=len(block.tokens) < cache.block_size,
        token_ids=list(block.tokens),
        state=STATE_NAMES[columns.state.item(page)],
        ref_count=block.ref_count,
        hits=columns.hits.item(page),
        created_at=columns.created_at.item(page),
        last_used_at=columns.last_used_at.item(page),
        tier="device",
        groups=[group.name for group in cache.geometry.groups if _has_page(block, group)],
        child_count=len(block.children),
    )


def _has_page(block: Block, group: Group) -> bool:
    assert block.parent is not None
    saved, tokens = block.parent.saved.get(group.name, []), block.tokens
    if isinstance(group, StateGroup):
        return any(find(saved, tokens[: count + 1]) for count in range(closest(saved, tokens)[1]))
    return isinstance(group, TokenGroup) or closest(saved, tokens)[1] > 0


def _keys(
    cache: PrefixCache, sort: Sort, order: Order, pages: slice | NDArray[np.int64]
) -> NDArray[np.int64]:
    columns = cache.tree.columns
    keys: NDArray[np.int64] = getattr(columns, sort)[pages]
    if sort in ("hits", "depth"):
        keys = np.minimum(keys, (LAST >> TICK_BITS) - 1, dtype=np.int64)
        keys <<= TICK_BITS
        keys += columns.created[pages]
    return keys if order == "asc" else -keys


def _least(keys: NDArray[np.int64], count: int) -> list[int]:
    """The places of the least keys below LAST, in order. No two of those may be equal."""
    bound = np.partition(keys, count)[count] if count < len(keys) else LAST
    places = np.flatnonzero(keys < bound)
    ordered: list[int] = places[np.argsort(keys[places])].tolist()
    return ordered
