"""How much windowed and recurrent models hit, and what that costs."""

from dataclasses import replace

import pytest

from kvlens.cache import views
from kvlens.cache.hashing import Namespace
from kvlens.engine import build
from kvlens.engine.request import HiddenQuery, Stops
from kvlens.model.architectures import read_spec
from support.checkpoints import HYBRID, LAYERS, byte_tokenizer, tiny
from support.engines import (
    LONG,
    SEEDED,
    cold,
    drain,
    full,
    hits,
    new_engine,
    outputs,
    plain,
    run,
    speculating,
    steps,
    tokens,
)

DOCUMENT = tokens(LONG - 13, 1)
hybrids = pytest.mark.parametrize("name", HYBRID)


def questions(count):
    return [full(DOCUMENT + tokens(20, 2 + index)) for index in range(count)]


@hybrids
@pytest.mark.parametrize("speculator", ["off", "auto", "eagle"])
def test_a_next_turn_hits_all_but_one_token_of_the_last(start, name, speculator):
    engine, text = start(tiny(name), **speculating(name, speculator)), tokens(130, 1)
    for turn, stops in enumerate(
        [Stops(50), Stops(300, tokens=frozenset(range(20))), Stops(1)] * 2
    ):
        prompt = text + tokens(17, 10 + turn)
        (update,) = run(engine, plain(prompt, stops=stops, sampling=SEEDED))
        assert update.prefill.cached_tokens == (len(text) - 1 if turn else 0)
        text = prompt + update.tokens
    last = full([*text, 3])
    assert outputs(run(engine, last)) == outputs(cold(start(tiny(name)), last))


@hybrids
def test_questions_hit_the_whole_document_from_the_third(start, name):
    engine = start(tiny(name))
    updates = [run(engine, request)[0] for request in questions(4)]
    assert hits(updates)[2:] == [len(DOCUMENT)] * 2
    assert outputs(updates) == outputs(cold(engine, *questions(4)))


@hybrids
@pytest.mark.parametrize("rows", [64, 1024])
def test_a_burst_of_questions_computes_the_document_at_most_twice(start, name, rows):
    engine = start(tiny(name), max_num_batched_tokens=rows)
    updates = run(engine, *questions(6))
    assert hits(updates)[2:] == [len(DOCUMENT)] * 4
    assert hits(updates)[1] == len(DOCUMENT) or rows < len(DOCUMENT)
    assert outputs(updates) == outputs(cold(engine, *questions(6)))


@hybrids
def test_a_wrong_window_or_state_changes_the_outputs(name):
    """The comparisons here must notice a checkpoint that holds another place's page."""
    engine, request = new_engine(tiny(name)), full(DOCUMENT + tokens(20, 2))
    expected = outputs(cold(engine, request))
    run(engine, plain(tokens(len(DOCUMENT), 3)))
    run(engine, plain(DOCUMENT))
    (group,) = engine.cache.geometry.checkpointed_groups
    wrong, right = (
        engine.cache.match(Namespace(), text).path[-1].parent.saved[group.name][0]
        for text in (tokens(len(DOCUMENT), 3), DOCUMENT)
    )
    engine.runner.frames.copy(wrong.frames, right.frames)
    updates = run(engine, request)
    assert hits(updates) == [len(DOCUMENT)]
    assert outputs(updates) != expected


def test_the_third_question_hits_though_the_first_two_begin_alike():
    engine, document = new_engine(tiny("granite")), b"Some long document. " * 20 + b"\nQ: "
    engine.tokenizer = byte_tokenizer()
    asked = [b"What is it about?", b"What is its length?", b"How old is it?"]
    updates = [run(engine, plain(list(document + question)))[0] for question in asked]
    assert hits(updates)[2] == len(document)


@hybrids
def test_a_template_that_rewrites_its_generation_prompt(name):
    engine, messages = new_engine(tiny(name)), tokens(333, 1)
    run(engine, plain(messages + tokens(40, 2), 30, messages_length=len(messages)))
    assert hits(run(engine, plain(messages + tokens(50, 3)))) == [len(messages)]


@pytest.mark.parametrize(("name", "kind"), [("gpt-oss", "window"), ("granite", "state")])
def test_a_miss_names_the_group_that_could_not_resume(name, kind):
    engine, prompt = new_engine(tiny(name)), [*DOCUMENT[:400], 0, 0]
    run(engine, plain(DOCUMENT))
    (group,) = (group for group in engine.cache.geometry.groups if group.kind == kind)
    found = views.lookup(engine.cache, Namespace(), prompt)
    (update,) = run(engine, plain(prompt))
    miss = update.prefill.miss
    assert (miss.reason, miss.group, miss) == ("no_checkpoint", group.name, found.miss)
    assert miss.position == update.prefill.cached_tokens == 400 - miss.recoverable_tokens


