from types import SimpleNamespace

import msgspec
import pytest

from kvlens.cache.events import Events
from kvlens.engine.messages import Submit
from kvlens.engine.reporter import Reporter
from kvlens.engine.request import Counters, Prefill, Request, Stops, Update

FOREVER = 1e9


def started(interval):
    """A reporter that has told of the first token of requests 0 and 1, and what it sends next."""
    sent, engine = [], SimpleNamespace(counters=Counters, cache=SimpleNamespace(events=Events()))
    reporter = Reporter(engine, sent.append, interval)
    reporter.note_step([Update(id, Prefill(0, 0, None, []), [1], "a") for id in range(2)])
    assert len(sent.pop().updates) == 2
    return reporter, sent


@pytest.mark.parametrize(
    "cause",
    [
        lambda reporter: reporter.note_step([Update(1, finish_reason="stop")]),
        lambda reporter: reporter.note_step([Update(2, Prefill(0, 0, None, []))]),
        lambda reporter: reporter.note_step([]),
        lambda reporter: reporter.report("an answer"),
        Reporter.flush,
    ],
)
def test_tokens_wait_until_something_else_is_to_be_told(cause):
    reporter, sent = started(FOREVER)
    reporter.note_step([Update(0, tokens=[2], text="b")])
    reporter.note_step([Update(0, tokens=[3], text="c")])
    assert not sent
    cause(reporter)
    reporter.flush()
    assert [report.updates[0] for report in sent] == [Update(0, tokens=[2, 3], text="bc")]


def test_with_no_interval_every_step_is_told():
    reporter, sent = started(0)
    for token in (2, 3):
        reporter.note_step([Update(0, tokens=[token])])
    assert [report.updates[0].tokens for report in sent] == [[2], [3]]


@pytest.mark.parametrize(("streams", "reports"), [(1, 12), (8, 4), (16, 2), (100, 2)])
def test_the_wait_grows_with_the_number_of_streams(monkeypatch, streams, reports):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("kvlens.engine.reporter.time", clock)
    reporter, sent = started(40)
    for step in range(1, 13):
        clock.monotonic = lambda step=step: 7 * step
        reporter.note_step([Update(id, tokens=[step]) for id in range(streams)])
    assert len(sent) == reports


def test_a_prompt_is_sent_once_for_all_its_choices():
    prompts = [[1] * 1000, [2] * 1000]
    requests = [Request(id, prompts[id // 4], Stops(1), choice=id % 4) for id in range(8)]
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(Submit.packed(requests)), type=Submit)
    assert [request.prompt for request in sent.requests if request.prompt] == prompts
    assert list(sent.unpacked()) == requests
