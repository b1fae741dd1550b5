"""Random arrivals, aborts, pins and deletions on a small pool change nobody's answer."""

import random
from dataclasses import replace

import pytest

from kvlens.cache.audit import audit
from kvlens.engine.request import Stops
from support.checkpoints import tiny
from support.engines import GREEDY, SEEDED, full, outputs, plain, run, speculating, steps, tokens

FAVOURITES = dict.fromkeys(range(40, 44), 9.0)
SAMPLINGS = [replace(s, logit_bias=FAVOURITES) for s in (GREEDY, SEEDED, replace(SEEDED, seed=8))]


@pytest.mark.parametrize("speculator", ["auto", "eagle"])
@pytest.mark.parametrize("name", ["llama", "mistral-window", "gemma3", "granite"])
def test_every_answer_equals_its_cold_one(start, name, speculator, seed=0):
    rng, reference = random.Random(seed), start(tiny(name), enable_prefix_caching=False)
    rows, drafts = rng.choice([16, 40, 100]), speculating(name, speculator, rng.choice([2, 7]))
    engine = start(tiny(name), cache_tokens=480, max_num_batched_tokens=rows, threads=2, **drafts)
    texts, expected, whole = [tokens(150, 1), tokens(30, 2)], {}, {}
    for _ in range(50):
        text = rng.choice(texts)
        prompt = text[: rng.choice([30, 150, rng.randint(1, 200), 300])]
        prompt += rng.choices(range(40, 44), k=rng.choice([0, 0, 1, 20]))
        stops = Stops(rng.choice([0, 1, 20, 60]), tokens=frozenset([43] * (rng.random() < 0.2)))
        request = rng.choice([plain, full])(
            prompt, stops=stops, sampling=rng.choice(SAMPLINGS), cache_write=rng.random() < 0.9
        )
        (expected[request.id],) = run(reference, request)
        texts.append(prompt + expected[request.id].tokens)
        engine.submit(replace(request, pin="pin") if rng.random() < 0.05 else request)
        steps(engine, rng.choice([0, 1, 3, 20]), whole)
        if rng.random() < 0.1:
            engine.abort(aborted := rng.choice(list(expected)[-3:]))
            del expected[aborted]
        if rng.random() < 0.08 and (blocks := list(engine.cache.tree.by_hash.values())):
            engine.clear(request.namespace, rng.choice(blocks))
        assert audit(engine.cache) == []
    for _ in range(5000):
        steps(engine, engine.busy, whole)
    assert not engine.busy and audit(engine.cache) == []
    assert outputs(whole[id] for id in expected) == outputs(expected.values())
    counters = engine.counters()
    assert min(counters.accepted_tokens, counters.followed_tokens, counters.evicted_blocks) > 0
