"""Drafts of every kind change no bit of the output, and nothing that was rejected is kept."""

import random
from dataclasses import replace

import pytest
import torch

from kvlens.cache.hashing import Namespace
from kvlens.engine.request import HiddenQuery, Sampling, Stops
from kvlens.engine.speculation.costs import Costs
from kvlens.engine.speculation.proposer import Offer, Proposer
from support.checkpoints import HYBRID, LAYERS, byte_tokenizer, tiny
from support.engines import (
    GREEDY,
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

ARCHITECTURES = ["llama", "mistral", "qwen2", "qwen3", "qwen3-moe", "gpt2", "deepseek", *HYBRID]
DOCUMENT = tokens(LONG - 30, 1)
PROMPT = tokens(45, 2)
# Few tokens are likely, so that a random model repeats itself and a random head often agrees.
FAVOURITES = dict.fromkeys(range(40, 44), 9.0)
NARROW = [
    replace(GREEDY, logit_bias=FAVOURITES, frequency_penalty=0.1),
    replace(SEEDED, logit_bias=FAVOURITES),
    replace(SEEDED, logit_bias=FAVOURITES, seed=8),
]
_expected = {}


class Oracle(Proposer):
    """Knows the replies, and gets a token wrong now and then."""

    def __init__(self, texts, errors):
        self.texts, self.errors, self.random = texts, errors, random.Random(0)

    def offer(self, sequence, limit):
        at = len(sequence.tokens)
        known = next(text for text in self.texts if text[:at] == sequence.tokens)[at : at + limit]
        guesses = [token ^ (self.random.random() < self.errors) for token in known]
        return Offer(self, at, len(guesses), 1, guesses) if guesses else None


def with_oracle(engine, texts, errors):
    engine.speculator.proposers.insert(0, Oracle(texts, errors))
    return engine


def requests():
    return [full(prompt, 40, sampling=s) for prompt in (DOCUMENT, PROMPT) for s in NARROW]


@pytest.mark.parametrize(
    "speculator", ["auto", pytest.param("ngram", marks=pytest.mark.per_kind), "eagle"]
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_exact_when_warm_batched_and_preempted(start, device, name, speculator):
    if (device, name) not in _expected:
        _expected[device, name] = outputs(cold(start(tiny(name)), *requests()))
    expected, settings = _expected[device, name], speculating(name, speculator)
    engine = start(tiny(name), **settings)
    assert outputs(run(engine, request)[0] for request in requests()) == expected
    counters = engine.counters()
    assert 0 < counters.accepted_tokens < counters.draft_tokens
    assert outputs(run(engine, *requests())) == expected
    followed = engine.counters().followed_tokens - counters.followed_tokens
    assert followed == (0 if speculator == "ngram" else 6 * 40)

    engine = start(tiny(name), cache_tokens=672, max_num_batched_tokens=50, **settings)
    hogs = [plain(tokens(20, seed), 200) for seed in range(3, 7)]
    assert outputs(run(engine, *requests()[3:], *hogs, *requests()[:3]))[7:] == expected[:3]
    assert engine.counters().preemptions > 0
    assert engine.counters().accepted_tokens > 0


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "granite"])
@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_rejected_drafts_reach_neither_the_cache_nor_a_state(start, name, sampling):
    layers = HiddenQuery((1, LAYERS))  # one of them is taken from the decoder
    request, reference = full(PROMPT, 300, sampling=sampling, hidden=layers), start(tiny(name))
    (reply,) = cold(reference, request)
    text = PROMPT + reply.tokens
    engine = with_oracle(start(tiny(name), **speculating(name, "ngram", 9)), [text], 0.15)
    assert outputs(run(engine, request)) == outputs([reply])
    counters = engine.counters()
    assert 150 < counters.accepted_tokens < counters.draft_tokens - 100

    (leaf,) = (block for block in engine.cache.tree.by_hash.values() if not block.children)
    assert leaf.prefix() == text
    engine.speculator = None
    turns = [full([*text[:length], 5, 6]) for length in (len(text), 290)]
    updates = [run(engine, turn)[0] for turn in turns]
    assert hits(updates) == [len(text), 290 if name == "llama" else 256]
    assert outputs(updates) == outputs(cold(reference, *turns))


