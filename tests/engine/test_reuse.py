"""How much is reused, and that what comes from the cache is right."""

import numpy as np
import pytest

from kvlens.cache.hashing import Namespace
from kvlens.engine.request import HiddenQuery
from support.checkpoints import LAYERS, tiny
from support.engines import LONG, as_tensor, cold, full, hits, outputs, plain, run, tokens

A, B, C = 11, 22, 33
DOCUMENT = tokens(LONG - 13, 1)


@pytest.fixture
def engine(start):
    return start(tiny("llama"))


def test_a_hit_is_counted_to_the_token(engine):
    second = full([A] * 150 + [C] * 400)
    expected = outputs(cold(engine, second))
    run(engine, plain([A] * 150 + [B] * 400))
    before = engine.counters().computed_tokens
    updates = run(engine, second)
    assert hits(updates) == [150]
    assert engine.counters().computed_tokens - before == 400 + 8
    assert outputs(updates) == expected


@pytest.mark.parametrize("length", [1, 591, 592, 593])
def test_a_repeated_prompt_runs_no_decoder_layer(engine, monkeypatch, length):
    request = plain(tokens(length, 1), logprobs=2, prompt_logprobs=2)
    first = run(engine, request)
    monkeypatch.delattr(type(engine.runner.decoder), "forward")
    second = run(engine, request)
    assert hits(second) == [length]
    assert outputs(second) == outputs(first)


@pytest.mark.parametrize("reply", [1, 5, 6, 7, 30])
def test_a_next_turn_hits_all_but_one_token_of_the_last(engine, reply):
    (first,) = run(engine, plain(DOCUMENT, reply))
    turn = DOCUMENT + first.tokens
    request = full(turn + tokens(20, 2))
    updates = run(engine, request)
    assert hits(updates) == [len(turn) - 1]
    assert outputs(updates) == outputs(cold(engine, request))


@pytest.mark.parametrize("branch", [575, 576, 577, 583], ids="at {}".format)
def test_prompt_logprobs_after_a_branch(engine, branch):
    old, new = (full(DOCUMENT[:branch] + tokens(25, seed), 0) for seed in (2, 3))
    expected = outputs(cold(engine, new, old))
    run(engine, old)
    before = engine.counters().scored_tokens
    updates = run(engine, new) + run(engine, old)
    assert hits(updates) == [branch, branch + 25]
    assert engine.counters().scored_tokens - before == 25
    assert outputs(updates) == expected


def test_prompt_logprobs_after_a_plain_request_need_only_the_output_layer(engine):
    request = full(DOCUMENT, 0)
    expected = outputs(cold(engine, request))
    run(engine, plain(DOCUMENT))
    before = engine.counters().computed_tokens
    assert outputs(run(engine, request)) == expected
    assert engine.counters().computed_tokens == before


def check_hidden_states_on_hits(engine, warm_up, prompts, wanted_hits):
    requests = [full(prompt) for prompt in prompts]
    expected = cold(engine, *requests)
    warm_up()
    updates = run(engine, *requests)
    assert hits(updates) == wanted_hits
    for update, prompt in zip(updates, prompts, strict=True):
        assert update.hidden[LAYERS].shape == (len(prompt) + 8, engine.info.width)
    assert outputs(updates) == outputs(expected)


def test_hidden_states_of_two_hits_that_share_blocks(engine):
    prompts = [DOCUMENT + tokens(30, 3), DOCUMENT + tokens(9, 4)]
    check_hidden_states_on_hits(
        engine, lambda: run(engine, full(DOCUMENT + tokens(20, 2))), prompts, [587, 587]
    )


def test_hidden_states_of_two_hits_on_distinct_blocks(engine):
    other = tokens(LONG, 2)
    prompts = [DOCUMENT + tokens(30, 3), other + tokens(9, 4)]
    check_hidden_states_on_hits(
        engine, lambda: run(engine, full(DOCUMENT, 0), full(other, 0)), prompts, [587, LONG]
    )


def test_hidden_states_after_a_plain_request(engine):
    prompts = [DOCUMENT + tokens(30, 3)]
    check_hidden_states_on_hits(engine, lambda: run(engine, plain(DOCUMENT)), prompts, [587])


def test_hidden_states_after_pages_were_evicted_and_reused(start):
    engine = start(tiny("llama"), cache_tokens=1024)

    def warm_up():
        run(engine, full(DOCUMENT, 0))
        run(engine, full(tokens(800, 2), 0))
        assert engine.counters().evicted_blocks == 23

    check_hidden_states_on_hits(engine, warm_up, [DOCUMENT + tokens(30, 3)], [1024 - 800])


