"""A trip through a tier changes no bit, and is to the token."""

import gc

import numpy as np
import pytest
import torch

from kvlens.cache.hashing import Namespace
from kvlens.engine.request import HiddenQuery
from kvlens.engine.tiers.entries import HEADER
from kvlens.engine.tiers.payloads import Payload
from support.checkpoints import tiny
from support.engines import (
    LONG,
    SEEDED,
    cold,
    full,
    hits,
    new_engine,
    outputs,
    plain,
    run,
    speculating,
    tokens,
)
from support.tiers import faults, loads, lose_pool, through, tiered

HOST = {"host_cache_memory": 64 << 20}
A, B, C = tokens(150, 1), tokens(LONG - 150, 2), tokens(LONG - 150, 3)


def poison(engine, byte=0xFF):
    """So that nothing can be served from what a page held before."""
    lose_pool(engine)
    runner = engine.runner
    for frames in [runner.frames, *([runner.eagle.head.frames] if runner.eagle else [])]:
        frames.tensor.view(-1).view(torch.uint8).fill_(byte)
    runner.hidden.fill(slice(None), float(byte) if byte < 0xFF else float("nan"))
    runner.hidden.scores.view(np.uint8).fill(byte)


def stored(engine):
    return {key: entry.tobytes() for key, entry in engine.tiers.all[0]._store._entries.items()}


def test_each_tier_gives_the_cold_output_to_the_token(tier):
    name, settings = tier
    with tiered("llama", **settings) as engine:
        (first,) = through(engine, full(A + B, sampling=SEEDED))
        reply = A + B + first.tokens
        prompts = [A + B, A + C, (A + B)[:203], reply + C[:20], A[:5] + C[:9]]
        wanted = cold(new_engine(tiny("llama")), *(full(p, sampling=SEEDED) for p in prompts))
        for prompt, expected, hit in zip(
            prompts, wanted, [LONG, 150, 203, LONG + 8, 5], strict=True
        ):
            poison(engine)
            before = engine.counters()
            got = through(engine, full(prompt, sampling=SEEDED))
            assert (hits(got), loads(got)) == ([hit], [{name: hit}])
            assert outputs(got) == outputs([expected])
            assert (
                engine.counters().computed_tokens - before.computed_tokens == len(prompt) - hit + 8
            )
            if hit == len(prompt):  # the scores came too
                assert engine.counters().scored_tokens == before.scored_tokens
        assert faults(engine) == {}


@pytest.mark.parametrize(
    ("name", "device", "speculator"),
    [
        ("llama", "lagging", "eagle"),
        ("deepseek", "cpu", "off"),
        ("mistral-window", "cpu", "off"),
        ("gpt-oss", "lagging", "auto"),
        ("granite", "lagging", "off"),
        ("granite", "cpu", "eagle"),
    ],
)
def test_every_group_travels(name, device, speculator):
    settings = speculating(name, speculator) | {"device": device}
    with tiered(name, **HOST, **settings) as engine:
        (first,) = through(engine, full(A + B))
        next_turn = A + B + first.tokens + C[:30]
        wanted = cold(new_engine(tiny(name)), full(A + B), full(next_turn))
        for prompt, hit, expected in zip([A + B, next_turn], [LONG, LONG + 8], wanted, strict=True):
            poison(engine)
            got = through(engine, full(prompt))
            assert (hits(got), loads(got)) == ([hit], [{"host": hit}])
            assert outputs(got) == outputs([expected])


@pytest.mark.parametrize(("name", "speculator"), [("gemma3", "eagle"), ("granite", "off")])
def test_an_entry_holds_nothing_of_what_its_page_held_before(name, speculator):
    with tiered(name, **HOST, **speculating(name, speculator)) as engine:
        entries = []
        for byte in (0xFF, 0x3C):
            engine.clear()
            poison(engine, byte)
            through(engine, full(A, 5))
            entries.append(stored(engine))
        assert len(entries[0]) > 10
        assert entries[0] == entries[1]


def test_draft_pages_come_back_as_they_were():
    """Verification would hide a wrong one."""
    with tiered("llama", **HOST, **speculating("llama", "eagle")) as engine:
        copies = []
        for _ in range(2):
            poison(engine)
            got = through(engine, plain(A + B[:10]))
            pages = [block.page for block in engine.cache.match(Namespace(), A + B[:10]).path]
            copies.append(engine.runner.eagle.head.frames.read(np.array(pages[1:], np.int32)))
        assert loads(got) == [{"host": 160}]
        assert copies[0].equal(copies[1])


def test_a_wrong_page_would_be_noticed(monkeypatch):
    write = Payload.write
    monkeypatch.setattr(Payload, "write", lambda self, at, parts: write(self, at[::-1], parts))
    with tiered("llama", **HOST) as engine:
        wanted = through(engine, full(A))
        poison(engine, 0)
        assert outputs(through(engine, full(A))) != outputs(wanted)