@pytest.mark.parametrize("name", ["llama", "granite"])
@pytest.mark.parametrize("source", ["decoder", "cache"])
@pytest.mark.parametrize("end", ["limit", "token", "string", "minimum"])
def test_a_reply_ends_inside_an_accepted_run_where_it_would_without(start, name, source, end):
    letters = Sampling(1.0, seed=1, logit_bias=dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz", 30.0))
    engines = start(tiny(name)), start(tiny(name), **speculating(name, "auto", 16))
    for engine in engines:
        engine.tokenizer = byte_tokenizer()
    (free,) = cold(engines[0], plain(PROMPT, 40, sampling=letters))
    stops = {
        "limit": Stops(7),
        "token": Stops(40, tokens=frozenset(free.tokens[6:]) - frozenset(free.tokens[:6])),
        "string": Stops(40, strings=(free.text[5:8],)),
        "minimum": Stops(40, min_tokens=9, tokens=frozenset(free.tokens[6:7])),
    }[end]
    request = plain(PROMPT, stops=stops, sampling=letters, logprobs=2)
    (expected,) = cold(engines[0], request)
    engine = with_oracle(engines[1], [PROMPT + free.tokens, PROMPT + expected.tokens], 0)
    if source == "cache":
        run(engine, plain(PROMPT, 40, sampling=letters))
    before = engine.counters().accepted_tokens
    (update,) = run(engine, request)
    assert engine.counters().accepted_tokens - before >= 3
    assert replace(update, prefill=None) == replace(expected, prefill=None)
    assert engine.cache.match(Namespace(), PROMPT + update.tokens).resumable >= (
        len(PROMPT) + len(update.tokens) - 1
    )


@pytest.mark.parametrize("row_cost", [0.0, 10.0], ids=["drafts pay", "none pays"])
@pytest.mark.parametrize("name", ["llama", *HYBRID])
def test_a_repeated_request_runs_no_decoder_layer(start, name, row_cost):
    engine = start(tiny(name), speculator="auto")
    engine.speculator.costs.slowdown = lambda streams, rows: row_cost
    first = run(engine, full(DOCUMENT, 70))
    before = engine.counters().computed_tokens
    assert outputs(run(engine, full(DOCUMENT, 70))) == outputs(first)
    assert engine.counters().computed_tokens == before


@pytest.mark.parametrize("name", ["llama", *HYBRID])
def test_a_reply_that_leaves_a_cached_path_midway(start, name):
    engine, reference = start(tiny(name), **speculating(name, "auto")), start(tiny(name))
    prompt = tokens(230, 3)
    (expected,) = cold(reference, request := full(prompt, 120, sampling=SEEDED))
    run(engine, plain(prompt))
    run(engine, plain([*prompt, *expected.tokens[:75], expected.tokens[75] ^ 1, *range(30)]))
    assert outputs(run(engine, request)) == outputs([expected])
    assert engine.counters().followed_tokens == 75


def test_replies_are_drafted_only_in_their_own_namespace_until_it_is_cleared():
    engine = new_engine(tiny("llama"), **speculating("llama", "ngram"))
    ours, theirs = Namespace("a"), Namespace("b")

    def accepted(namespace, **fields):
        before = engine.counters().accepted_tokens
        run(engine, plain(PROMPT, 40, sampling=SEEDED, namespace=namespace, **fields))
        return engine.counters().accepted_tokens - before

    assert [accepted(ours, cache_write=False), accepted(ours), accepted(theirs)] == [0, 0, 0]
    assert accepted(ours) > 30
    engine.clear(ours)
    assert (accepted(ours), accepted(theirs) > 30) == (0, True)


def test_drafts_follow_acceptance_and_load():
    def drafted(errors, streams):
        prompts = [tokens(20, seed) for seed in range(streams)]
        replies = run(new_engine(tiny("llama")), *(plain(prompt, 200) for prompt in prompts))
        texts = [prompt + reply.tokens for prompt, reply in zip(prompts, replies, strict=True)]
        engine = with_oracle(new_engine(tiny("llama"), speculator="ngram"), texts, errors)
        engine.speculator.costs.note_step = lambda *_: (
            None
        )  # a step then costs what it is assumed to
        run(engine, *(plain(prompt, 200) for prompt in prompts))
        counters = engine.counters()
        return counters.draft_tokens / (counters.generated_tokens - counters.accepted_tokens)

    assert drafted(0, 1) > 8 > drafted(0.4, 1) > 1 > 0.3 > drafted(0.4, 16)
    assert drafted(1, 1) < 0.05


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_warm_draft_logits_equal_cold_ones(start, name):
    """Verification would hide a wrong draft page, so the drafts themselves are compared."""

    def draft_logits(engine, prompt):
        head, seen = engine.runner.eagle.head, []
        logits = head.logits
        head.logits = lambda output: seen.append(logits(output).clone()) or logits(output)
        (update,) = run(engine, plain(prompt, 12, sampling=NARROW[2]))
        del head.logits
        return update.prefill.cached_tokens, torch.cat(seen)

    engine = start(tiny(name), max_num_batched_tokens=100, **speculating(name, "eagle", 3))
    # The reply's pages first hold the head's own guesses, and are then rebuilt.
    (reply,) = run(engine, plain(DOCUMENT, 60, sampling=NARROW[1]))
    assert 0 < engine.counters().accepted_tokens < engine.counters().draft_tokens
    prompt = [*DOCUMENT, *reply.tokens[:-1], 7, 8, 9]
    hit, warm = draft_logits(engine, prompt)
    assert hit == len(prompt) - 3
    engine.clear()
    assert torch.equal(draft_logits(engine, prompt)[1], warm)

    engine.clear()
    run(engine, plain(prompt[:-3]))
    engine.runner.eagle.head.frames.copy(
        *torch.tensor(
            [[block.page] for block in engine.cache.match(Namespace(), prompt).path[3:5]]
        ).numpy()
    )
    assert not torch.equal(draft_logits(engine, prompt)[1][:3], warm[:3])


def test_a_start_on_a_busy_machine_does_not_make_rows_look_cheap():
    quiet, busy = Costs(0.010), Costs(0.050)
    for costs in (quiet, busy):
        costs.note_step(rows=1, seconds=0.010, token_seconds=0.001)
    assert busy.slowdown(16, 16) == quiet.slowdown(16, 16)