@hybrids
def test_hidden_states_and_scores_of_a_cached_prefix_need_no_checkpoint(start, name):
    engine, request = start(tiny(name)), full(DOCUMENT[:401], 0)
    expected = outputs(cold(engine, request))
    run(engine, plain(DOCUMENT))
    before = engine.counters().computed_tokens
    updates = run(engine, request)
    assert (hits(updates), engine.counters().computed_tokens) == ([401], before)
    assert outputs(updates) == expected


@hybrids
def test_a_layer_that_is_not_cached_is_replayed_from_a_checkpoint(start, name):
    engine, query = start(tiny(name)), HiddenQuery((1, LAYERS), positions=(560, 580))
    expected = outputs(cold(engine, request := plain(DOCUMENT, 0, hidden=query)))
    run(engine, plain(DOCUMENT[:550]))
    run(engine, plain(DOCUMENT))
    updates = run(engine, request)
    assert 550 <= hits(updates)[0] <= 560
    assert outputs(updates) == expected


def test_a_long_sequence_costs_its_window(start):
    name, whole, most = "mistral-window", {}, 0
    engine = start(tiny(name), cache_tokens=1024, max_num_batched_tokens=32)
    (window,) = engine.cache.geometry.checkpointed_groups
    engine.submit(plain(tokens(700, 1), 300))
    while engine.busy:
        steps(engine, 1, whole)
        most = max(most, views.usage(engine.cache, Namespace()).groups[0].in_use_pages)
    drain(engine)
    assert 0 < most <= (window.window + 2 * 32) // 16 + 2 < 1000 // 16 // 4


@hybrids
def test_a_pin_keeps_its_checkpoint(name):
    engine = new_engine(tiny(name), cache_tokens=1024)
    run(engine, plain(DOCUMENT))  # so that the pinned prefix is cached, but has no checkpoint
    engine.submit(plain(DOCUMENT[:333], 0, pin="pin"))
    for seed in range(2, 30):
        engine.submit(plain(tokens(200, seed), 3))
    while engine.busy:
        engine.step()
    assert engine.cache.evicted_blocks > 64
    assert engine.cache.match(Namespace(), DOCUMENT[:333]).resumable == 333


@hybrids
def test_the_longest_sequence_that_is_allowed_runs(start, name):
    roomy = start(tiny(name), max_num_batched_tokens=48).cache.geometry
    memory = roomy.bytes_of(30, roomy.frames_for(30 * 16)) * (1 if roomy.block_frames else 2)
    engine = start(tiny(name), cache_tokens=None, cache_memory=memory, max_num_batched_tokens=48)
    assert engine.cache.geometry.budget_bytes <= memory or engine.runner.decoder.sizes
    length = engine.info.max_tokens
    request = full(tokens(length - 40, 1), 40, messages_length=length - 45)
    assert outputs(run(engine, request)) == outputs(cold(start(tiny(name)), request))


def with_two_windows(folder):
    """No config describes this: full attention, and windows of 24 and 100."""
    spec = read_spec(folder)
    first = replace(spec.layers[0], mixer=replace(spec.layers[0].mixer, window=24))
    return replace(spec, layers=(first, *spec.layers[1:]))


@pytest.mark.parametrize(
    ("name", "groups"), [("llama", 0), ("gpt-oss", 1), ("gemma3", 2), ("granite", 1)]
)
@pytest.mark.parametrize("length", [3 * 16 - 1, 3 * 16, 3 * 16 + 1, 319, 320, 321])
def test_eagle_costs_no_cached_token(start, monkeypatch, name, groups, length):
    def cached(engine):
        prompt = tokens(length, 1)
        (first,) = run(engine, plain(prompt, 20, sampling=SEEDED))
        others = [prompt, prompt + tokens(9, 2), prompt + first.tokens, prompt[:-1], prompt[:-1]]
        return hits(run(engine, plain(other, 6, sampling=SEEDED))[0] for other in others)

    if groups == 2:
        monkeypatch.setattr(build, "read_spec", with_two_windows)
    engine = start(tiny(name), **speculating(name, "eagle"))
    assert len(engine.cache.geometry.checkpointed_groups) == groups
    with_eagle = cached(engine)
    assert engine.counters().draft_tokens > 0
    assert with_eagle == cached(start(tiny(name)))
    assert with_eagle[:3] == [length, length, length + 19]
