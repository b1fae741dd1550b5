"""Each request's hit, in blocks: from the real cache, and from one that knows the future.

Requests run one at a time. One that is longer than the cache keeps as much of its start as fits.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from kvlens.app.replay.trace import Trace
from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import TokenGroup
from kvlens.cache.hashing import Namespace
from kvlens.cache.policies import Eviction
from kvlens.cache.prefix_cache import PrefixCache


def real_hits(trace: Trace, size: int, eviction: Eviction) -> Iterator[int]:
    """A trace tells nothing of a block's tokens, so one token, its number, stands for them all."""
    size = min(size, trace.distinct_blocks)
    cache = PrefixCache(Geometry(1, (TokenGroup("kv", 1),), size), eviction=eviction)
    namespace = Namespace()
    for request in trace.requests:
        tokens = request.blocks[:size]
        lease = cache.acquire(namespace, tokens)
        assert lease is not None
        yield lease.computed
        cache.advance(lease, tokens, len(tokens))
        cache.release(lease, tokens, request.generated)


def optimal_hits(trace: Trace, size: int) -> Iterator[int]:
    """Belady's rule: evict the block whose next use is furthest off.

    Like the real cache it holds the running request. A child is never used sooner than its parent,
    and has a higher number, so it goes first.
    """
    cached: set[int] = set()
    queue: list[tuple[int, int]] = []  # (-next use, -block). Those that are past sink to the end.
    for now, (request, uses) in enumerate(zip(trace.requests, _next_uses(trace), strict=True)):
        blocks = request.blocks[:size]
        yield len(cached.intersection(blocks))
        cached.update(blocks)
        while len(cached) > size:
            cached.remove(-heappop(queue)[1])
        for block, use in zip(blocks, uses, strict=False):
            heappush(queue, (-use, -block))
        if len(queue) > 4 * size:
            heapify(queue := [entry for entry in queue if -entry[0] > now])


def _next_uses(trace: Trace) -> list[list[int]]:
    """For each block of each request, the next request that has it."""
    uses, following = [], [len(trace.requests)] * trace.distinct_blocks
    for now, request in reversed(list(enumerate(trace.requests))):
        uses.append([following[block] for block in request.blocks])
        for block in request.blocks:
            following[block] = now
    return uses[::-1]
