"""Builds engines in this process, and runs requests through them."""

import itertools
import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from kvlens.cache.audit import audit
from kvlens.engine.build import build_engine
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import HiddenQuery, Request, Sampling, Stops
from support.checkpoints import LAYERS, VOCAB_SIZE
from support.devices import new_ops
from support.heads import tiny_head
from support.ranks import shared_world

GREEDY = Sampling()
SEEDED = Sampling(temperature=0.9, top_k=50, top_p=0.95, seed=7, repetition_penalty=1.1)
LONG = 600  # tokens: three attention splits
_ids, _head = itertools.count(), cache(tiny_head)


def new_engine(folder, device="cpu", **settings):
    defaults = {"cache_tokens": 8192, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    defaults["speculator"] = "off"  # or steps and rows would depend on timing
    config = EngineConfig(str(folder), **defaults | settings)
    world = None
    if (ranks := config.tensor_parallel_size) > 1:
        if device == "cuda" and torch.cuda.device_count() < ranks:
            pytest.skip(f"there are fewer than {ranks} GPUs")
        pytest.importorskip("msgspec")
        # For the followers, which have a device of the same kind.
        config = replace(config, device="cuda" if device == "interpreter" else "cpu")
        config, world = replace(config, threads=config.threads or 1), shared_world(ranks)
    if device in ("cpu", "cuda"):
        return build_engine(replace(config, device=device), world=world)
    return build_engine(config, new_ops(device, config.dtype, config.threads or 2), world)


def speculating(name, speculator, length=5):
    """Settings for a tiny model. Drafts have a fixed length, so that nothing depends on timing."""
    speculator = _head(name) if speculator == "eagle" else speculator
    return {"speculator": str(speculator), "num_speculative_tokens": length}


def tokens(length, seed):
    """Lists with different seeds below the vocabulary's size differ in their first token."""
    rest = random.Random(seed).choices(range(VOCAB_SIZE), k=length - 1)
    return [seed % VOCAB_SIZE, *rest]


def plain(prompt, max_tokens=1, **fields):
    return Request(next(_ids), prompt, fields.pop("stops", Stops(max_tokens)), **fields)


def full(prompt, max_tokens=8, **fields):
    """A request for everything that must be exact."""
    wanted = {"logprobs": 3, "prompt_logprobs": 2, "hidden": HiddenQuery((LAYERS,))}
    return plain(prompt, max_tokens, **wanted | fields)


def lag(engine):
    """How many steps go by before a step's results are in."""
    return int(engine.runner.decoder.ops.device.asynchronous)


def steps(engine, count, whole=None):
    """The ids that each step reported on. Their updates are merged into `whole`."""
    batches = [engine.step() for _ in range(count)]
    for update in itertools.chain(*batches):
        update.merge_into({} if whole is None else whole)
    return [[update.id for update in updates] for updates in batches]


def drain(engine, whole=None):
    """Step until idle. Each request's updates are merged into `whole`, by id."""
    whole = {} if whole is None else whole
    while engine.busy:
        steps(engine, 1, whole)
    assert audit(engine.cache) == []
    assert not engine.cache.leases
    return whole


def run(engine, *requests):
    """Submit them together, and return each one's whole output."""
    for request in requests:
        engine.submit(request)
    whole = drain(engine)
    assert [u.stop_reason for u in whole.values() if u.finish_reason == "error"] == []
    return [whole[request.id] for request in requests]


def cold(engine, *requests):
    """Each alone, with nothing cached; and nothing is left cached."""
    results = []
    for request in requests:
        engine.clear()
        results += run(engine, request)
        assert results[-1].prefill.cached_tokens == 0
    engine.clear()
    return results


def outputs(updates):
    """What must be the same, bit for bit."""
    return [
        {
            "tokens": update.tokens,
            "logprobs": update.scores,
            "prompt logprobs": update.prefill.scores,
            "hidden states": update.hidden,
            "finish": update.finish_reason,
        }
        for update in updates
    ]


def hits(updates):
    return [update.prefill.cached_tokens for update in updates]


def as_tensor(rows):
    return torch.frombuffer(bytearray(rows.data), dtype=getattr(torch, rows.dtype)).view(rows.shape)
