"""The hit rate that recent prompts would get from caches of other sizes.

Finished requests are replayed through the eviction policy's own code, with a `Plan` for each size.
That works on runs of blocks, and keeps 8 bytes for a block, so it costs far less than a real cache.
"""

from array import array
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvlens.cache.alignment import TokenArray
from kvlens.cache.hashing import Namespace
from kvlens.cache.plan import Plan
from kvlens.cache.policies import Eviction
from kvlens.cache.runs import Pieces, Runs
from kvlens.cache.shapes import Shape
from kvlens.cache.trail import Known

SCALES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
RECENT_PROMPTS = 10_000
REMEMBERED_POOLS, MOST_BLOCKS, MOST_SPELLS = 16, 1 << 22, 1 << 16
_MIX = 0x2545F4914F6CDD1D  # odd, with no pattern in its bits


@dataclass
class CapacityPoint(Shape):
    scale: float | None
    """Times the present size. Null, as are the sizes, for no limit."""
    cache_tokens: int | None
    cache_bytes: int | None
    hit_rate: float


@dataclass
class CapacityCurve(Shape):
    data: list[CapacityPoint]
    policy: Eviction
    """The one that is simulated, which is the server's."""
    prompts: int
    """How many recent prompts it covers."""
    queried_tokens: int
    hit_rate: float
    """What they really got."""
    horizon_tokens: int
    """The simulation remembers this many tokens. A larger cache is shown as one of this size."""


class Prompt(NamedTuple):
    """What was known of it when it started."""

    length: int
    hit: int  # what it really got
    known: Known
    usable: int  # no size of cache would have served more


class Capacity:
    def __init__(
        self, blocks: int, block_size: int, block_bytes: int, partial: bool, policy: Eviction
    ) -> None:
        """`partial` is whether reuse is to the token."""
        self._block_size, self._block_bytes = block_size, block_bytes
        self._partial, self._unit, self._policy = partial, 1 if partial else block_size, policy
        self._sizes = [max(int(blocks * scale), 1) for scale in SCALES]
        self._remembered = min(REMEMBERED_POOLS * blocks, MOST_BLOCKS)
        self.restart()
        self._weights = np.random.default_rng(0).integers(1 << 62, size=block_size) | 1
        # [queried, really hit, hit at each size, hit with no limit]
        self._prompts: deque[NDArray[np.int64]] = deque()
        self._totals = np.zeros(len(SCALES) + 3, np.int64)

    def note(self, namespace: Namespace, tokens: TokenArray, prompt: Prompt, writes: bool) -> None:
        """A request has ended. `tokens` are its prompt and what it cached of its reply."""
        size, known = self._block_size, prompt.known
        keys, whole = self._keys(tokens, hash(namespace)), known.length // size
        nearest: Pieces = {}
        replaced = None
        if self._partial and len(known.block):
            (key,) = self._keys(known.block, keys[whole - 1] if whole else hash(namespace), whole)
            nearest = self._runs.find(keys[:whole] + array("q", [key]))
            if known.length == len(tokens):  # no block is stored if another starts with its tokens
                keys[whole] = key
            elif len(known.block) == known.length % size:
                replaced = key
        own = self._runs.find(keys)
        held, hits = [plan.hit(own) for plan in self._plans], []
        for plan, blocks in zip(self._plans, held, strict=True):
            hit = blocks * size
            if blocks == whole and plan.hit(nearest) > whole:
                hit = known.length
            elif self._partial and (not blocks or plan.branches_at(keys[blocks - 1])):
                # Another sequence's block has its tokens up to where the two part.
                hit = next((fork for fork in known.forks if hit <= fork < hit + size), hit)
            hits.append(hit)
        hits.append(max(sum(own.values()) * size, known.length // self._unit * self._unit))
        # The trail forgets what is cleared, so it has the last word on what is older than that.
        stale = any(run.used_at <= self._cleared_at for run in own)
        most = min(prompt.usable, known.length if stale else prompt.length)
        most -= most % self._unit
        self._count([prompt.length, prompt.hit, *(min(hit, most) for hit in hits)])
        if not (writes and keys):
            return
        for plan, room, hit in zip(self._plans, self._sizes, held, strict=True):
            asked = prompt.length // size
            plan.guard.score(own, plan.guard.edge, asked, min(hit, asked))
            _make_room(plan, plan.blocks + len(keys) - hit - room, own)
        visit = self._runs.visit(keys, own, self._runs.now, len(tokens) - prompt.length, replaced)
        for plan, room in zip(self._plans, self._sizes, strict=True):
            plan.note(visit)
            _make_room(plan, plan.blocks - room, {})  # if it is longer than the cache

    def restart(self) -> None:
        """With empty caches. The counts stay."""
        self._runs = Runs(self._remembered, min(self._remembered // 4, MOST_SPELLS))
        self._plans = [Plan(self._runs, self._policy == "adaptive") for _ in SCALES]
        self._cleared_at = 0

    def note_clear(self) -> None:
        self._cleared_at = self._runs.now

    def curve(self) -> CapacityCurve:
        horizon = self._runs.max_blocks * self._block_size
        queried = self._totals.item(0)
        real, *rates, unlimited = (self._totals[1:] / max(queried, 1)).tolist()
        points = [
            CapacityPoint(scale, blocks * self._block_size, blocks * self._block_bytes, rate)
            for scale, blocks, rate in zip(SCALES, self._sizes, rates, strict=True)
        ]
        points.append(CapacityPoint(None, None, None, unlimited))
        return CapacityCurve(points, self._policy, len(self._prompts), queried, real, horizon)

    def _count(self, counts: list[int]) -> None:
        self._prompts.append(np.array(counts))
        self._totals += self._prompts[-1]
        if len(self._prompts) > RECENT_PROMPTS:
            self._totals -= self._prompts.popleft()

    def _keys(self, tokens: TokenArray, parent: int, depth: int = 0) -> "array[int]":
        """Chained hashes of its blocks. Quick ones will do, as a collision only bends the curve."""
        size = self._block_size
        blocks = np.full((len(tokens) + size - self._unit) // size * size, -1)
        blocks[: len(tokens)] = tokens[: len(blocks)]
        sums = blocks.reshape(-1, size) @ self._weights
        sums += np.arange(depth, depth + len(sums)) * _MIX
        return array("q", (((sums ^ sums >> 29) * _MIX).cumsum() + parent).tobytes())


def _make_room(plan: Plan, count: int, held: Pieces) -> None:
    """As the real cache does, which passes over the blocks that a sequence holds."""
    while count > 0 and plan.kept:
        run, start, end = plan.evict(count)
        count -= max(end - max(start, held.get(run, 0)), 0)
