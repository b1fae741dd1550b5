"""Random arrivals, aborts and deletions, on a small pool over a small tier, change no answer."""

import random

import pytest

from kvlens.cache.audit import audit
from kvlens.engine.request import HiddenQuery
from support.checkpoints import tiny
from support.engines import drain, full, new_engine, outputs, plain, run, speculating, steps, tokens
from support.tiers import faults, flush, tiered

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 12))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "device", "speculator"),
    [("llama", "lagging", "eagle"), ("gemma3", "cpu", "auto"), ("granite", "lagging", "auto")],
)
def test_every_answer_equals_its_cold_one(name, device, speculator, seed, monkeypatch):
    monkeypatch.setattr("kvlens.engine.tiers.payloads.BATCH_BYTES", 30_000)
    rng, reference = random.Random(seed), new_engine(tiny(name), enable_prefix_caching=False)
    settings = speculating(name, speculator) | {"device": device, "partial_reuse": seed % 4 < 3}
    settings |= {"cache_tokens": 400, "max_num_batched_tokens": rng.choice([40, 100])}
    texts, expected, whole = [tokens(150, n) for n in range(4)], {}, {}
    with tiered(name, host_cache_memory=rng.choice([1, 16]) << 20, **settings) as engine:
        for _ in range(40):
            prompt = rng.choice(texts)[: rng.choice([150, 300, rng.randint(1, 200)])]
            prompt += rng.choices(range(40, 44), k=rng.choice([0, 1, 20]))
            fields = {"cache_write": rng.random() < 0.9}
            if rng.random() < 0.1:
                fields["hidden"] = HiddenQuery((1,), positions=(len(prompt) // 2,))
            request = rng.choice([plain, full])(prompt, rng.choice([0, 1, 20]), **fields)
            (expected[request.id],) = run(reference, request)
            texts.append(prompt + expected[request.id].tokens)
            engine.submit(request)
            steps(engine, rng.choice([0, 1, 3, 20]), whole)
            if rng.random() < 0.3:  # so that some loads do not depend on timing
                drain(engine, whole)
                flush(engine)
            if rng.random() < 0.1:
                engine.abort(aborted := rng.choice(list(expected)[-3:]))
                del expected[aborted]
            if rng.random() < 0.05 and (blocks := list(engine.cache.tree.by_hash.values())):
                engine.clear(request.namespace, rng.choice(blocks))
            assert audit(engine.cache) == []
        drain(engine, whole)
        assert outputs(whole[id] for id in expected) == outputs(expected.values())
        assert any(whole[id].prefill.loaded for id in expected) and faults(engine) == {}
