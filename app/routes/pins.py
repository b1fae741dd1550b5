"""Keeping a prompt in the cache for a while, whatever else is evicted."""

from dataclasses import dataclass

import numpy as np
from fastapi import APIRouter, Request, Response

from kvlens.app.answers import json_response
from kvlens.app.errors import ApiError
from kvlens.app.pins import Pin, PinList
from kvlens.app.routes.parameters import CACHE_ROUTER
from kvlens.app.schemas import PinBody, SaltBody
from kvlens.app.service import Call
from kvlens.cache.shapes import Shape
from kvlens.engine import request as engine

router = APIRouter(**CACHE_ROUTER)
SHOWN_TOKENS = 48


@dataclass
class DeletedPin(Shape):
    id: str
    deleted: bool = True


@router.post("/v1/cache/pins", response_model=Pin)
async def create_pin(body: PinBody, http: Request) -> Response:
    """Compute a `prompt` or `messages`, and keep it. Pinning the same tokens renews the pin."""
    call = Call(http, body)
    service, tokens = call.service, await call.one_prompt(body)
    if not service.config.enable_prefix_caching:
        raise ApiError("Nothing can be pinned with --no-enable-prefix-caching.")
    if not body.cache_write:
        raise ApiError("A pin must write to the cache.", "cache_write")
    if not service.config.partial_reuse:
        tokens = tokens[: len(tokens) - len(tokens) % service.config.block_size]
    if not tokens:
        raise ApiError("With --no-partial-reuse, a pin needs a whole block.", body.source)
    await service.pins.refresh()
    array, text = np.array(tokens, np.int32), service.vocabulary.text(tokens[:SHOWN_TOKENS])
    with service.pins.reserve(call.namespace, array, text) as entry:
        request = engine.Request(
            next(service.engine.ids),
            tokens,
            engine.Stops(0),
            namespace=call.namespace,
            pin=entry.pin.id,
        )
        await call.finish([request], tracked=False)
        await service.pins.keep(entry, body.ttl_seconds)
    service.traffic.trail.add(call.namespace, array, len(tokens))
    return json_response(entry.pin)


@router.get("/v1/cache/pins", response_model=PinList)
async def list_pins(http: Request) -> Response:
    """The caller's pins, and its quota."""
    call = Call(http)
    return json_response(await call.service.pins.listed(call.namespace))


@router.delete("/v1/cache/pins/{id}", response_model=DeletedPin)
async def delete_pin(id: str, http: Request, body: SaltBody | None = None) -> Response:
    """End a pin. Its blocks stay cached until they are evicted."""
    call = Call(http, body)
    await call.service.pins.refresh()
    call.service.pins.delete(call.namespace, id)
    return json_response(DeletedPin(id))
