import hashlib

import cbor2
import pytest

from kvlens.cache import views
from kvlens.cache.audit import audit
from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import StateGroup, TokenGroup, WindowGroup
from kvlens.cache.hashing import Namespace
from kvlens.cache.listing import Selection, list_blocks
from kvlens.cache.misses import explain
from kvlens.cache.prefix_cache import PrefixCache, Reuse

KV, RECURRENT = TokenGroup("kv", 100, 2), StateGroup("recurrent", 250, 5)
WINDOW = WindowGroup("window_20", 50, 1, 20)
PUBLIC = Namespace()


def make(blocks=64, reuse=Reuse.TOKENS, others=(), step=4096):
    return PrefixCache(Geometry(16, (KV, *others), blocks, blocks * KV.frames, step), reuse)


def compute(cache, tokens, namespace=PUBLIC, marks=(), watch=None, **options):
    """Run a sequence to its end, with checkpoints at `marks`. Returns its hit."""
    lease = cache.acquire(namespace, tokens, **options)
    hit = lease.computed
    for length in marks:
        cache.mark(lease, length)
    while (start := lease.computed) < len(tokens):
        end = min(start + cache.geometry.lead_tokens, len(tokens))
        assert cache.reserve(lease, len(tokens))
        cache.transitions(lease, start, [end, *cache.checkpoints(lease, start, end - 1)])
        if watch:
            watch()
        cache.advance(lease, tokens, end)
    cache.release(lease, tokens)
    assert audit(cache) == []
    return hit


def forget(cache, group, tokens):
    """Evict the page that ends with these tokens."""
    (page,) = (
        e
        for e in cache.lru.entries
        if (getattr(e, "group", 0), e.tokens[-1]) == (group, tokens[-1])
    )
    cache.shelf.remove(page)


def hashes(cache, namespace=PUBLIC):
    return [block.hash for block in list_blocks(cache, namespace, Selection()).data]


def test_the_first_hash_is_vllms():
    cache = make()
    compute(cache, list(range(16)))
    assert hashes(cache) == ["dc918a88b139e5afe60b88eda27508d4aee16c10fdc354791efea06206ac0749"]


def test_hashes_chain_and_only_the_first_names_the_namespace():
    def digest(value):
        return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()

    cache, namespace, tokens = make(), Namespace("acme", "pepper"), list(range(20))
    compute(cache, tokens, namespace)
    extra = [["cache_salt", "pepper"], ["tenant", "acme"]]
    first = digest([digest("vllm-none-hash"), tokens[:16], extra])
    assert hashes(cache, namespace) == [first.hex(), digest([first, tokens[16:], None]).hex()]


@pytest.mark.parametrize(
    ("reuse", "hit"), [(Reuse.TOKENS, 150), (Reuse.WHOLE_BLOCKS, 144), (Reuse.NONE, 0)]
)
def test_a_hit_runs_to_the_token(reuse, hit):
    cache = make(100, reuse)
    compute(cache, [1] * 150 + [2] * 400)
    assert compute(cache, [1] * 150 + [3] * 400) == hit


def test_namespaces_share_nothing():
    cache, tokens, salted = make(), [5] * 40, Namespace(salt="a")
    compute(cache, tokens, salted)
    for other in (PUBLIC, Namespace(salt="b"), Namespace("tenant", "a")):
        assert cache.match(other, tokens).served == 0
        assert (
            list_blocks(cache, other, Selection(9, bytes.fromhex(hashes(cache, salted)[0]))) is None
        )
    assert compute(cache, tokens, salted) == 40


def test_eviction_takes_the_least_recent_sequence_from_its_end():
    cache, a, b = make(4), [1] * 32, [2] * 32
    compute(cache, a)
    compute(cache, b)
    compute(cache, a)
    compute(cache, [3] * 16)
    assert [cache.match(PUBLIC, tokens).served for tokens in (a, b)] == [32, 16]


def test_a_partial_hit_fits_a_pool_with_no_spare_block():
    cache = make(2)
    compute(cache, [1] * 32)
    assert compute(cache, [1] * 20 + [2] * 12) == 20


def test_a_reader_leaves_nothing():
    cache = make()
    compute(cache, [1] * 20)
    before = hashes(cache)
    assert compute(cache, [1] * 60, publishes=False) == 20
    assert hashes(cache) == before


