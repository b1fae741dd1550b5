"""The capacity curve against real caches of those sizes, and the trail against brute force."""

import random

import numpy as np
import pytest

from kvlens.cache import trail as trail_module
from kvlens.cache.capacity import SCALES, Capacity, Prompt
from kvlens.cache.hashing import Namespace
from kvlens.cache.trail import Trail
from kvlens.cache.tree import common_length
from support.traffic import compute, new_cache

SPACES = Namespace(), Namespace("t"), Namespace(salt="s")


def note(capacity, trail, space, prompt, reply=()):
    """As the server does."""
    start = Prompt(len(prompt), 0, trail.known(space, np.array(prompt)), len(prompt))
    for tokens in (prompt, [*prompt, *reply[:-1]]):
        trail.add(space, np.array(tokens), len(prompt))
    capacity.note(space, np.array(tokens), start, writes=True)


def traffic(chance, count, size):
    """(namespace, prompt, reply): conversations, questions on popular documents, and one-offs."""

    def text(most):
        return chance.choices(range(500), k=chance.randint(1, most * size))

    documents, talks = [text(60) for _ in range(150)], []
    for _ in range(count):
        space, kind = chance.choice(SPACES), chance.random()
        prompt = documents[int(chance.paretovariate(0.5)) % 150] if kind < 0.8 else []
        if kind < 0.4 and talks:
            space, prompt = talks.pop(-1 - int(chance.expovariate(1 / 40)) % len(talks))
        prompt, reply = prompt + text(8), text(8)
        if len(prompt) < 120 * size:
            talks.append((space, prompt + reply))
        yield space, prompt, reply


@pytest.mark.parametrize(
    ("policy", "blocks", "block_size", "partial", "size"),
    [
        ("adaptive", 600, 16, True, 10),
        ("adaptive", 150, 16, True, 2),
        ("adaptive", 200, 64, True, 10),
        ("adaptive", 600, 16, False, 10),
        ("lru", 150, 16, True, 2),
        ("lru", 600, 16, False, 10),
    ],
)
def test_the_curve_is_within_two_points_of_a_replay(policy, blocks, block_size, partial, size):
    sizes = [int(blocks * scale) for scale in SCALES] + [1 << 15]
    caches = [new_cache(count, block_size, partial, policy) for count in sizes]
    trail, hits, queried = Trail(1 << 21, block_size), np.zeros(len(sizes)), 0
    capacity = Capacity(blocks, block_size, 1, partial, policy)
    for space, prompt, reply in traffic(random.Random(blocks), 700, size):
        hits += [compute(cache, prompt, reply, space) for cache in caches]
        queried += len(prompt)
        note(capacity, trail, space, prompt, reply)
    curve = capacity.curve()
    rates = [point.hit_rate for point in curve.data]
    assert curve.policy == policy
    assert rates == pytest.approx(hits / queried, abs=0.02)
    assert rates[-1] == hits[-1] / queried > rates[0] + 0.3


@pytest.mark.parametrize("seed", range(5))
def test_the_trail_remembers_the_latest_sequences_within_its_bounds(seed, monkeypatch):
    monkeypatch.setattr(trail_module, "MAX_VISITS", 16)
    chance, trail, recent = random.Random(seed), Trail(600, 4), []
    for _ in range(400):
        space = chance.choice(SPACES)
        base = chance.choice([tokens for _, tokens, _ in recent] or [[]])
        tokens = base[: chance.randrange(80)] + chance.choices(range(3), k=chance.randint(1, 70))
        known = [common_length(old, tokens) for owner, old, _ in recent if owner == space]
        assert trail.known(space, np.array(tokens)).length >= max(known, default=0)
        recent = [*recent[-3:], (space, tokens, trail.add(space, np.array(tokens), 0))]
        if chance.random() < 0.1:
            prefix = tokens[: chance.randrange(len(tokens))]
            trail.forget(space, np.array(prefix))
            gone = [e for e in recent if e[0] == space and e[1][: len(prefix)] == prefix]
            assert not any(len(leaf.read()) for _, _, leaf in gone)
            recent = [entry for entry in recent if entry not in gone]
        assert all(leaf.read().tolist() == old for _, old, leaf in recent)
        nodes = [node for each in trail.spaces.values() for node in each.root.children.values()]
        for node in nodes:
            nodes += node.children.values()
        assert sum(len(node.tokens) for node in nodes) == trail.tokens <= 600
        assert {node for each in trail.spaces.values() for node in each.anchors.values()} <= {
            *nodes
        }


def test_a_popular_prefix_does_not_crumble(monkeypatch):
    monkeypatch.setattr(trail_module, "MAX_VISITS", 4)
    trail, prefix = Trail(10_000, 16), list(range(300))
    for cut in range(1, 300):
        trail.add(SPACES[0], np.array(prefix[:cut] + [999] * (cut % 2)), 0)
        leaf = trail.add(SPACES[0], np.array(prefix), 0)
    assert len(list(trail._walk(SPACES[0], np.array(prefix)))) <= 4
    assert leaf.read().tolist() == prefix
    assert trail.similar(SPACES[0], np.array([7, *prefix[:40]]), 0) == [leaf.visit]
