"""The adaptive policy against LRU, in the real cache, with real tokens in blocks of 16."""

import heapq
import random
from collections import deque

import pytest

from kvlens.cache import runs as runs_module
from kvlens.cache.audit import audit
from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import StateGroup, TokenGroup, WindowGroup
from kvlens.cache.guard import Guard
from kvlens.cache.hashing import Namespace
from kvlens.cache.prefix_cache import PrefixCache
from support.traffic import compute, new_cache

PUBLIC = Namespace()


class Traffic:
    """Each kind is a list of (prompt, reply)."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)

    def text(self, least, most=None):
        return self.random.choices(range(50_000), k=self.random.randint(least, most or least))

    def scan(self, count):
        return [(self.text(60, 140), []) for _ in range(count)]

    def loop(self, count, period=40):
        prompts = self.scan(period)
        return [prompts[at % period] for at in range(count)]

    def questions(self, count, documents=25):
        picks = self.random.choices(self.scan(documents), k=count)
        return [(document + self.text(5, 30), self.text(2, 20)) for document, _ in picks]

    def chats(self, count, pause=25, most_turns=8):
        """A chat that has gone on is likelier to go on."""
        system, due, requests = self.text(40), [], []
        for now in range(count):
            ready = due and due[0][0] <= now
            _, turns, before = heapq.heappop(due) if ready else (0, 0, system + self.text(20, 120))
            requests.append(request := (before + self.text(5, 20), self.text(2, 20)))
            if turns < most_turns and self.random.random() < (0.8 if turns else 0.3):
                wait = pause * self.random.lognormvariate(0, 0.5)
                heapq.heappush(due, (now + wait, turns + 1, request[0] + request[1]))
        return requests

    def mix(self, *kinds):
        turns = [iterator for kind in kinds for iterator in [iter(kind)] * len(kind)]
        return [next(turn) for turn in self.random.sample(turns, len(turns))]


WORKLOADS = {
    "loop": lambda t: t.loop(600),
    "chats": lambda t: t.chats(600),
    "questions under a scan": lambda t: t.mix(t.questions(300, 12), t.scan(300)),
    "shifting questions": lambda t: [r for _ in range(4) for r in t.questions(150)],
    "shifting loops": lambda t: [r for n in (60, 15, 100, 30) for r in t.loop(150, n)],
    "scan, then chats": lambda t: t.scan(300) + t.chats(300, pause=10),
}


def hit_rate(cache, requests, run=compute):
    hits = sum(run(cache, prompt, reply) for prompt, reply in requests)
    assert audit(cache) == []
    return hits / sum(len(prompt) for prompt, _ in requests)


def gain(requests, blocks):
    adaptive, lru = (hit_rate(new_cache(blocks, eviction=e), requests) for e in ("adaptive", "lru"))
    return adaptive - lru


@pytest.mark.parametrize("name", WORKLOADS)
def test_it_is_never_a_point_under_lru(name):
    requests = WORKLOADS[name](Traffic())
    assert min(gain(requests, blocks) for blocks in (40, 150, 300, 600, 1500)) > -0.01


@pytest.mark.parametrize(
    ("name", "least"), [("loop", 0.25), ("chats", 0.05), ("questions under a scan", 0.1)]
)
def test_it_gains_where_lru_keeps_the_wrong_blocks(name, least):
    assert gain(WORKLOADS[name](Traffic(1)), 120) > least


def test_the_guard_is_what_stops_a_wrong_forecast(monkeypatch):
    requests = Traffic().chats(600, pause=10)
    forecast = runs_module.Forecast
    for name in ("worth", "worths"):
        right = getattr(forecast, name)
        monkeypatch.setattr(forecast, name, lambda *given, right=right: -right(*given))
    assert gain(requests, 300) > -0.01
    monkeypatch.setattr(Guard, "room", lambda self, now: 1000)
    assert gain(requests, 300) < -0.1


def test_it_gains_with_many_requests_running():
    def rate(eviction):
        cache, running, hits = new_cache(260, eviction=eviction), deque(), 0
        for prompt, reply in requests:
            lease, tokens = cache.acquire(PUBLIC, prompt), prompt + reply
            hits += lease.computed
            cache.advance(lease, tokens, len(prompt))
            running.append((lease, tokens))
            if len(running) > 10:
                lease, tokens = running.popleft()
                assert cache.reserve(lease, len(tokens))
                cache.advance(lease, tokens, len(tokens))
                cache.release(lease, tokens)
        assert audit(cache) == []
        return hits / sum(len(prompt) for prompt, _ in requests)

    requests = Traffic().chats(900, pause=50)
    assert rate("adaptive") > rate("lru") + 0.05


@pytest.mark.parametrize("group", [StateGroup("state", 3, 3), WindowGroup("window", 1, 1, 20)])
def test_checkpoints_stay_as_long_as_their_blocks(group):
    def run(cache, prompt, reply):
        lease, tokens = cache.acquire(PUBLIC, prompt), prompt + reply
        hit = lease.computed
        for end in (len(prompt), len(tokens)):
            cache.mark(lease, end)
            while (start := lease.computed) < end:
                assert cache.reserve(lease, end)
                cache.transitions(lease, start, [step := min(start + 64, end)])
                cache.advance(lease, tokens, step)
        cache.release(lease, tokens)
        return hit

    requests, gains = Traffic().chats(700, pause=40), []
    for frames in (250, 700, 2000):
        geometry = Geometry(16, (TokenGroup("kv", 1, 1), group), frames, frames, 64)
        caches = (PrefixCache(geometry, eviction=name) for name in ("adaptive", "lru"))
        adaptive, lru = (hit_rate(cache, requests, run) for cache in caches)
        gains.append(adaptive - lru)
    assert gains[0] > 0.05 and min(gains) > -0.01


def test_a_shared_prefix_keeps_the_block_in_which_it_ends():
    traffic, cache = Traffic(), new_cache(150)
    documents = [traffic.text(90) for _ in range(10)]
    questions = [(documents[at % 10] + traffic.text(60), []) for at in range(400)]
    requests = traffic.mix(questions, traffic.scan(800))
    hits = [compute(cache, prompt) for prompt, _ in requests][-300:]
    assert hits.count(90) > 80 and not hits.count(80)


def test_the_same_traffic_gives_the_same_hits_and_a_reset_forgets_it():
    cache, requests = new_cache(120), Traffic().chats(400)
    first = [compute(cache, *request) for request in requests]
    cache.clear()
    assert [compute(cache, *request) for request in requests] == first


@pytest.mark.parametrize("blocks", [100, 1 << 14], ids=["full", "never full"])
def test_its_memory_is_bounded(blocks, monkeypatch):
    monkeypatch.setattr(runs_module, "LEAST_BLOCKS", 0)
    monkeypatch.setattr(runs_module, "LEAST_SPELLS", 256)
    traffic, cache = Traffic(), new_cache(blocks)
    hit_rate(cache, traffic.mix(traffic.chats(500), traffic.loop(1000, 5)))
    runs, plan = cache.lru.runs, cache.lru.plan
    assert runs.blocks == sum(len(run.keys) for run in runs.in_order) <= 5 * blocks
    assert len(plan._all) + len(plan._safe) < 100


def test_blocks_that_it_has_forgotten_go_first(monkeypatch):
    monkeypatch.setattr(runs_module, "LEAST_SPELLS", 0)
    traffic, cache = Traffic(), new_cache(200)  # it remembers 100 spells
    old, hot = traffic.text(160), traffic.loop(200, 5)
    compute(cache, old)
    hit_rate(cache, hot)
    compute(cache, traffic.text(16 * (cache.pool.free_blocks + 10)))
    assert cache.match(PUBLIC, old).served == 0
    assert hit_rate(cache, hot[:5]) == 1


def test_evicted_blocks_under_a_cleared_prefix_can_come_back():
    traffic, cache = Traffic(), new_cache(8)
    prefix, first, second = traffic.text(32), traffic.text(64), traffic.text(96)
    for rest in (first, second):  # the second evicts the first, which is still remembered
        compute(cache, prefix + rest)
    cache.clear(PUBLIC)
    assert [compute(cache, prefix + rest) for rest in (first, second, first)] == [0, 32, 32]
    runs = cache.lru.runs
    assert runs.blocks == len({key for run in runs.in_order for key in run.keys}) == 12
