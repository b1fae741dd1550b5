"""Drives the cache on tiny pools, against a brute-force model of what it should hit.

Pages are simulated: a token's entry, and a saved state, is the whole prefix that it was computed
from. So reading a wrong, stale or uncopied page shows as a wrong prefix.
"""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

import hypothesis
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvlens.cache import views
from kvlens.cache.audit import audit
from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import StateGroup, TokenGroup, WindowGroup
from kvlens.cache.hashing import Namespace
from kvlens.cache.lease import Lease
from kvlens.cache.plan import FIRST_VISITS
from kvlens.cache.prefix_cache import PrefixCache, Reuse
from kvlens.cache.tree import Page, common_length

SIZE, STEP = 4, 7
KV, HIDDEN = TokenGroup("kv", 16, 2), TokenGroup("hidden", 2)
CHECKPOINTED = [
    StateGroup("recurrent", 24, 3),
    StateGroup("other", 8, 1),
    *(WindowGroup(f"window_{window}", 8, 1, window) for window in (2, 5, 9)),
]
NAMESPACES = st.sampled_from([Namespace()] * 4 + [Namespace(salt="s"), Namespace("t", "s")])
TOKENS = st.lists(st.integers(0, 1), max_size=9)
PICK = st.integers(0, 99)
seen = Counter()


@dataclass
class Running:
    lease: Lease
    tokens: list