def test_a_hybrid_resumes_only_at_a_stored_checkpoint_and_then_stores_the_branch(tier):
    name, settings = tier
    with tiered("granite", **settings) as engine:
        through(engine, plain(A + B))
        poison(engine)
        (second,) = through(engine, plain(A + C))
        miss = second.prefill.miss
        assert (miss.position, miss.reason, miss.recoverable_tokens) == (0, "no_checkpoint", 150)
        poison(engine)
        got = through(engine, full(A + C[7:40]))
        assert loads(got) == [{name: 150}]
        assert outputs(got) == outputs(cold(new_engine(tiny("granite")), full(A + C[7:40])))

        poison(engine)  # hidden states alone need no checkpoint
        before = engine.counters().computed_tokens
        assert loads(through(engine, full((A + B)[:333], 0))) == [{name: 333}]
        assert engine.counters().computed_tokens == before


def test_a_checkpoint_comes_alone_if_the_pool_still_has_the_blocks():
    with tiered("gemma3", **HOST) as engine:
        wanted = through(engine, full(A + B))
        cache = engine.cache
        for block in [*cache.tree.roots.values(), *cache.tree.by_hash.values()]:
            for page in [page for pages in block.saved.values() for page in pages]:
                cache.shelf.remove(page)
        got = through(engine, full(A + B))
        assert (loads(got), outputs(got)) == ([{"host": LONG}], outputs(wanted))


def test_a_pool_that_evicts_loses_no_hit():
    with tiered("llama", cache_tokens=640, **HOST) as engine:
        prompts = [tokens(LONG, seed) for seed in range(3)]
        wanted = [run(engine, full(prompt)) for prompt in prompts]
        through(engine)
        for prompt, expected in zip(prompts, wanted, strict=True):
            got = through(engine, full(prompt))
            assert (hits(got), outputs(got)) == ([LONG], outputs(expected))
            assert got[0].prefill.loaded["host"] > LONG - 64


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_a_burst_on_one_prefix_loads_it_once(name):
    with tiered(name, **HOST) as engine:
        through(engine, plain(A + B))
        lose_pool(engine)
        (size,) = (tier.status().written_bytes for tier in engine.tiers.all)
        got = through(engine, *(plain(A + B + tokens(9, seed)) for seed in range(4)))
        assert (hits(got), loads(got)) == ([LONG] * 4, [{"host": LONG}, {}, {}, {}])
        assert engine.tiers.all[0].status().read_bytes <= size + 100 * HEADER.size


def test_settings_that_limit_a_hit_limit_a_load():
    with tiered("llama", partial_reuse=False, **HOST) as engine:
        (wanted,) = through(engine, plain(A + B, hidden=HiddenQuery((1,), positions=(100,))))
        lose_pool(engine)
        assert loads(through(engine, plain(A + C))) == [{"host": 144}]
        lose_pool(engine)
        (got,) = through(engine, plain(A + B, hidden=HiddenQuery((1,), positions=(100,))))
        assert (got.prefill.miss.reason, got.hidden) == ("layer_not_cached", wanted.hidden)
        assert 0 < got.prefill.loaded["host"] <= 100


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_request_that_does_not_write_loads_and_leaves_nothing(name):
    with tiered(name, **HOST) as engine:
        through(engine, plain(A))
        lose_pool(engine)
        before = stored(engine)
        got = through(engine, full(A + B, cache_write=False))
        assert loads(got) == [{"host": 150}]
        assert outputs(got) == outputs(cold(new_engine(tiny(name)), full(A + B)))
        assert (stored(engine), engine.cache.tree.by_hash) == (before, {})


def test_no_load_crosses_a_namespace(tier):
    spaces = [Namespace(), Namespace("a"), Namespace(None, "a"), Namespace("a", "a")]
    with tiered("llama", **tier[1]) as engine:
        for namespace in spaces:
            assert hits(through(engine, plain(A, namespace=namespace))) == [0]
        lose_pool(engine)
        assert hits(through(engine, *(plain(A, namespace=space) for space in spaces))) == [150] * 4


def test_what_a_lower_tier_serves_is_copied_to_those_above(tmp_path, valkey):
    with tiered("llama", remote_cache=valkey.url) as engine:
        through(engine, plain(A + B))
    with tiered("llama", disk_cache=str(tmp_path)) as engine:
        through(engine, plain(A))
    with tiered("llama", remote_cache=valkey.url, disk_cache=str(tmp_path), **HOST) as engine:
        assert loads(through(engine, plain(A + B))) == [{"disk": 144, "remote": LONG - 144}]
        lose_pool(engine)
        assert loads(through(engine, plain(A + B))) == [{"host": LONG}]


def test_a_tier_does_nothing_while_prefix_caching_is_off(tmp_path):
    engine = new_engine(tiny("llama"), enable_prefix_caching=False, disk_cache=str(tmp_path / "d"))
    assert hits(run(engine, plain(A)) + run(engine, plain(A))) == [0, 0]
    assert list(tmp_path.iterdir()) == []


def test_loads_and_writes_make_no_reference_cycles(tmp_path, valkey):
    """The engine's process makes no full collections."""
    with tiered("gemma3", disk_cache=str(tmp_path), remote_cache=valkey.url) as engine:
        through(engine, plain(A))
        gc.collect()
        gc.disable()
        try:
            for tier in ("disk", "remote"):
                lose_pool(engine)
                assert loads(through(engine, plain(A + tokens(40, len(tier))))) == [{tier: 150}]
                engine.tiers.all[0].delete("", None)
            assert gc.collect() == 0
        finally:
            gc.enable()
