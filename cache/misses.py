"""Why a prompt was not served whole from the cache."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kvlens.cache.eviction import Departure
from kvlens.cache.groups import lengths_up_to, longest
from kvlens.cache.hashing import NO_PARENT, Namespace, block_hash
from kvlens.cache.prefix_cache import Match, PrefixCache, Reuse
from kvlens.cache.shapes import Shape

Reason = Literal[
    "disabled",
    "partial_block",
    "layer_not_cached",
    "no_checkpoint",
    "cleared",
    "evicted",
    "diverged",
    "new",
]
Cause = Literal[
    "changed_value",
    "reordered",
    "inserted",
    "removed",
    "replaced",
    "template",
    "retokenized",
    "edited_reply",
]


@dataclass(frozen=True)
class Miss(Shape):
    """Why a prompt was not served whole from the cache."""

    position: int
    """The first token not served."""
    recoverable_tokens: int
    """How many more would have hit without this cause."""
    reason: Reason
    """The first of these that applies. `new` is no fault."""
    flag: str | None = None
    """The setting that prevented the hit."""
    group: str | None = None
    """For `no_checkpoint`: the group that cannot resume there."""
    seconds_ago: float | None = None
    """Since it was `cleared` or `evicted`."""
    tier: str | None = None
    """For `evicted`: a lower tier had it, but was too slow, or failed."""
    cause: Cause | None = None
    """For `diverged`, as are the next five: what kind of difference it is."""
    cached_text: str | None = None
    """What the known prompt has here, up to where they match again. A long text is shortened."""
    prompt_text: str | None = None
    """What this prompt has in its place."""
    text_before: str | None = None
    """A little of what both have before the difference."""
    text_after: str | None = None
    message_index: int | None = None
    """The message that differs, in a chat."""
    advice: str = ""
    """The cause and its remedy, in words."""

    def without_quotes(self) -> "Miss":
        return replace(self, cached_text=None, prompt_text=None, text_before=None, text_after=None)


class Stored(NamedTuple):
    """What lower tiers hold of a prompt."""

    match: Match  # its blocks have no pages
    tier: str  # that has the last of it


def explain_with_tiers(
    cache: PrefixCache,
    namespace: Namespace,
    tokens: Sequence[int],
    limit: int | None,
    match: Match,
    stored: Stored | None,
    position: int,
) -> Miss | None:
    """As `explain`, for a hit that was the pool's `match` and, once loaded, ends at `position`."""
    if stored and stored.match.resumable > position:
        return Miss(position, stored.match.resumable - position, "evicted", tier=stored.tier)
    if stored and stored.match.served > match.served:
        match = stored.match
    match = match._replace(served=max(match.served, position), resumable=position)
    return explain(cache, namespace, tokens, limit, match)


def explain(
    cache: PrefixCache,
    namespace: Namespace,
    tokens: Sequence[int],
    limit: int | None = None,
    match: Match | None = None,
) -> Miss | None:
    """The first reason that applies, or None for a full hit. `new` may yet prove `diverged`.

    `limit` is the first position whose hidden state is wanted from a layer that is not cached.
    """
    match = match or cache.match(namespace, tokens, limit)
    position = match.resumable
    if position == len(tokens):
        return None
    if cache.reuse is Reuse.NONE:
        return Miss(position, 0, "disabled", flag="--no-enable-prefix-caching")
    if cache.reuse is Reuse.WHOLE_BLOCKS:
        _, shared = cache.tree.longest_prefix(namespace, tokens)
        if position == match.served < shared:
            return Miss(position, shared - position, "partial_block", flag="--no-partial-reuse")
    if limit is not None and limit < match.served:
        return Miss(position, match.served - position, "layer_not_cached", flag="--hidden-layers")
    if position < match.served:
        group = _limiter(cache, tokens, match)
        return Miss(position, match.served - position, "no_checkpoint", group=group)
    length, departure = _once_cached(cache, namespace, tokens, match)
    if departure is not None and departure.reason == "partial_block":
        return Miss(position, length - position, "partial_block", flag="--no-partial-reuse")
    if departure is not None:
        ago = time.time() - departure.time
        return Miss(position, length - position, departure.reason, seconds_ago=ago)
    return Miss(position, 0, "new")


def _limiter(cache: PrefixCache, tokens: Sequence[int], match: Match) -> str:
    """The group that, even alone, can resume least far."""
    possible, size = lengths_up_to(match.served), cache.block_size
    return min(
        cache.geometry.groups,
        key=lambda group: longest(group.resumable(match.path, tokens, size) & possible),
    ).name


def _once_cached(
    cache: PrefixCache, namespace: Namespace, tokens: Sequence[int], match: Match
) -> tuple[int, Departure | None]:
    """How far remembered blocks carry on past the match, and how the first of them went."""
    size, length, first = cache.block_size, match.served, None
    parent = match.path[length // size - 1].hash if length >= size else NO_PARENT
    for start in range(length // size * size, len(tokens), size):
        for end in range(min(start + size, len(tokens)), length, -1):
            digest = block_hash(namespace, parent, tokens[start:end])
            if digest in cache.history.departures:
                length, parent, first = end, digest, first or cache.history.departures[digest]
                break
        if length < start + size:
            break
    return length, first