class Machine(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(3, 13),
        spare_frames=st.integers(0, 40),
        reuse=st.sampled_from([Reuse.TOKENS] * 4 + list(Reuse)),
        full=st.booleans(),
        others=st.lists(st.sampled_from(CHECKPOINTED), max_size=3, unique=True),
        eviction=st.sampled_from(["lru", "adaptive", "unguarded"]),
    )
    def start(self, blocks, spare_frames, reuse, full, others, eviction):
        groups = *[KV] * full, HIDDEN, *others
        self.others, frames = others, blocks * KV.frames + spare_frames
        geometry = Geometry(SIZE, groups, blocks, frames, STEP)
        self.cache = PrefixCache(geometry, reuse, "lru" if eviction == "lru" else "adaptive")
        if eviction == "unguarded":  # so short a history would seldom lead it far from LRU's order
            self.cache.lru.plan.guard.room = lambda now: 99
            self.cache.lru.runs.now = FIRST_VISITS
            forecast = self.cache.lru.runs.forecast
            forecast.worth = forecast.worths = lambda spells, now: (spells + now) * 37 % 11
        self.memory = {}  # (frame, or ("block", page); offset or None): (namespace, prefix)
        self.running, self.prompts = [], [[]]
        self.expected = set()  # (namespace, prefix) published since anything was last dropped
        self.pins, self.mirror = {}, set()  # name: (namespace, prefix); hashes, as events tell
        self.cache.events.watched = {Namespace()}

    def resident(self):
        """Every (namespace, prefix ending a block, path), by walking all of every tree."""
        stack = [(namespace, (), [root]) for namespace, root in self.cache.tree.roots.items()]
        while stack:
            namespace, prefix, path = stack.pop()
            yield namespace, prefix, path[1:]
            stack += [(namespace, prefix + b.tokens, [*path, b]) for b in path[-1].children]

    def brute_force(self, namespace, tokens):
        shared = [common_length(p, tokens) for space, p, _ in self.resident() if space == namespace]
        served = max(shared, default=0)
        return served if self.cache.reuse is Reuse.TOKENS else served // SIZE * SIZE

    def saved(self):
        """Every (namespace, prefix, page) of a window or a state."""
        for namespace, prefix, path in self.resident():
            parent = path[-1] if path else self.cache.tree.roots[namespace]
            for page in itertools.chain(*parent.saved.values()):
                yield namespace, prefix + page.tokens, page

    def brute_force_resumable(self, namespace, tokens, served):
        ours = [(prefix, page) for space, prefix, page in self.saved() if space == namespace]

        def has(group, length):
            prefixes = [prefix for prefix, page in ours if page.group == group.name]
            if isinstance(group, StateGroup):
                return tuple(tokens[:length]) in prefixes
            return all(
                any(
                    (len(prefix) - 1) // SIZE == at // SIZE and common_length(prefix, tokens) > at
                    for prefix in prefixes
                )
                for at in range(max(length - group.window + 1, 0), length)
            )

        lengths = range(1, served + 1)
        return max((n for n in lengths if all(has(group, n) for group in self.others)), default=0)

    def cells(self, block):
        return [("block", block.page), *self.cache.pool.block_frames[block.page]]

    def run_copies(self):
        for copy in self.cache.take_copies():
            seen["copies" if copy.blocks else "window copies"] += 1
            pairs = list(zip(copy.source, copy.target, strict=True))
            pairs += [[("block", page) for page in copy.blocks]] if copy.blocks else []
            self.memory |= {
                (target, offset): self.memory.get((source, offset))
                for source, target in pairs
                for offset in range(SIZE)
            }

    def write(self, cells, offset, entry):
        self.memory |= {(cell, offset): entry for cell in cells}
        for cell in cells if offset is None else ():  # a state fills its frames
            self.memory |= {(cell, other): None for other in range(SIZE)}
        self.memory |= {(cell, None): None for cell in cells if offset is not None}

    def check(self, cells, offset, entry):
        assert all(self.memory[cell, offset] == entry for cell in cells)

    def forward(self, lease, tokens, end, saves):
        """What the model does: read windows and states, and write them."""
        space, start = lease.namespace, lease.computed
        transitions = self.evicting(lambda: self.cache.transitions(lease, start, saves))
        for source, targets in transitions:
            assert (source is None) == (start == 0)
            self.check(() if source is None else source, None, (space, tuple(tokens[:start])))
            for length, frames in targets.items():
                self.write(frames, None, (space, tuple(tokens[:length])))
        for at in range(lease.served, end):
            cells = self.cells(lease.blocks[at // SIZE])
            self.write(cells, at % SIZE, (space, tuple(tokens[: at + 1])))
        for hold in lease.windows:
            table = hold.table()
            assert len(hold.pages) <= (hold.group.window + STEP) // SIZE + 2
            for at in range(hold.group.first_seen(start), end):
                act = self.write if at >= hold.written else self.check
                act(table[at // SIZE], at % SIZE, (space, tuple(tokens[: at + 1])))

    def note_published(self, lease, tokens, tail):
        length = lease.served
        if not (tail and self.cache.reuse is Reuse.TOKENS):
            length -= length % SIZE
        if lease.publishes and not lease.borrowed:
            self.expected.add((lease.namespace, tuple(tokens[:length])))

    def evicting(self, operation):
        before = self.cache.evicted_blocks
        result = operation()
        if self.cache.evicted_blocks > before:
            seen["evictions"] += 1
            self.expected.clear()
        return result

    @rule(space=NAMESPACES, base=PICK, keep=PICK, more=TOKENS, writes=st.integers(0, 7), mark=PICK)
    def acquire(self, space, base, keep, more, writes, mark):
        tokens = self.prompts[base % len(self.prompts)][: 20 - keep % 20] + more or [0]
        served = self.brute_force(space, tokens)
        resumable = self.brute_force_resumable(space, tokens, served)
        order = list(self.cache.lru.entries)
        assert views.lookup(self.cache, space, tokens).cached_tokens == resumable
        assert list(self.cache.lru.entries) == order
        lease = self.evicting(lambda: self.cache.acquire(space, tokens, publishes=writes > 0))
        if lease is None:
            seen["refusals"] += 1
            assert list(self.cache.lru.entries) == order
            assert self.running or self.pins or len(tokens) > self.cache.geometry.max_tokens
            return
        assert (lease.served, lease.computed) == (served, resumable)
        for group in self.others if resumable else ():
            seen[f"resumed {group.kind}s"] += 1
        seen["partial hits"] += served % SIZE > 0
        seen["replays"] += resumable < served
        for length in (served, mark % len(tokens), len(tokens)):
            self.cache.mark(lease, length)
        self.run_copies()
        self.running.append(Running(lease, tokens))
        self.prompts.append(tokens)

    @precondition(lambda self: self.running)
    @rule(pick=PICK, more=TOKENS, count=st.integers(1, STEP), tail=st.booleans(), accepted=PICK)
    def step(self, pick, more, count, tail, accepted):
        running = self.running[pick % len(self.running)]
        lease, tokens, drafts = running.lease, running.tokens, []
        if lease.computed == len(tokens):
            tokens += more[:1]
            drafts = more[1:count] if lease.served < len(tokens) else []
        end = min(lease.computed + count, len(tokens))
        reach = end + len(drafts)
        if end == lease.computed or not self.evicting(lambda: self.cache.reserve(lease, reach)):
            return
        self.run_copies()
        saves = [end, reach, *self.cache.checkpoints(lease, lease.computed, reach)]
        self.forward(lease, tokens + drafts, reach, [*dict.fromkeys(saves)])
        kept = drafts[: accepted % (len(drafts) + 1)]
        seen["rejected drafts"] += kept != drafts
        tokens += kept
        self.cache.advance(lease, tokens, end + len(kept), drafted=bool(drafts))
        assert lease.computed >= end
        if tail:
            self.cache.publish_tail(lease, tokens)
        self.note_published(lease, tokens, tail=False)

    @precondition(lambda self: self.running)
    @rule(pick=PICK, base=PICK)
    def follow(self, pick, base):
        running = self.running[pick % len(self.running)]
        lease, tokens, before = running.lease, running.tokens, running.lease.served
        longer = [p for p in self.prompts if p[:-1][: len(tokens)] == tokens] or self.prompts
        tokens += longer[base % len(longer)][len(tokens) :]
        cached = self.brute_force(lease.namespace, tokens)
        self.cache.follow(lease, tokens, len(tokens))
        if lease.publishes and self.cache.reuse is Reuse.TOKENS:
            assert lease.served == max(before, cached)
        seen["followed"] += lease.served > before
        self.cache.resume(lease, tokens)

    @precondition(lambda self: self.running)
    @rule(pick=PICK)
    def release(self, pick):
        running = self.running.pop(pick % len(self.running))
        self.note_published(running.lease, running.tokens, tail=True)
        self.cache.release(running.lease, running.tokens)

    @precondition(lambda self: any(self.cache.lru.pages.values()))
    @rule(pick=PICK)
    def evict_any_window_or_state(self, pick):
        pages = [entry for entry in self.cache.lru.entries if isinstance(entry, Page)]
        self.cache.shelf.remove(pages[pick % len(pages)])
        seen["holes"] += 1

    @rule(chance=PICK)
    def clear(self, chance):
        if chance % 5 == 4:
            self.cache.clear()
            self.expected.clear()
            self.pins, self.mirror = {}, set()
            assert not self.cache.tree.by_hash

    @precondition(lambda self: self.cache.tree.by_hash)
    @rule(pick=PICK, whole=st.booleans())
    def clear_a_part(self, pick, whole):
        blocks = list(self.cache.tree.by_hash.values())
        if pick % 3:
            return
        top = blocks[pick % len(blocks)]
        space, prefix = top.namespace, () if whole else tuple(top.prefix())
        doomed = {
            b for b in blocks if b.namespace == space and tuple(b.prefix())[: len(prefix)] == prefix
        }
        for name, lease in self.cache.pins.items():
            if doomed.intersection(lease.blocks):
                del self.pins[name]
        assert self.cache.clear(space, None if whole else top) == len(doomed)
        assert set(self.cache.tree.by_hash.values()) == set(blocks) - doomed
        seen["deletions"] += 1
        self.expected.clear()
        self.mirror -= {block.hash.hex() for block in doomed}

    @rule(name=st.sampled_from("ab"), space=NAMESPACES, base=PICK, keep=st.integers(0, 12))
    def pin_or_unpin(self, name, space, base, keep):
        tokens = self.prompts[base % len(self.prompts)][:keep]
        self.pins.pop(name, None)
        if served := self.brute_force(space, tokens):
            self.pins[name] = space, tokens[:served]
        self.cache.pin(name, space, tokens)

    @invariant()
    def audit_is_clean(self):
        assert audit(self.cache) == []
        usage = views.usage(self.cache, Namespace())
        for counts in (usage.bytes, usage.blocks):
            assert counts.total == counts.free + counts.cached + counts.in_use + counts.pinned
        pinned = {block for lease in self.cache.pins.values() for block in lease.blocks}
        held = {block for running in self.running for block in running.lease.blocks}
        assert (counts.pinned, counts.in_use) == (len(pinned), len(held - pinned))

    @invariant()
    def pinned_prefixes_stay(self):
        assert self.pins.keys() == self.cache.pins.keys()
        for namespace, prefix in self.pins.values():
            seen["pinned"] += 1
            assert self.cache.match(namespace, prefix).served == len(prefix)

    @invariant()
    def events_tell_what_is_cached(self):
        for _, event in self.cache.events.take():
            if event.type == "stored":
                self.mirror.update(event.hashes)
            elif event.type in ("evicted", "replaced"):
                self.mirror.difference_update(event.hashes)
        blocks = self.cache.tree.by_hash.values()
        assert self.mirror == {b.hash.hex() for b in blocks if b.namespace == Namespace()}

    @invariant()
    def nothing_is_lost_without_an_eviction(self):
        for namespace, prefix in self.expected:
            assert self.cache.match(namespace, prefix).served == len(prefix)

    @invariant()
    def pages_hold_their_prefixes(self):
        views_of = [(ns, prefix, len(prefix), path) for ns, prefix, path in self.resident()]
        views_of += [
            (r.lease.namespace, tuple(r.tokens), r.lease.served, r.lease.blocks)
            for r in self.running
        ]
        for namespace, tokens, length, blocks in views_of:
            for at in range(length):
                self.check(self.cells(blocks[at // SIZE]), at % SIZE, (namespace, tokens[: at + 1]))
        for namespace, prefix, page in self.saved():
            if not page.group.startswith("window"):
                self.check(page.frames, None, (namespace, prefix))
                continue
            for at in range(len(prefix) - len(page.tokens), len(prefix)):
                self.check(page.frames, at % SIZE, (namespace, prefix[: at + 1]))


SETTINGS = settings(
    max_examples=1000, stateful_step_count=50, derandomize=True, deadline=None, database=None
)


def test_the_cache_agrees_with_brute_force():
    seen.clear()
    events = ["copies", "window copies", "evictions", "refusals", "partial hits", "replays"]
    events += ["resumed states", "resumed windows", "rejected drafts", "followed", "pinned"]
    events += ["deletions", "holes"]
    # Hypothesis also draws constants from whichever modules are loaded, so a seed does not fix
    # how often a rare event comes up. It runs on until each has been checked often enough.
    for number in range(5):
        run_state_machine_as_test(hypothesis.seed(number)(lambda: Machine()), settings=SETTINGS)
        if all(seen[event] >= 20 for event in events):
            break
    for event in events:
        assert seen[event] >= 20, (event, seen)


@pytest.mark.parametrize("seed", range(40))
def test_hits_on_long_texts_with_holes_agree_with_brute_force(seed):
    """The state machine's texts are short, and it seldom has many checkpoints at once."""
    rng, machine = random.Random(seed), Machine()
    others = rng.sample(CHECKPOINTED, rng.randint(1, 3))
    pool, eviction = (rng.randint(25, 60), rng.randint(40, 150)), ("lru", "unguarded")[seed % 2]
    machine.start(*pool, Reuse.TOKENS, rng.random() < 0.7, others, eviction)
    texts, lengths = [[0]], Counter()
    for _ in range(40):
        text = rng.choice(texts)[: rng.randint(1, 60)] + rng.choices(range(3), k=rng.randint(1, 25))
        machine.prompts, served = [[]], machine.brute_force(Namespace(), text)
        machine.acquire(Namespace(), 0, 0, text, 1, rng.randrange(99))
        (running,) = machine.running
        lengths[running.lease.computed == served] += running.lease.computed > 0
        while running.lease.computed < len(text):
            machine.step(0, [], rng.randint(1, STEP), False, 0)
        machine.release(0)
        while any(machine.cache.lru.pages.values()) and rng.random() < 0.5:
            machine.evict_any_window_or_state(rng.randrange(9999))
        texts.append(text)
    assert lengths[True] and lengths[False]
    machine.audit_is_clean()
    machine.pages_hold_their_prefixes()


@pytest.mark.parametrize("eviction", ["lru", "adaptive", "unguarded"])
@pytest.mark.parametrize("seed", range(3))
def test_a_full_cache_stays_sound_under_each_policy(seed, eviction):
    """The state machine's runs are short, and seldom evict."""
    rng, machine = random.Random(seed), Machine()
    others = rng.sample(CHECKPOINTED, seed % 3)
    machine.start(20, rng.randint(20, 60), Reuse.TOKENS, rng.random() < 0.8, others, eviction)
    cache, spaces = machine.cache, [Namespace(), Namespace(), Namespace(salt="s")]
    for _ in range(600):
        pick, other, chance = rng.randrange(999), rng.randrange(999), rng.random()
        more = rng.choices(range(3), k=rng.randint(0, 9))
        if not machine.running or (chance < 0.15 and len(machine.running) < 3):
            machine.acquire(rng.choice(spaces), pick, other, more, rng.randrange(8), other)
        elif chance < 0.75:
            machine.step(pick, more, STEP, other % 2, other)
        elif chance < 0.93:
            machine.release(pick)
        elif chance < 0.96:
            machine.follow(pick, other)
        elif chance < 0.98:
            machine.pin_or_unpin("a", rng.choice(spaces), pick, other % 12)
        elif cache.tree.by_hash:
            machine.clear_a_part(pick, whole=False)
        assert audit(cache) == []
        machine.pinned_prefixes_stay()
        machine.events_tell_what_is_cached()
    machine.pages_hold_their_prefixes()
    assert cache.evicted_blocks >= 10


def test_a_lost_copy_is_caught(monkeypatch):
    monkeypatch.setattr(PrefixCache, "take_copies", lambda self: [])
    with pytest.raises((AssertionError, KeyError)):
        quick = settings(SETTINGS, phases=["generate"], report_multiple_bugs=False)
        run_state_machine_as_test(Machine, settings=quick)
