"""Listings, the folded tree and the map, against brute force over a random cache."""

import itertools
import random
from collections import Counter

import pytest

from kvlens.cache import overview
from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import TokenGroup
from kvlens.cache.hashing import Namespace
from kvlens.cache.listing import Selection, describe, list_blocks
from kvlens.cache.overview import fold_tree, map_pool
from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.views import STATE_NAMES

OWN, OTHER = Namespace("a"), Namespace("a", "salt")
BLOCKS = 200


@pytest.fixture(scope="module", params=range(3))
def cache(request):
    """After evictions, with a pin and a running sequence."""
    cache = PrefixCache(Geometry(16, (TokenGroup("kv", 1),), BLOCKS))
    rng, known = random.Random(request.param), [[]]
    for step in range(150):
        base = rng.choice(known[-20:])[: rng.randrange(100)]
        known.append(tokens := base + rng.choices(range(3), k=rng.randrange(1, 90)))
        lease = cache.acquire(rng.choice([OWN, OWN, OTHER]) if step < 148 else OWN, tokens)
        cache.advance(lease, tokens, len(tokens))
        if step < 149:
            cache.release(lease, tokens)
    cache.pin("pin", OWN, known[-2][:20])
    assert cache.evicted_blocks
    return cache


def own_blocks(cache):
    """In the order of their creation."""
    return [block for block in cache.tree.by_hash.values() if block.namespace == OWN]


def paged(cache, limit, **selection):
    page = list_blocks(cache, OWN, Selection(limit, **selection))
    listed = page.data
    while page.has_more:
        page = list_blocks(
            cache, OWN, Selection(limit, bytes.fromhex(listed[-1].hash), **selection)
        )
        assert 0 < len(page.data) <= limit
        listed += page.data
    return listed


@pytest.mark.parametrize("sort", ["created", "hits", "depth"])
def test_filters_orders_and_pages(cache, sort):
    views = [describe(cache, block) for block in own_blocks(cache)]
    parent = max(views, key=lambda view: view.child_count).hash
    filters = [
        ({}, lambda view: True),
        ({"state": "cached"}, lambda view: not view.ref_count),
        ({"state": "pinned"}, lambda view: cache.tree.by_hash[bytes.fromhex(view.hash)].pins),
        ({"partial": True}, lambda view: len(view.token_ids) < 16),
        ({"partial": False, "min_hits": 2}, lambda v: len(v.token_ids) == 16 and v.hits >= 2),
        ({"min_depth": 2, "max_depth": 3}, lambda view: view.depth in (2, 3)),
        ({"max_depth": 0}, lambda view: view.parent_hash is None),
        ({"parent": bytes.fromhex(parent)}, lambda view: view.parent_hash == parent),
    ]
    ordered = sorted(views, key=lambda view: getattr(view, sort, 0))  # ties stay as created
    for (selection, wanted), limit in itertools.product(filters, (1, 7, 1000)):
        expected = list(filter(wanted, ordered))
        assert expected
        assert paged(cache, limit, sort=sort, **selection) == expected
        assert paged(cache, limit, sort=sort, order="desc", **selection) == expected[::-1]


def test_the_least_recently_used_is_the_next_to_be_evicted(cache):
    expected = [block.hash.hex() for block in cache.lru.entries if block.namespace == OWN]
    assert [view.hash for view in paged(cache, 9, sort="last_used", state="cached")] == expected


def runs(cache):
    """Each unbranched run of blocks, by the hash of its last."""
    found = {}
    for first in own_blocks(cache):
        if first.depth == 0 or len(first.parent.children) > 1:
            run = [first]
            while len(run[-1].children) == 1:
                run += run[-1].children
            found[run[-1].hash.hex()] = run
    return found


def test_the_whole_tree_has_each_block_in_one_node(cache):
    tree, expected, seen = fold_tree(cache, OWN, None, 500, 100, 0), runs(cache), {None}
    assert not tree.has_more
    assert sorted(node.hash for node in tree.data) == sorted(expected)
    for node in tree.data:
        run = expected[node.hash]
        tokens = [token for block in run for token in block.tokens]
        assert (node.blocks, node.tokens) == (len(run), len(tokens))
        assert (node.first_hash, node.child_count) == (run[0].hash.hex(), len(run[-1].children))
        assert node.position == len(run[-1].prefix()) - len(tokens)
        assert (node.head_token_ids, node.tail_token_ids) == (tokens[:32], tokens[32:][-16:])
        assert node.parent_hash in seen
        seen.add(node.hash)
    for parent in seen:
        hits = [node.hits for node in tree.data if node.parent_hash == parent]
        assert hits == sorted(hits, reverse=True)


@pytest.mark.parametrize(("limit", "breadth"), [(1, 1), (5, 2), (500, 1)])
def test_expanding_a_bounded_tree_reaches_every_node_once(cache, limit, breadth):
    found, pending = [], [(None, 0)]
    for root, skip in pending:
        tree = fold_tree(cache, OWN, root and bytes.fromhex(root), limit, breadth, skip)
        listed = Counter(node.parent_hash for node in tree.data)
        assert 0 < len(tree.data) <= limit and max(listed.values()) <= breadth
        listed[root] += skip
        counts = {root: tree.child_count} | {node.hash: node.child_count for node in tree.data}
        more = [(parent, listed[parent]) for parent in counts if listed[parent] < counts[parent]]
        assert tree.has_more == bool(more)
        found += [node.hash for node in tree.data]
        pending += more
    assert sorted(found) == sorted(runs(cache))


def test_the_work_on_one_tree_is_bounded(cache, monkeypatch):
    monkeypatch.setattr(overview, "VISITED_BLOCKS", 10)
    tree = fold_tree(cache, OWN, None, 500, 100, 0)
    assert tree.has_more and sum(node.blocks for node in tree.data[:-1]) < 10


@pytest.mark.parametrize("cells", [1, 7, 64, 4096])
@pytest.mark.parametrize("whole", [False, True])
def test_the_map(cache, cells, whole):
    picture, own = map_pool(cache, OWN, cells, whole), {block.page for block in own_blocks(cache)}
    pages, size = range(BLOCKS) if whole else sorted(own), picture.blocks_per_cell
    assert len(picture.hash) == -(-len(pages) // size) <= cells
    for at, digest in enumerate(picture.hash):
        cell = pages[at * size : (at + 1) * size]
        states = Counter(STATE_NAMES[cache.tree.columns.state[page]] for page in cell)
        assert all(getattr(picture, state)[at] == states[state] for state in STATE_NAMES)
        views = {p: describe(cache, cache.tree.by_page[p]) for p in cell if p in cache.tree.by_page}
        for field in ("hits", "last_used_at"):
            assert getattr(picture, field)[at] == max(
                [0, *(getattr(v, field) for v in views.values())]
            )
        best = max(
            (views[page] for page in cell if page in own), key=lambda v: v.hits, default=None
        )
        assert digest == (best and best.hash)


def test_an_empty_namespace(cache):
    nobody = Namespace("b")
    assert list_blocks(cache, nobody, Selection()).data == []
    assert fold_tree(cache, nobody, None, 5, 5, 0) == overview.FoldedTree([], 0, False)
    assert map_pool(cache, nobody, 8, whole=False).hash == []
    assert set(map_pool(cache, nobody, 8, whole=True).hash) == {None}
