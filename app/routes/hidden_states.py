import asyncio
import base64
from typing import Any

import ml_dtypes
import numpy as np
import orjson
import safetensors.numpy
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray

from kvlens.app.answers import Json, as_float32, as_numbers, check_hidden_size, json_response
from kvlens.app.errors import ApiError
from kvlens.app.prompts import Prompt
from kvlens.app.schemas import HiddenQueryBody, HiddenStatesBody, PromptBody
from kvlens.app.service import Call
from kvlens.engine import request as engine
from kvlens.engine.config import layer_number

router = APIRouter(tags=["Inference"])

DTYPES: dict[str, Any] = {"bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
Layers = dict[str, engine.Rows]  # under the names that the caller gave them


@router.post("/v1/hidden_states")
async def get_hidden_states(body: HiddenStatesBody, http: Request) -> Response:
    """The hidden states of each prompt, from the cache as far as it goes."""
    call = Call(http, body)
    info = call.service.engine.info
    layers = named_layers(body, info.layers)
    prompts = await call.service.prompter.prompts(body)
    rows = sum(len(body.positions or p.tokens) if body.pooling == "none" else 1 for p in prompts)
    advice = "Ask for fewer layers, positions or prompts, or use a binary encoding_format."
    values = rows * len(layers) * info.width
    check_hidden_size(values, body.encoding_format == "float", "layers", advice)

    queries = [hidden_query(body, layers, len(prompt.tokens)) for prompt in prompts]
    head, results = await collect(call, "hidden", body, prompts, queries)
    named = [{name: result[layer] for name, layer in layers.items()} for result in results]
    if body.encoding_format == "safetensors":
        content = await asyncio.to_thread(_as_safetensors, named, info.dtype, head)
        return Response(content, media_type="application/octet-stream")
    data = await asyncio.to_thread(_data, prompts, named, body.encoding_format)
    return json_response(head | {"data": data})


async def collect(
    call: Call,
    id_prefix: str,
    body: PromptBody,
    prompts: list[Prompt],
    queries: list[engine.HiddenQuery],
) -> tuple[Json, list[dict[int, engine.Rows]]]:
    """The response but for its `data`, and each prompt's rows by layer."""
    client = call.service.engine
    requests = [
        engine.Request(
            next(client.ids),
            prompt.tokens,
            engine.Stops(max_tokens=0),
            hidden=query,
            namespace=call.namespace,
            cache_write=body.cache_write,
        )
        for prompt, query in zip(prompts, queries, strict=True)
    ]
    response_id = call.name_response(id_prefix)
    results = await call.finish(requests)
    prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
    cached_tokens = sum(result.prefill.cached_tokens for result in results if result.prefill)
    head = {
        "id": response_id,
        "object": "list",
        "model": call.service.name,
        "system_fingerprint": client.info.fingerprint,
        "usage": call.usage(prompt_tokens, cached_tokens, 0),
    }
    return head, [result.hidden for result in results]


def named_layers(body: HiddenQueryBody, final: int) -> dict[str, int]:
    """Each layer's number, under the name that the caller gave it."""
    named = {}
    for layer in range(final + 1) if body.layers == "all" else body.layers:
        if (number := layer_number(layer, final)) is None:
            raise ApiError(f"layers must be from 0 to {final}, or {-final - 1} to -1.", "layers")
        named[str(layer)] = number
    return named


def hidden_query(body: HiddenQueryBody, layers: dict[str, int], length: int) -> engine.HiddenQuery:
    positions = None
    if body.positions is not None:
        if body.pooling != "none":
            raise ApiError("Give either pooling or positions.", "positions")
        if not -length <= min(body.positions) <= max(body.positions) < length:
            raise ApiError(f"positions goes outside a prompt of {length} tokens.", "positions")
        positions = tuple(position % length for position in body.positions)
    return engine.HiddenQuery(tuple(set(layers.values())), body.pooling, positions)


def encoded(values: NDArray[np.float32], encoding_format: str) -> str | orjson.Fragment:
    if encoding_format == "base64":
        return base64.b64encode(values.data).decode()
    return as_numbers(values)


def _data(prompts: list[Prompt], named: list[Layers], encoding_format: str) -> list[Json]:
    return [
        {
            "index": index,
            "token_ids": prompt.tokens,
            "hidden_states": {
                name: encoded(as_float32(rows), encoding_format) for name, rows in layers.items()
            },
        }
        for index, (prompt, layers) in enumerate(zip(prompts, named, strict=True))
    ]


def _as_safetensors(named: list[Layers], dtype: str, head: Json) -> bytes:
    tensors = {
        f"{index}.{name}": _as_array(rows).astype(DTYPES[dtype], copy=False)
        for index, layers in enumerate(named)
        for name, rows in layers.items()
    }
    metadata = {
        "prompt_tokens": str(head["usage"]["prompt_tokens"]),
        "cached_tokens": str(head["usage"]["prompt_tokens_details"]["cached_tokens"]),
    }
    return safetensors.numpy.save(tensors, metadata)


def _as_array(rows: engine.Rows) -> NDArray[Any]:
    return np.frombuffer(rows.data, DTYPES[rows.dtype]).reshape(rows.shape)
