"""After every step, the KV events so far add up to the cache's public, full blocks."""

import itertools
import random

import pytest

from kvlens.cache.hashing import Namespace
from support.checkpoints import tiny
from support.engines import hits, new_engine, plain, run, speculating, tokens
from support.kv_events import Mirror

PUBLIC, PRIVATE = Namespace(), [Namespace(salt="s"), Namespace("tenant")]
MODELS = [("llama", {}), ("granite", {"group_idx": 0})]


def check(engine, mirror):
    for event in engine.cache.events.take_journal():
        mirror.apply(event)
    blocks = engine.cache.tree.by_hash.values()
    public = (b for b in blocks if b.namespace == PUBLIC and len(b.tokens) == 16)
    assert mirror.hashes == {block.hash.hex() for block in public}


@pytest.mark.parametrize(("name", "place"), MODELS)
def test_under_eviction_preemption_pins_and_clears(name, place):
    settings = {"cache_tokens": 480, "max_num_batched_tokens": 64, **speculating(name, "auto")}
    engine, rng, mirror = (
        new_engine(tiny(name), **settings),
        random.Random(0),
        Mirror(**place),
    )
    engine.cache.events.keep_journal(engine.cache.geometry)
    texts, pinned = [tokens(100, seed) for seed in range(2)], False
    for turn, cleared in enumerate([*PRIVATE, PUBLIC, None]):
        engine.submit(plain(texts[0][:40], pin="pin"))
        for index, namespace in enumerate([PUBLIC] * 4 + PRIVATE):  # more than fit together
            prompt = rng.choice(texts)[: rng.randint(1, 100)] + tokens(20, 10 * turn + index)
            engine.submit(plain(prompt, 120, namespace=namespace, cache_write=index != 3))
        for step in itertools.takewhile(lambda _: engine.busy, itertools.count(1)):
            engine.step()
            pinned |= bool(engine.cache.pins)
            if step % 60 == 0 and (blocks := list(engine.cache.tree.by_hash.values())):
                top = rng.choice(blocks)
                engine.clear(top.namespace, top)
            check(engine, mirror)
        engine.cache.unpin("pin")
        run(engine, plain(texts[1]))
        engine.clear(cleared)
        check(engine, mirror)
    counters = engine.counters()
    assert pinned and counters.evicted_blocks and counters.preemptions
    assert mirror.kinds == {"BlockStored", "BlockRemoved", "AllBlocksCleared"}


@pytest.mark.parametrize(("name", "place"), MODELS)
def test_blocks_that_come_back_from_a_tier(name, place, tmp_path):
    engine = new_engine(tiny(name), cache_tokens=480, disk_cache=str(tmp_path), always_load=True)
    engine.cache.events.keep_journal(engine.cache.geometry)
    mirror, prompts = Mirror(**place), [tokens(200, seed) for seed in range(6)]
    for prompt in prompts:
        run(engine, plain(prompt))
        engine.tiers.flush()
    resident = [engine.cache.match(PUBLIC, prompt).served for prompt in prompts]
    assert min(resident) < 100
    assert hits(run(engine, plain(prompts[resident.index(min(resident))]))) == [200]
    check(engine, mirror)
