"""Among waiting requests, those that hit start first, within bounds."""

import pytest

from kvlens.cache.hashing import Namespace
from kvlens.engine import admission
from support.checkpoints import tiny
from support.engines import drain, hits, new_engine, plain, run, steps, tokens

DOCUMENT = tokens(160, 1)


@pytest.fixture
def engine(monkeypatch):
    """It runs one request at a time, and has the document cached."""
    monkeypatch.setattr(admission, "HEAD_START_SECONDS", 1e6)  # however slow the machine is
    engine = new_engine(tiny("llama"), max_num_seqs=1, cache_tokens=256)
    run(engine, plain(DOCUMENT))
    return engine


def order(engine, *requests):
    for request in requests:
        engine.submit(request)
    ids = [request.id for request in requests]
    return [ids.index(finished) for finished in drain(engine)]


def test_a_larger_share_of_hits_goes_first_and_equals_keep_their_order(engine):
    lengths = 0, 32, 3, 160
    prompts = [DOCUMENT[:length] + tokens(20, 2 + length) for length in lengths]
    assert order(engine, *map(plain, prompts)) == [3, 1, 0, 2]


def test_a_hit_is_served_before_a_miss_can_evict_it(engine):
    assert hits(run(engine, plain(tokens(250, 2)), plain(DOCUMENT))) == [0, 160]


def test_another_namespaces_blocks_give_no_head_start(engine):
    salted = plain(DOCUMENT, namespace=Namespace(salt="other"))
    assert order(engine, plain(tokens(20, 2)), salted) == [0, 1]


def test_a_stream_of_hits_overtakes_a_miss_only_so_often(engine):
    engine.submit(miss := plain(tokens(20, 2)))
    overtakes = 0
    while engine.submit(plain(DOCUMENT)) or miss.id not in steps(engine, 1)[0]:
        overtakes += 1
        assert overtakes <= admission.HEAD_START_PLACES
    assert overtakes == admission.HEAD_START_PLACES


@pytest.mark.parametrize(("later", "expected"), [(0.9, [1, 0]), (1.1, [0, 1])])
def test_a_hit_that_comes_too_much_later_waits_its_turn(engine, later, expected):
    engine.submit(miss := plain(tokens(20, 2)))
    (waiting,) = engine.scheduler.waiting.in_order()
    waiting.arrived_at -= later * admission.HEAD_START_SECONDS
    engine.submit(hit := plain(DOCUMENT))
    assert [[miss.id, hit.id].index(finished) for finished in drain(engine)] == expected


def test_a_hit_that_appears_while_waiting_is_noticed(engine):
    other = tokens(64, 2)
    assert order(engine, plain(other), plain(tokens(20, 3)), plain(other)) == [0, 2, 1]


def test_a_prompts_choices_stay_in_order(engine):
    choices = [plain(DOCUMENT + tokens(20, 2), choice=choice) for choice in range(3)]
    assert order(engine, plain(tokens(20, 3)), *choices) == [1, 2, 3, 0]
