"""No hit, batch, chunking, block size or preemption changes a bit. Each case shows it happened."""

from functools import partial

import pytest

from support.checkpoints import HYBRID, TINY, tiny
from support.engines import (
    GREEDY,
    LONG,
    SEEDED,
    cold,
    drain,
    full,
    hits,
    lag,
    outputs,
    run,
    speculating,
    steps,
    tokens,
)

DOCUMENT = tokens(LONG - 13, 1)
PROMPTS = [DOCUMENT + tokens(13, 2), DOCUMENT + tokens(40, 3), tokens(LONG, 4), tokens(5, 5)]
MODELS = [(name, "bfloat16") for name in TINY | HYBRID]
MODELS += [(name, "float32") for name in ("qwen3", "odd", "granite")]
_expected = {}
per_kind = partial(pytest.param, marks=pytest.mark.per_kind)


@pytest.fixture(params=MODELS, ids="-".join)
def case(request, start, device):
    """Builds engines for one model, and knows its cold answers."""
    name, dtype = request.param

    drafts = speculating(name, request.config.getoption("speculator"))

    def engine(**settings):
        return start(tiny(name), dtype=dtype, **drafts | settings)

    key = device, name, dtype
    if key not in _expected:
        _expected[key] = outputs(
            cold(engine(max_num_batched_tokens=1024, speculator="off"), *requests())
        )
    return engine, _expected[key]


def requests():
    return [full(p, 40, sampling=sampling) for sampling in (GREEDY, SEEDED) for p in PROMPTS]


def one_by_one(engine):
    return [run(engine, request)[0] for request in requests()]


def served(update):
    """Its hit, and on a hybrid what it replayed for lack of a checkpoint."""
    miss = update.prefill.miss
    replayed = miss.recoverable_tokens if miss and miss.reason == "no_checkpoint" else 0
    return update.prefill.cached_tokens + replayed


def test_the_cold_answers_tell_cases_apart(case):
    _, expected = case
    assert len({tuple(output["tokens"]) for output in expected}) == len(expected)


def test_warm(case):
    engine, expected = case
    updates = one_by_one(engine())
    assert [served(update) for update in updates[:4]] == [0, len(DOCUMENT), 0, 0]
    assert hits(updates)[4:] == [len(prompt) for prompt in PROMPTS]
    assert outputs(updates) == expected


def test_batched_cold_then_warm(case):
    engine, expected = case
    engine = engine()
    for request in (batch := requests()):
        engine.submit(request)
    whole, most = {}, 0
    while engine.busy and most < len(batch):
        steps(engine, 1, whole)
        most = max(most, engine.counters().running)
    assert most == len(batch)
    drain(engine, whole)
    assert outputs(whole[request.id] for request in batch) == expected
    updates = run(engine, *requests())
    assert hits(updates) == [len(prompt) for prompt in PROMPTS] * 2
    assert outputs(updates) == expected


@pytest.mark.parametrize("rows", [per_kind(1), per_kind(7), 100, per_kind(257)])
def test_any_chunk_size(case, rows):
    engine, expected = case
    engine = engine(max_num_batched_tokens=rows)
    engine.submit(first := full(PROMPTS[0]))
    steps(engine, 1 + lag(engine))
    assert engine.counters().computed_tokens == rows
    engine.abort(first.id)
    assert outputs(run(engine, *requests())) == expected


@pytest.mark.parametrize("block_size", [per_kind(32), per_kind(64), 256])
def test_any_block_size(case, block_size):
    engine, expected = case
    engine = engine(block_size=block_size)
    updates = one_by_one(engine)
    assert served(updates[1]) == len(DOCUMENT)
    assert engine.cache.copied_blocks > 0
    assert outputs(updates) == expected


@pytest.mark.parametrize("caching", [True, False])
def test_preempted(case, caching):
    engine, expected = case
    engine = engine(cache_tokens=1264, enable_prefix_caching=caching)
    updates = run(engine, *requests())
    assert engine.counters().preemptions > 0
    assert outputs(updates) == expected


@pytest.mark.per_kind
def test_caching_off(case):
    engine, expected = case
    updates = one_by_one(engine(enable_prefix_caching=False))
    assert not any(hits(updates))
    assert outputs(updates) == expected


@pytest.mark.per_kind
def test_partial_reuse_off(case):
    engine, expected = case
    updates = one_by_one(engine(partial_reuse=False))
    assert served(updates[1]) == len(DOCUMENT) // 16 * 16
    assert outputs(updates) == expected


def test_two_threads(case):
    engine, expected = case
    assert outputs(run(engine(threads=2), *requests())) == expected


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("rows", [4, 9, 32])
def test_short_prompts_with_a_common_partial_block(start, rows, sampling):
    prompts = [tokens(22, 1) + tokens(length, 10 + length) for length in (1, 3, 9, 14)]
    modes = {22: {}, 16: {"partial_reuse": False}, 0: {"enable_prefix_caching": False}}
    expected = outputs(cold(start(tiny("llama")), *(full(p, sampling=sampling) for p in prompts)))
    for hit, settings in modes.items():
        engine = start(tiny("llama"), max_num_batched_tokens=rows, **settings)
        updates = run(engine, *(full(prompt, sampling=sampling) for prompt in prompts))
        assert hits(updates) == [0, hit, hit, hit]
        assert outputs(updates) == expected
