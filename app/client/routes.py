"""The routes that `kvlens cache` calls, each with the way in which replicas' answers are merged."""

from collections.abc import Callable
from typing import NamedTuple

from kvlens.app.client import merging
from kvlens.app.client.terminal import Json

ANSWER_SECONDS = 60


class Route(NamedTuple):
    method: str
    path: str  # {} stands for the name of a block, request or pin
    proof: str  # a field that the answer has if it is from kvlens
    merge: Callable[[dict[str, Json]], Json]
    patience: float | None = ANSWER_SECONDS


class Listing(NamedTuple):
    """A route that answers in pages. A fleet merges their rows, and cuts its own pages."""

    path: str
    key: str  # the field of a row that `after` takes


STATS = Route("GET", "/v1/cache", "own", merging.stats)
LOOKUP = Route("POST", "/v1/cache/lookup", "cached_tokens", merging.longest_hit)
MISSES = Route("GET", "/v1/cache/misses", "data", merging.apart)
CAPACITY = Route("GET", "/v1/cache/capacity", "horizon_tokens", merging.apart)

BLOCKS = Listing("/v1/cache/blocks", "hash")
BLOCK = Route("GET", "/v1/cache/blocks/{}", "hash", merging.block)
REQUESTS = Listing("/v1/cache/requests", "id")
REQUEST = Route("GET", "/v1/cache/requests/{}", "prompts", merging.first)

PINS = Route("GET", "/v1/cache/pins", "quota_blocks", merging.pins)
# It answers once the prompt is computed, however long that takes.
PIN = Route("POST", "/v1/cache/pins", "expires_at", merging.apart, patience=None)
UNPIN = Route("DELETE", "/v1/cache/pins/{}", "deleted", merging.first)

CLEAR_BLOCK = Route("DELETE", "/v1/cache/blocks/{}", "deleted_blocks", merging.deletion)
CLEAR_MINE = Route("DELETE", "/v1/cache", "deleted_blocks", merging.deletion)
CLEAR_ALL = Route("POST", "/reset_prefix_cache", "deleted_blocks", merging.deletion)
