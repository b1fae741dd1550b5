"""The caller's blocks: as a list, a tree or a map; and deleting them."""

import asyncio
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Query, Request, Response

from kvlens.app import limits
from kvlens.app.answers import json_response
from kvlens.app.errors import ApiError
from kvlens.app.insight.request_views import RequestView, summary
from kvlens.app.routes.parameters import CACHE_ROUTER, HASH, HashInPath, optional_bytes
from kvlens.app.schemas import SaltBody
from kvlens.app.service import Call
from kvlens.app.tickets import ask_tiers
from kvlens.cache.hashing import Namespace
from kvlens.cache.listing import BlockPage, BlockView, Found, Order, Selection, Sort
from kvlens.cache.overview import FoldedTree, PoolMap
from kvlens.cache.shapes import Shape
from kvlens.engine import messages

router = APIRouter(**CACHE_ROUTER)
CHILDREN, REQUESTS, CONTEXT_TOKENS = 50, 20, 48
GONE = "is not the hash of a block of yours. It may have been evicted."
Count = Annotated[int, Query(ge=0, lt=2**31)]


@dataclass(kw_only=True)
class BlockDetail(BlockView):
    text_before: str
    """A little of what leads up to it."""
    children: list[BlockView]
    """The 50 most hit. `/v1/cache/blocks?parent=` lists all."""
    requests: list[RequestView]
    """The latest 20 that computed it or hit all of it."""


@dataclass
class Deleted(Shape):
    deleted_blocks: int
    success: bool = True


@dataclass(kw_only=True)
class StillDeleting(Deleted):
    pending_tiers: list[str]
    """They are down or slow. This server reads none of it from them, and goes on trying."""


DELETE: dict[str, Any] = {"response_model": Deleted, "responses": {202: {"model": StillDeleting}}}


@router.get("/v1/cache/blocks", response_model=BlockPage)
async def list_blocks(
    http: Request,
    limit: Annotated[int, Query(ge=1, le=limits.LISTED)] = 100,
    after: Annotated[str | None, Query(pattern=HASH, description="The last hash seen.")] = None,
    sort: Sort = "created",
    order: Annotated[
        Order | None, Query(description="By default `desc` for `hits` and `last_used`.")
    ] = None,
    state: Literal["cached", "in_use", "pinned"] | None = None,
    partial: bool | None = None,
    min_hits: Count = 0,
    min_depth: Count = 0,
    max_depth: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    parent: Annotated[str | None, Query(pattern=HASH, description="Only its children.")] = None,
) -> Response:
    """The caller's blocks. In the default order, each comes before its children."""
    call = Call(http)
    order = order or ("desc" if sort in ("hits", "last_used") else "asc")
    filters = state, partial, min_hits, min_depth, max_depth, optional_bytes(parent)
    selection = Selection(limit, optional_bytes(after), sort, order, *filters)
    query = messages.ListBlocks(call.namespace, selection)
    page: BlockPage | None = await call.service.engine.ask(query, BlockPage | None)
    if page is None:
        names = [name for name, value in (("after", after), ("parent", parent)) if value]
        raise ApiError(f"{' or '.join(names)} {GONE}", names[0])
    _add_text(call, page.data)
    return json_response(page)


@router.get("/v1/cache/blocks/{hash}", response_model=BlockDetail)
async def get_block(hash: HashInPath, http: Request) -> Response:
    """One block, its children, and the requests that used it."""
    call = Call(http)
    traffic, vocabulary = call.service.traffic, call.service.vocabulary
    query = messages.FindBlock(call.namespace, bytes.fromhex(hash), CHILDREN)
    found: Found | None = await call.service.engine.ask(query, Found | None)
    if found is None:
        raise ApiError(f"This {GONE}", "hash", status=404)
    _add_text(call, [found.block, *found.children])
    node = traffic.trail.node_of(call.namespace, np.array(found.prefix, np.int32))
    records = islice(traffic.history.through(call.namespace, node), REQUESTS) if node else ()
    before = found.prefix[: -len(found.block.token_ids)][-CONTEXT_TOKENS:]
    return json_response(
        BlockDetail(
            **vars(found.block),
            text_before=vocabulary.text(before),
            children=found.children,
            requests=[summary(vocabulary, record) for record in records],
        )
    )


@router.get("/v1/cache/tree", response_model=FoldedTree)
async def get_tree(
    http: Request,
    root: Annotated[str | None, Query(pattern=HASH, description="Show what follows it.")] = None,
    limit: Annotated[int, Query(ge=1, le=limits.TREE_NODES, description="Nodes in all.")] = 100,
    breadth: Annotated[int, Query(ge=1, le=100, description="Children of each node.")] = 12,
    skip: Annotated[int, Query(ge=0, le=10_000, description="Children of `root` to pass.")] = 0,
) -> Response:
    """The most hit part of the caller's prefix tree, with each unbranched run as one node."""
    call = Call(http)
    query = messages.FoldTree(call.namespace, optional_bytes(root), limit, breadth, skip)
    tree: FoldedTree | None = await call.service.engine.ask(query, FoldedTree | None)
    if tree is None:
        raise ApiError(f"root {GONE}", "root", status=404)
    text = call.service.vocabulary.text
    for node in tree.data:
        node.head_text, node.tail_text = text(node.head_token_ids), text(node.tail_token_ids)
    return json_response(tree)


@router.get("/v1/cache/map", response_model=PoolMap)
async def get_map(
    http: Request, cells: Annotated[int, Query(ge=1, le=limits.MAP_CELLS)] = 1024
) -> Response:
    """The pool by state and heat, in at most `cells`. Only an admin sees others' blocks."""
    call = Call(http)
    query = messages.MapPool(call.namespace, cells, call.caller.admin)
    return json_response(await call.service.engine.ask(query, PoolMap))


@router.delete("/v1/cache/blocks/{hash}", **DELETE)
async def delete_block(hash: HashInPath, http: Request, body: SaltBody | None = None) -> Response:
    """Forget a block and all under it in every tier, with their pins. No request is harmed."""
    call = Call(http, body)
    return await _clear(call, call.namespace, bytes.fromhex(hash))


@router.delete("/v1/cache", **DELETE)
async def delete_cache(http: Request, body: SaltBody | None = None) -> Response:
    """Forget the caller's blocks in every tier, its pins, and its requests' text."""
    call = Call(http, body)
    return await _clear(call, call.namespace)


@router.post("/reset_prefix_cache", **DELETE)
async def reset_prefix_cache(http: Request) -> Response:
    """For an admin: the same for every tenant and salt."""
    return await _clear(Call(http, admin=True), None)


async def _clear(call: Call, namespace: Namespace | None, top: bytes | None = None) -> Response:
    service, query = call.service, messages.Clear(namespace, top)

    async def everywhere() -> Deleted | None:
        if (cleared := await ask_tiers(service.engine, query, messages.Cleared | None)) is None:
            return None
        service.traffic.forget(namespace, np.array(cleared.prefix, np.int32))
        await service.pins.refresh()
        if cleared.pending_tiers:
            return StillDeleting(cleared.blocks, False, pending_tiers=cleared.pending_tiers)
        return Deleted(cleared.blocks)

    # A caller that hangs up must not leave the history with text that the cache has deleted.
    if (deleted := await asyncio.shield(everywhere())) is None:
        raise ApiError(f"This {GONE}", "hash", status=404)
    return json_response(deleted, 200 if deleted.success else 202)


def _add_text(call: Call, blocks: list[BlockView]) -> None:
    for block in blocks:
        block.text = call.service.vocabulary.text(block.token_ids)