@pytest.mark.parametrize("block_size", [16, 64])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_resumed_prefill_reads_no_unused_page(start, name, dtype, block_size):
    requests = [full(p) for p in (DOCUMENT + tokens(90, 2), tokens(3, 3), tokens(300, 4))]
    expected = outputs(cold(start(tiny(name), dtype=dtype), *requests))
    engine = start(tiny(name), dtype=dtype, block_size=block_size)
    for storage in (engine.runner.frames, engine.runner.hidden):
        storage.fill(slice(None), float("nan"))
    pool = engine.cache.pool  # page 0, where a padded table points, is handed out last
    pool.blocks, pool.frames = np.roll(pool.blocks, 50), np.roll(pool.frames, 100)
    run(engine, plain(DOCUMENT))
    updates = run(engine, *requests)
    assert hits(updates) == [len(DOCUMENT), 0, 0]
    assert outputs(updates) == expected


def test_an_uncached_layer_recomputes_the_prompt_and_a_cached_one_does_not(start):
    request = full(DOCUMENT, hidden=HiddenQuery((1, LAYERS)))
    results = []
    for layers, hit in (((), 0), ((1,), len(DOCUMENT))):
        engine = start(tiny("llama"), hidden_layers=layers)
        results += run(engine, request)
        results += run(engine, request)
        assert hits(results[-1:]) == [hit]
    assert outputs(results) == outputs(results[:1]) * 4


@pytest.mark.parametrize("layer", [1, LAYERS], ids=["uncached", "cached"])
def test_pooling_and_positions(start, layer):
    engine = start(tiny("llama"), max_num_batched_tokens=100)

    def query(**fields):
        request = plain(DOCUMENT, 0, hidden=HiddenQuery((layer,), **fields))
        engine.cache.clear()
        first, again = run(engine, request) + run(engine, request)
        assert again.prefill.cached_tokens > 0 or layer != LAYERS
        assert first.hidden == again.hidden
        return as_tensor(first.hidden[layer])

    rows = query()
    assert query(pooling="last").equal(rows[-1])
    assert query(positions=(500, 3, 500, 99)).equal(rows[[500, 3, 500, 99]])
    assert query(pooling="mean").allclose(rows.double().mean(0).float(), atol=1e-6)


def test_no_hit_or_wait_crosses_a_namespace(engine):
    spaces = [Namespace(), Namespace(salt="a"), Namespace(salt="b"), Namespace(tenant="a")]
    assert hits(run(engine, *(plain(DOCUMENT, namespace=n) for n in spaces))) == [0] * 4
    assert hits(run(engine, *(plain(DOCUMENT, namespace=n) for n in spaces))) == [587] * 4


def test_a_request_that_does_not_write_still_reads(engine):
    run(engine, plain(DOCUMENT))
    blocks = set(engine.cache.tree.by_hash)
    request = full(DOCUMENT + tokens(50, 2), cache_write=False)
    updates = run(engine, request)
    assert hits(updates) == [len(DOCUMENT)]
    assert set(engine.cache.tree.by_hash) == blocks
    assert outputs(updates) == outputs(cold(engine, request))


# Planted faults: the comparisons above must notice each.


def plant_stale_page(engine, path):
    engine.runner.frames.copy(*engine.cache.pool.block_frames[[path[3].page, path[20].page]])


def plant_shifted_hidden_row(engine, path):
    rows, slot = engine.runner.hidden.rows[LAYERS], path[20].page * 16
    rows[slot + 4] = rows[slot + 5]


def plant_hit_one_token_too_long(engine, path):
    match = engine.cache.tree.longest_prefix

    def too_long(namespace, prompt):
        blocks, length = match(namespace, prompt)
        return blocks, length + (length == len(DOCUMENT))

    engine.cache.tree.longest_prefix = too_long


@pytest.mark.parametrize(
    "plant", [plant_stale_page, plant_shifted_hidden_row, plant_hit_one_token_too_long]
)
def test_a_planted_fault_changes_the_outputs(engine, plant):
    request = full(DOCUMENT + tokens(30, 3))
    expected = outputs(cold(engine, request))
    run(engine, full(DOCUMENT + tokens(20, 2)))
    plant(engine, engine.cache.match(Namespace(), DOCUMENT).path)
    assert outputs(run(engine, request)) != expected