def test_the_hit_is_the_longest_length_at_which_every_group_resumes():
    cache, tokens = make(others=(WINDOW, RECURRENT)), list(range(200))
    compute(cache, tokens, marks=(21, 80, 150))
    forget(cache, "recurrent", tokens[:80])
    forget(cache, "window_20", tokens[:144])
    lengths = {n: cache.match(PUBLIC, [*tokens[:n], -1])[1:3] for n in (20, 21, 100, 199, 200)}
    assert lengths == {
        20: (20, 0),
        21: (21, 21),
        100: (100, 21),
        199: (199, 21),  # neither group's own best, 199 or 150
        200: (200, 200),
    }
    for length, group in ((100, "recurrent"), (160, "window_20")):
        miss = explain(cache, PUBLIC, tokens[:length])
        assert (miss.reason, miss.group) == ("no_checkpoint", group)
        assert (miss.position, miss.recoverable_tokens) == (21, length - 21)


def test_a_checkpoint_serves_every_block_that_starts_with_its_tokens():
    cache, document = make(others=(WINDOW, RECURRENT)), [1] * 69
    compute(cache, [*document, 2] + [9] * 60)
    compute(cache, [*document, 7] + [9] * 60, marks=[69])
    for question in (0, 2, 5, 8):
        assert cache.match(PUBLIC, [*document, question, 3]).resumable == 69


def test_a_long_sequence_costs_its_window():
    cache, held = make(400, others=(WINDOW,), step=32), []

    def watch():
        held.append(views.usage(cache, PUBLIC).groups[1].in_use_pages)

    compute(cache, list(range(4000)), watch=watch)
    assert max(held) == 4
    assert cache.pool.used_pages["window_20"] == 2 * (4000 // 256 + 1)
    assert cache.match(PUBLIC, list(range(1000))).resumable == 768


def test_states_and_blocks_draw_on_one_budget():
    cache = make(12, others=(RECURRENT,))
    compute(cache, [1] * 112)
    compute(cache, [2] * 80)  # it takes the other's state, and three of its blocks
    assert cache.match(PUBLIC, [1] * 112)[1:3] == (64, 0)
    assert views.usage(cache, PUBLIC).bytes.free == 50
    assert cache.geometry.max_tokens == 112


def test_deleting_a_block_deletes_the_checkpoints_inside_it():
    cache = make(others=(WINDOW, RECURRENT))
    compute(cache, [1] * 16 + [2] * 5)
    compute(cache, [1] * 16 + [3] * 5)
    cache.clear(PUBLIC, cache.match(PUBLIC, [1] * 16 + [2]).path[-1])
    assert cache.pool.used_pages == {"recurrent": 1, "window_20": 2}
    cache.clear()
    assert cache.pool.free_frames == cache.geometry.total_frames


def test_misses_name_their_cause():
    def miss(cache, tokens, limit=None):
        found = explain(cache, PUBLIC, tokens, limit)
        return found and (found.reason, found.position, found.recoverable_tokens)

    cache, tokens = make(4), list(range(56))
    assert miss(cache, tokens) == ("new", 0, 0)
    compute(cache, tokens)
    assert miss(cache, tokens) is None
    assert miss(cache, [*tokens, 7]) == ("new", 56, 0)
    assert miss(cache, tokens, limit=0) == ("layer_not_cached", 0, 56)
    compute(cache, [99] * 32)
    assert miss(cache, [*tokens, 7]) == ("evicted", 32, 24)
    cache.clear()
    assert miss(cache, [99] * 40) == ("cleared", 0, 32)

    for reuse, expected in (
        (Reuse.WHOLE_BLOCKS, ("partial_block", 16, 4)),
        (Reuse.NONE, ("disabled", 0, 0)),
    ):
        cache = make(reuse=reuse)
        compute(cache, tokens)
        assert miss(cache, tokens[:20]) == expected

    cache = make(reuse=Reuse.WHOLE_BLOCKS)
    compute(cache, tokens[:20])
    assert miss(cache, tokens[:20]) == ("partial_block", 16, 4)


def test_listing_pages_through_a_branching_tree():
    cache = make()
    for branch in range(5):
        compute(cache, [1] * 16 + [branch] * 20)
    listed, after, more = [], None, True
    while more:
        page = list_blocks(cache, PUBLIC, Selection(3, after))
        listed += page.data
        after, more = bytes.fromhex(page.data[-1].hash), page.has_more
    assert [block.depth for block in listed] == [0] + [1, 2] * 5
    assert len({block.hash for block in listed}) == 11


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda cache, block: setattr(block, "ref_count", 1), "reference count"),
        (lambda cache, block: setattr(block, "tokens", (9,) * 16), "hash"),
        (lambda cache, block: cache.pool.free([block.page]), "two owners"),
        (lambda cache, block: cache.lru.entries.move_to_end(block, last=False), "before its child"),
        (lambda cache, block: cache.pool.new_page("window", 1), "frame is lost"),
    ],
)
def test_the_audit_finds_damage(damage, problem):
    cache = make()
    compute(cache, [1] * 40)
    damage(cache, cache.tree.roots[PUBLIC].children[0])
    assert any(problem in found for found in audit(cache))
