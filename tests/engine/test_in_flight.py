"""A step is prepared while the one before runs, and nothing is used before it has landed."""

import pytest

from kvlens.cache.hashing import Namespace
from kvlens.engine.request import Stops
from support.checkpoints import tiny
from support.engines import SEEDED, cold, drain, full, hits, new_engine, outputs, plain, run, tokens

PROMPT = tokens(40, 1)


@pytest.fixture
def engine():
    return new_engine(tiny("llama"), "lagging")


def test_each_step_is_launched_before_the_one_wait_for_the_last(engine, monkeypatch):
    decoder, waits = engine.runner.decoder, []
    forward, at_start = decoder.forward, decoder.ops.device.waits

    def noting(*arguments):
        waits.append(decoder.ops.device.waits - at_start)
        return forward(*arguments)

    monkeypatch.setattr(decoder, "forward", noting)
    request = full(PROMPT, 5, sampling=SEEDED, prompt_logprobs=None)  # it has penalties
    updates = run(engine, request)
    assert waits == [0, 0, 1, 2, 3, 4]
    assert outputs(updates) == outputs(run(new_engine(tiny("llama")), request))


def test_a_block_is_published_only_when_its_rows_have_landed(engine):
    engine.submit(plain(PROMPT))
    engine.step()
    assert engine.cache.match(Namespace(), PROMPT).served == 0
    engine.step()
    assert engine.cache.match(Namespace(), PROMPT).served == len(PROMPT)


def test_a_row_launched_for_a_token_that_ends_the_reply_leaves_no_trace(engine):
    (free,) = cold(engine, plain(PROMPT, 3))
    before = engine.counters().computed_tokens
    (first,) = run(engine, plain(PROMPT, stops=Stops(20, tokens=frozenset(free.tokens[2:]))))
    assert first.tokens == free.tokens
    assert engine.counters().computed_tokens - before == len(PROMPT) + 2
    turn = full(PROMPT + first.tokens + tokens(5, 2))
    updates = run(engine, turn)
    assert hits(updates) == [len(PROMPT) + 2]
    assert outputs(updates) == outputs(cold(engine, turn))


def test_a_broken_device_ends_the_engine(engine, monkeypatch):
    def broken():
        raise RuntimeError("illegal memory access")

    monkeypatch.setattr(engine.runner.decoder.ops.device, "fence", lambda: broken)
    engine.submit(plain(PROMPT, 5))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        drain(engine)
