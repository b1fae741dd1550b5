"""Plain descriptions of the cache, for the API. Making one changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvlens.cache.columns import State
from kvlens.cache.groups import Group, Kind, TokenGroup
from kvlens.cache.hashing import NO_PARENT, Namespace, block_hash
from kvlens.cache.misses import Miss, Stored, explain_with_tiers
from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.shapes import Shape


@dataclass
class BlockCounts(Shape):
    total: int
    """The sum of the other four."""
    free: int
    cached: int
    """Kept for reuse, and evictable."""
    in_use: int
    """Held by a running request."""
    pinned: int
    """Held by a pin, whether or not a request holds them too."""


@dataclass
class ByteCounts(Shape):
    total: int
    free: int
    cached: int
    in_use: int
    pinned: int


@dataclass
class GroupUsage(Shape):
    name: str
    """What its pages hold: `kv`, `hidden`, `window_N`, `recurrent` or `draft`."""
    kind: Kind
    """`tokens` has a page for every block. `window` and `state` have them at checkpoints."""
    page_bytes: int
    used_pages: int
    """The sum of the next three."""
    cached_pages: int
    in_use_pages: int
    pinned_pages: int
    used_bytes: int


@dataclass
class Holdings(Shape):
    """What some namespaces have in the cache."""

    blocks: int = 0
    tokens: int = 0
    pinned_blocks: int = 0


@dataclass
class Usage:
    blocks: BlockCounts
    bytes: ByteCounts
    groups: list[GroupUsage]
    evictions: int
    copies: int
    own: Holdings
    by_tenant: list[tuple[str | None, Holdings]]


@dataclass
class PromptBlock(Shape):
    hash: str
    cached: bool
    """Whether every token of it would hit in the pool."""
    text: str = ""


@dataclass
class Lookup(Shape):
    prompt_tokens: int
    cached_tokens: int
    """What the request would get from the pool. Exact on an idle server."""
    loadable_tokens: int
    """How many more are in lower tiers. It gets those too, unless computing them is quicker."""
    blocks: list[PromptBlock]
    miss: Miss | None
    """Null for a full hit. It takes `loadable_tokens` to be loaded."""
    cached_text_length: int = 0
    """Where the hit, with what is loadable, ends in the blocks' joined `text`, in code points."""


StateName = Literal["free", "cached", "in_use", "pinned"]
STATE_NAMES: tuple[StateName, ...] = ("free", "cached", "in_use", "pinned")  # by State


def usage(cache: PrefixCache, namespace: Namespace) -> Usage:
    geometry, tree = cache.geometry, cache.tree
    free, cached = cache.pool.free_blocks, cache.lru.blocks
    pinned = tree.columns.state == State.PINNED
    pins, total = int(np.count_nonzero(pinned)), geometry.total_blocks
    blocks = BlockCounts(total, free, cached, total - free - cached - pins, pins)
    groups = [_group_usage(cache, group, blocks) for group in geometry.groups]
    sizes = (
        sum(group.page_bytes * getattr(group, f"{state}_pages") for group in groups)
        for state in STATE_NAMES[1:]
    )
    free_bytes = geometry.bytes_of(free, cache.pool.free_frames)
    tenants = {name: Holdings(*counts) for name, counts in tree.tenant_totals.items()}
    for name, holdings in tenants.items():
        leases = (lease for lease in cache.pins.values() if lease.namespace.tenant == name)
        holdings.pinned_blocks = len(set().union(*(lease.pages for lease in leases)))
    own = tree.mask(namespace)
    return Usage(
        blocks,
        ByteCounts(geometry.budget_bytes, free_bytes, *sizes),
        groups,
        cache.evicted_blocks,
        cache.copied_blocks,
        Holdings(*(int(np.sum(part)) for part in (own, tree.columns.length * own, pinned & own))),
        list(tenants.items()),
    )


def _group_usage(cache: PrefixCache, group: Group, blocks: BlockCounts) -> GroupUsage:
    used, cached, pinned = blocks.total - blocks.free, blocks.cached, blocks.pinned
    if not isinstance(group, TokenGroup):
        used, cached = cache.pool.used_pages[group.name], cache.lru.pages[group.name]
        holds = (hold for pin in cache.pins.values() for hold in pin.holds if hold.group is group)
        pinned = len({page for hold in holds for page in hold.pages})
    pages = used, cached, used - cached - pinned, pinned
    return GroupUsage(group.name, group.kind, group.page_bytes, *pages, used * group.page_bytes)


def lookup(
    cache: PrefixCache,
    namespace: Namespace,
    tokens: Sequence[int],
    limit: int | None = None,
    goes_on: bool = True,
    stored: Stored | None = None,
) -> Lookup:
    match = cache.match(namespace, tokens, limit, goes_on)
    cached = match.resumable
    position = max(cached, stored.match.resumable if stored else 0)
    miss = explain_with_tiers(cache, namespace, tokens, limit, match, stored, position)
    blocks, digest = [], NO_PARENT
    for start in range(0, len(tokens), cache.block_size):
        end = min(start + cache.block_size, len(tokens))
        digest = block_hash(namespace, digest, tokens[start:end])
        blocks.append(PromptBlock(digest.hex(), end <= cached))
    return Lookup(len(tokens), cached, position - cached, blocks, miss)
