"""A grammar decides which tokens may be drawn, and stays as exact as everything else."""

import json
import re
from concurrent.futures import Future
from dataclasses import replace

import pytest

from kvlens.engine.request import Sampling, Stops
from support.checkpoints import VOCAB_SIZE, byte_tokenizer, tiny
from support.engines import SEEDED, drain, full, outputs, plain, run, speculating, steps, tokens

PROMPT, END = tokens(30, 1), 257
ITEM = {"properties": {"a rather long key": {"enum": ["yes", "no"]}}, "additionalProperties": False}
ITEM |= {"type": "object", "required": ["a rather long key"]}
LIST = f"start: %json {json.dumps({'type': 'array', 'items': ITEM, 'minItems': 3, 'maxItems': 5})}"


@pytest.fixture
def engine_for(start):
    pytest.importorskip("llguidance")

    def engine_for(name="llama", **settings):
        engine = start(tiny(name), **settings)
        engine.tokenizer = byte_tokenizer()
        return engine

    return engine_for


@pytest.mark.parametrize("speculator", ["auto", "ngram", "eagle"])
@pytest.mark.parametrize("name", ["llama", "granite"])
def test_replies_fit_and_are_the_same_in_a_batch_with_drafts(engine_for, name, speculator):
    tidy = dict.fromkeys(b" \t\r\n", -100.0)
    requests = [
        full(PROMPT, 300, grammar=LIST, sampling=replace(SEEDED, seed=seed, logit_bias=tidy))
        for seed in range(3)
    ] + [full(PROMPT, 40, sampling=SEEDED)]
    reference = engine_for(name, enable_prefix_caching=False)
    expected = [run(reference, request)[0] for request in requests]
    for update in expected[:3]:
        assert update.finish_reason == "stop" and 3 <= len(json.loads(update.text)) <= 5
    engine = engine_for(name, **speculating(name, speculator))
    for _ in ("cold", "warm"):
        assert outputs(run(engine, *requests)) == outputs(expected)
    assert engine.counters().accepted_tokens > 100


def test_logprobs_are_the_models_own(engine_for):
    engine = engine_for()
    free, bound = run(engine, *(plain(PROMPT, logprobs=5, grammar=g) for g in (None, 'start: "Q"')))
    assert (bound.text, bound.finish_reason) == ("Q", "stop")
    assert bound.scores[0].top_logprobs == free.scores[0].top_logprobs


def test_an_end_token_may_come_only_where_the_grammar_may_end(engine_for):
    eager, stops = Sampling(logit_bias={END: 100.0}), Stops(20, tokens=frozenset([END]))
    grammars = "start: /[a-z]{4,}/", 'start: "x" <|start|> "y" /z*/'
    requests = (plain(PROMPT, stops=stops, sampling=eager, grammar=g) for g in grammars)
    word, named = run(engine_for(), *requests)
    assert re.fullmatch("[a-z]{4}", word.text) and word.tokens[4:] == [END]
    assert named.tokens == [*b"x", 256, *b"y", END]


def test_a_grammar_that_is_compiling_or_broken_holds_up_nobody(engine_for):
    engine, whole = engine_for(), {}
    slow, broken = (plain(PROMPT, 5, grammar=g) for g in ("start: /a+/", "start: nothing"))
    for request in (slow, broken, other := plain(PROMPT, 10)):
        engine.submit(request)
    constraint = engine._sequences[slow.id].constraint
    compiled, constraint.compiled = constraint.compiled, Future()
    steps(engine, 15, whole)
    assert whole[other.id].finish_reason == "length" and slow.id not in whole
    constraint.compiled = compiled
    drain(engine, whole)
    assert whole[slow.id].text == "aaaaa"
    assert whole[broken.id].refused and "nothing" in whole[broken.id].stop_reason


def test_a_check_names_the_fault():
    grammar = pytest.importorskip("kvlens.engine.grammar")
    grammars = grammar.Grammars(byte_tokenizer().to_str(), VOCAB_SIZE)
    assert grammars.check(LIST) is None
    assert "nothing" in grammars.check("start: nothing")
