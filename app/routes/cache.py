"""The cache as a whole: its totals, a dry run, its events, and its audit."""

from dataclasses import dataclass

import numpy as np
from fastapi import APIRouter, Request, Response

from kvlens.app.answers import EventStream, json_response
from kvlens.app.insight.totals import Totals
from kvlens.app.routes.hidden_states import hidden_query, named_layers
from kvlens.app.routes.parameters import CACHE_ROUTER
from kvlens.app.schemas import LookupBody
from kvlens.app.service import Call
from kvlens.app.tickets import ask_tiers
from kvlens.cache.events import Event
from kvlens.cache.shapes import Shape
from kvlens.cache.views import BlockCounts, ByteCounts, GroupUsage, Holdings, Lookup, Usage
from kvlens.engine import messages
from kvlens.engine.tiers.status import TierStatus

router = APIRouter(**CACHE_ROUTER)


@dataclass
class TierUsage(Shape):
    name: str
    """`device` is the pool. The lower tiers are `host`, `disk` and `remote`."""
    hit_tokens: int
    hit_rate: float
    """Its share of all queried tokens."""
    blocks: BlockCounts | None = None
    """For an admin, of the pool; as is `bytes`."""
    bytes: ByteCounts | None = None
    status: TierStatus | None = None
    """For an admin, of a lower tier."""


@dataclass
class Share(Holdings, Totals):
    """One namespace's or tenant's traffic, and what it has in the cache."""

    tenant: str | None = None
    salts: int | None = None
    """How many salts a tenant has used lately. Null for one namespace."""


@dataclass(kw_only=True)
class CacheStats(Totals):
    """An admin gets the whole server's totals. Others get their own, and null for the pool's."""

    hit_rate: float
    time_saved_seconds: float
    """`hit_tokens` at the fastest rate at which this server has computed tokens. That makes it a
    lower bound, except that time spent loading from lower tiers is not subtracted."""
    block_size: int
    admin: bool
    own: Share
    """The caller's tenant, under the salt given."""
    tiers: list[TierUsage]
    blocks: BlockCounts | None = None
    bytes: ByteCounts | None = None
    groups: list[GroupUsage] | None = None
    evictions: int | None = None
    """Blocks that were evicted."""
    copies: int | None = None
    """Partly shared blocks that were copied on write."""
    tenants: list[Share] | None = None


@dataclass
class Audit(Shape):
    ok: bool
    problems: list[str]


@router.get("/v1/cache", response_model=CacheStats)
async def get_cache(http: Request) -> Response:
    """The hit rate since the server started, and the pool's blocks and bytes."""
    call = Call(http)
    engine, ledger, admin = call.service.engine, call.service.traffic.ledger, call.caller.admin
    usage: Usage = await engine.ask(messages.GetUsage(call.namespace), Usage)
    own = ledger.of(call.namespace)
    totals = ledger.server if admin else own
    stats = CacheStats(
        **vars(totals),
        hit_rate=totals.hit_tokens / max(totals.queried_tokens, 1),
        time_saved_seconds=totals.hit_tokens * engine.counters.token_seconds,
        block_size=call.service.config.block_size,
        admin=admin,
        own=Share(**vars(own), **vars(usage.own), tenant=call.caller.tenant),
        tiers=[],
    )
    if admin:
        stats.blocks, stats.bytes, stats.groups = usage.blocks, usage.bytes, usage.groups
        stats.evictions, stats.copies, held = usage.evictions, usage.copies, dict(usage.by_tenant)
        stats.tenants = []
        for name in dict.fromkeys([*ledger.tenants, *held]):
            account, holdings = ledger.tenants[name], held.get(name, Holdings())
            share = Share(**vars(account.everything), **vars(holdings), tenant=name)
            share.salts = len(account.by_salt)
            stats.tenants.append(share)
    queried, resident = max(totals.queried_tokens, 1), totals.resident_tokens
    stats.tiers.append(TierUsage("device", resident, resident / queried, stats.blocks, stats.bytes))
    for tier in engine.counters.tiers:
        hits = totals.loaded_tokens.get(tier.name, 0)
        stats.tiers.append(
            TierUsage(tier.name, hits, hits / queried, status=tier if admin else None)
        )
    return json_response(stats)


@router.post("/v1/cache/lookup", response_model=Lookup)
async def look_up(body: LookupBody, http: Request) -> Response:
    """What a completion, chat or hidden-states request would hit, and why. Changes nothing."""
    call = Call(http, body)
    service, tokens = call.service, await call.one_prompt(body)
    hidden = hidden_query(body, named_layers(body, service.engine.info.layers), len(tokens))
    query = messages.LookUp(call.namespace, tokens, hidden, body.goes_on)
    found: Lookup = await ask_tiers(service.engine, query, Lookup)
    if found.miss:
        prompt = np.array(tokens, np.int32)
        found.miss = service.traffic.explain(
            call.namespace, prompt, body.messages or (), found.miss, body.tools
        )
    size = service.config.block_size
    texts = service.vocabulary.texts(tokens[at : at + size] for at in range(0, len(tokens), size))
    for block, text in zip(found.blocks, texts, strict=True):
        block.text = text
    (cached_text,) = service.vocabulary.texts(
        [tokens[: found.cached_tokens + found.loadable_tokens]]
    )
    found.cached_text_length = len(cached_text)
    return json_response(found)


@router.get(
    "/v1/cache/events",
    response_class=Response,
    response_model=Event,
    responses={
        200: {"content": {"text/event-stream": {"schema": {"$ref": "#/components/schemas/Event"}}}}
    },
)
async def watch_events(http: Request) -> Response:
    """Server-sent events, in JSON, as the caller's blocks are stored, hit and evicted.

    A comment comes first, once the stream is live, and again every 15 idle seconds.
    """
    call = Call(http)
    call.service.feed.check_room(call.namespace)
    return EventStream(call.service.feed.watch(call.namespace))


@router.get("/v1/cache/audit", response_model=Audit)
async def audit(http: Request) -> Response:
    """For an admin: recompute the pool's invariants. Generation pauses meanwhile."""
    problems = await Call(http, admin=True).service.engine.ask(messages.Audit(), list[str])
    return json_response(Audit(not problems, problems))
