"""The real cache and the server's records of it, fed by hand in place of a model."""

import itertools
from types import SimpleNamespace

from kvlens.app.insight.history import PromptRecord, Record
from kvlens.app.insight.traffic import Tracker, Traffic
from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import TokenGroup
from kvlens.cache.hashing import Namespace
from kvlens.cache.misses import explain
from kvlens.cache.prefix_cache import PrefixCache, Reuse
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import Prefill, Request, Stops, Update

PUBLIC = Namespace()


def new_cache(blocks, block_size=16, partial_reuse=True, eviction="adaptive"):
    reuse = Reuse.TOKENS if partial_reuse else Reuse.WHOLE_BLOCKS
    return PrefixCache(Geometry(block_size, (TokenGroup("kv", 1),), blocks), reuse, eviction)


def compute(cache, prompt, reply=(), namespace=PUBLIC):
    """As the engine would. Returns the hit."""
    lease, tokens = cache.acquire(namespace, prompt), [*prompt, *reply[:-1]]
    hit = lease.computed
    assert cache.reserve(lease, len(tokens))
    cache.advance(lease, tokens, len(tokens))
    cache.release(lease, tokens)
    cache.take_copies()
    return hit


class Modelless:
    def __init__(self, vocabulary, blocks, **settings):
        self.cache, self._ids = new_cache(blocks, **settings), itertools.count()
        info = SimpleNamespace(total_blocks=blocks, block_bytes=1)
        self.traffic = Traffic(vocabulary, EngineConfig("", **settings), info)

    def send(self, prompt, reply=(), messages=(), namespace=PUBLIC):
        """Returns the miss, as the request's record has it."""
        miss = explain(self.cache, namespace, prompt)
        hit, id = compute(self.cache, prompt, reply, namespace), next(self._ids)
        record = Record(str(id), str(id), namespace, "/", None, 0, [PromptRecord(len(prompt))])
        request = Request(id, prompt, Stops(len(reply)), namespace=namespace)
        tracker = Tracker(self.traffic, record, [request], messages, 0)
        tracker.observe(Update(id, Prefill(hit, 0, miss, []), list(reply), finish_reason="stop"))
        return record.prompts[0].miss
