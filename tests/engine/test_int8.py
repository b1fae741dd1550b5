"""Engines with int8 weights are exact too. `--quantization int8` runs test_exactness.py so."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from support.checkpoints import VOCAB_SIZE, tiny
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
from support.heads import tiny_head
from support.ranks import divisible

DOCUMENT = tokens(LONG - 13, 1)
INT8 = {"quantization": "int8"}
# Few tokens are likely, so that a random head often agrees.
NARROW = [replace(s, logit_bias=dict.fromkeys(range(40, 44), 9.0)) for s in (GREEDY, SEEDED)]


def requests():
    return [full(DOCUMENT + tokens(13, seed), 24, sampling=s) for seed, s in enumerate(NARROW)]


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "granite", "deepseek"])
def test_exact_with_hits_batches_threads_and_drafts(start, name):
    expected = outputs(cold(start(tiny(name), **INT8), *requests()))
    others = {"max_num_batched_tokens": 100, "threads": 2, **speculating(name, "eagle")}
    engine = start(tiny(name), **INT8, **others)
    together, again = run(engine, *requests()), run(engine, *requests())
    assert hits(together)[1] >= 512 and hits(again) == [LONG, LONG]
    assert 0 < engine.counters().accepted_tokens < engine.counters().draft_tokens
    assert outputs(together) == outputs(again) == expected


def logprobs(engine):
    (update,) = run(engine, plain(tokens(LONG, 2), 0, prompt_logprobs=0))
    return torch.tensor([score.logprob for score in update.prefill.scores])


@pytest.mark.parametrize(("name", "context_ranks"), [("gpt2", 1), ("gpt-oss", 1), ("deepseek", 2)])
def test_ranks_are_exact_and_close_to_one_process(name, context_ranks, monkeypatch):
    """Each rank quantises its own part, so their bits are not one process's."""
    folder = divisible(name, 2, context_ranks)
    sizes = {"tensor_parallel_size": 2, "decode_context_parallel_size": context_ranks}
    wide = logprobs(new_engine(folder))
    alone = (logprobs(new_engine(folder, **INT8)) - wide).abs().median()
    calls = pytest.importorskip("kvlens.engine.ranks.calls")
    monkeypatch.setattr(calls, "Load", told := mock.Mock(wraps=calls.Load))
    engine = new_engine(folder, **sizes, **INT8)
    assert told.call_args.args[0].quantization == "int8"
    assert 0.6 * alone < (logprobs(engine) - wide).abs().median() < 1.6 * alone
    expected = outputs(cold(engine, *requests()))
    updates = run(engine, *requests())
    assert hits(updates)[1] >= 512 and outputs(updates) == expected


@pytest.mark.parametrize("draft_vocab_size", [200, VOCAB_SIZE])
@pytest.mark.parametrize("without", [(), ("embed_tokens.weight", "lm_head.weight")], ids=len)
def test_a_head_is_quantised_and_drafts_much_as_before(without, draft_vocab_size):
    folder = tiny_head("qwen3", without=without, draft_vocab_size=draft_vocab_size)
    state, logits = torch.randn(8, 96, generator=torch.Generator().manual_seed(0)), []
    for settings in ({}, INT8):
        engine = new_engine(tiny("qwen3"), **speculating("qwen3", folder), **settings)
        logits.append(engine.runner.eagle.head.logits(state).nan_to_num(neginf=0))
    assert 0.005 < (logits[1] - logits[0]).norm() / logits[0].norm() < 0.03
