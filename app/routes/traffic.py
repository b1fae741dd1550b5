"""Recent traffic: its requests, hit rate and misses, and what another size of cache would give."""

import time
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response

from kvlens.app import limits
from kvlens.app.answers import json_response
from kvlens.app.errors import ApiError
from kvlens.app.insight.history import MissCause, Record
from kvlens.app.insight.request_views import RequestDetail, RequestPage, detail, summary
from kvlens.app.insight.series import LONGEST_WINDOW, GroupBy, HitRates
from kvlens.app.routes.parameters import CACHE_ROUTER, Since
from kvlens.app.service import Call
from kvlens.cache.capacity import CapacityCurve
from kvlens.cache.misses import Cause, Reason
from kvlens.cache.shapes import Shape

router = APIRouter(**CACHE_ROUTER)


@dataclass
class RankedMisses(Shape):
    data: list[MissCause]
    """The most tokens lost first."""
    object: Literal["list"] = "list"


@router.get("/v1/cache/requests", response_model=RequestPage)
async def list_requests(
    http: Request,
    limit: Annotated[int, Query(ge=1, le=limits.LISTED)] = 50,
    after: Annotated[str | None, Query(description="The last `id` seen.")] = None,
    reason: Annotated[Literal[Reason, "hit"] | None, Query(description="`hit` is no miss.")] = None,
    cause: Cause | None = None,
    since: Since = 0,
    until: Annotated[float | None, Query(allow_inf_nan=False, description="Unix time.")] = None,
    prompt_cache_key: str | None = None,
) -> Response:
    """The caller's recent requests. A batch passes a filter if any of its prompts does."""
    call = Call(http)
    records = call.service.traffic.history.newest_first(call.namespace, since)
    if after is not None and not any(record.id == after for record in records):
        raise ApiError("after is not the id of a recent request of yours.", "after")

    def wanted(record: Record) -> bool:
        return (
            (until is None or record.created_at <= until)
            and prompt_cache_key in (None, record.prompt_cache_key)
            and (reason is None or any(prompt.outcome == reason for prompt in record.prompts))
            and (cause is None or any(p.miss and p.miss.cause == cause for p in record.prompts))
        )

    found = list(islice(filter(wanted, records), limit + 1))
    views = [summary(call.service.vocabulary, record) for record in found[:limit]]
    return json_response(RequestPage(views, len(found) > limit))


@router.get("/v1/cache/requests/{id:path}", response_model=RequestDetail)
async def get_request(
    id: Annotated[str, Path(description="A response's `id`, or an `X-Request-Id`.")], http: Request
) -> Response:
    """One request, with each prompt's hit and miss. Of several with one request id, the latest."""
    call = Call(http)
    if (record := call.service.traffic.history.find(call.namespace, id)) is None:
        raise ApiError("This is not the id of a recent request of yours.", "id", status=404)
    return json_response(detail(call.service.vocabulary, record))


@router.get("/v1/cache/hit-rate", response_model=HitRates)
async def get_hit_rate(
    http: Request,
    window: Annotated[
        int, Query(ge=5, le=LONGEST_WINDOW, description="Seconds, back from now.")
    ] = 1800,
    group_by: GroupBy | None = None,
) -> Response:
    """Hits over time. An admin gets the whole server's, except by `prompt_cache_key`."""
    call = Call(http)
    own = call.namespace
    everyone = call.caller.admin and group_by != "prompt_cache_key"  # a key is its tenant's text
    token_seconds = call.service.engine.counters.token_seconds
    return json_response(
        call.service.traffic.timeline.read(
            time.time(), window, None if everyone else own, group_by, token_seconds
        )
    )


@router.get("/v1/cache/misses", response_model=RankedMisses)
async def get_misses(http: Request, since: Since = 0) -> Response:
    """Why the caller's recent requests missed, ranked by tokens lost, each with an example."""
    call = Call(http)
    return json_response(RankedMisses(call.service.traffic.history.causes(call.namespace, since)))


@router.get("/v1/cache/capacity", response_model=CapacityCurve)
async def get_capacity(http: Request) -> Response:
    """For an admin: the hit rate that recent traffic would get at other sizes of cache."""
    traffic = Call(http, admin=True).service.traffic
    return json_response(traffic.capacity.curve())
