"""Answers the server's queries, between steps.

One that must wait for a lower tier is answered with a ticket, which the server brings back until
the real answer is there. So it holds up neither a step nor the answers behind it.
"""

import itertools
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, assert_never

from kvlens.cache import listing, overview, views
from kvlens.cache.audit import audit
from kvlens.cache.hashing import Namespace
from kvlens.engine import messages

if TYPE_CHECKING:
    from kvlens.engine.engine import Engine

DELETION_SECONDS = 10.0  # after which the caller is told that a tier is still at it


class Answerer:
    def __init__(self, engine: "Engine") -> None:
        self._engine, self._tickets = engine, itertools.count()
        self._waiting: dict[int, Generator[None, None, Any]] = {}  # each yields until it can return

    def answer(self, query: messages.Query) -> Any:
        engine, cache, tiers = self._engine, self._engine.cache, self._engine.tiers
        origins = tiers.origins if tiers else {}
        match query:
            case messages.GetUsage(namespace):
                return views.usage(cache, namespace)
            case messages.ListBlocks(namespace, selection):
                page = listing.list_blocks(cache, namespace, selection)
                for view in page.data if page else ():
                    view.loaded_from = origins.get(bytes.fromhex(view.hash))
                return page
            case messages.FindBlock(namespace, digest, children):
                found = listing.find_block(cache, namespace, digest, children)
                for view in [found.block, *found.children] if found else ():
                    view.loaded_from = origins.get(bytes.fromhex(view.hash))
                return found
            case messages.FoldTree(namespace, root, limit, breadth, skip):
                return overview.fold_tree(cache, namespace, root, limit, breadth, skip)
            case messages.MapPool(namespace, cells, whole):
                return overview.map_pool(cache, namespace, cells, whole)
            case messages.LookUp():
                return self._try(next(self._tickets), self._look_up(query))
            case messages.ListPins():
                return {name: lease.served for name, lease in cache.pins.items()}
            case messages.Ping():
                return None
            case messages.Audit():
                return audit(cache)
            case messages.Clear(space, top_hash):
                return self._try(next(self._tickets), self._clear(space, top_hash))
            case messages.Collect(ticket):
                return self._try(ticket, self._waiting.pop(ticket))
            case messages.Flush():
                return engine.flush()
            case _:
                assert_never(query)

    def _try(self, ticket: int, work: Generator[None, None, Any]) -> Any:
        try:
            next(work)
        except StopIteration as stop:
            return stop.value
        self._waiting[ticket] = work
        return ticket

    def _look_up(self, query: messages.LookUp) -> Generator[None, None, views.Lookup]:
        engine, namespace, tokens = self._engine, query.namespace, query.tokens
        cached = engine.runner.cached_layers.issuperset(query.hidden.layers)
        limit, stored = None if cached else query.hidden.first_position(len(tokens)), None
        if engine.tiers:
            while not (search := engine.tiers.search(namespace, tokens, limit, query.goes_on)):
                yield
            while search.future:
                yield
            stored = search.stored
        return views.lookup(engine.cache, namespace, tokens, limit, query.goes_on, stored)

    def _clear(
        self, namespace: Namespace | None, top_hash: bytes | None
    ) -> Generator[None, None, messages.Cleared | None]:
        """None if there is no such block."""
        engine, tree = self._engine, self._engine.cache.tree
        top = tree.find(namespace, top_hash) if namespace and top_hash else None
        deletions = engine.tiers.delete(namespace, top_hash, top) if engine.tiers else {}
        prefix, here = top.prefix() if top else [], top or not top_hash
        count = engine.clear_pool(namespace, top) if here else 0
        deadline = time.monotonic() + DELETION_SECONDS
        while time.monotonic() < deadline and any(d.under_way for d in deletions.values()):
            yield
        pending = [tier for tier, deletion in deletions.items() if not deletion.made]
        for deletion in deletions.values():
            count, prefix = max(count, deletion.blocks), prefix or deletion.tokens
        if not (here or count or pending):
            return None
        if namespace and prefix:  # a sibling may start alike
            prefix = prefix[: tree.longest_prefix(namespace, prefix)[1] + 1]
        return messages.Cleared(count, prefix, pending)
