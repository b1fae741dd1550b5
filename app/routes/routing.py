"""What a router asks of its workers, in the forms that `vllm-router` reads."""

import asyncio

import msgspec
from fastapi import APIRouter, Request, Response

import kvlens
from kvlens.app.answers import Json, json_response
from kvlens.app.responses_api.schemas import ResponsesBody
from kvlens.app.responses_api.to_chat import NAMES, chat_body
from kvlens.app.schemas import ChatBody, CompletionBody, PromptBody
from kvlens.app.service import Call
from kvlens.app.translation import renaming

router = APIRouter(tags=["Routing"])


@router.post("/v1/completions/render")
async def render_completion(body: CompletionBody, http: Request) -> Response:
    """The tokens that this request would run: a list, with an entry for each prompt."""
    return json_response(await _render(body, http))


@router.post("/v1/chat/completions/render")
async def render_chat_completion(body: ChatBody, http: Request) -> Response:
    """The tokens that this request would run, after the chat template."""
    (rendered,) = await _render(body, http)
    return json_response(rendered)


@router.post("/v1/responses/render")
async def render_response(body: ResponsesBody, http: Request) -> Response:
    """The tokens that this request would run, after the chat template."""
    with renaming(NAMES):
        (rendered,) = await _render(await asyncio.to_thread(chat_body, body), http)
    return json_response(rendered)


async def _render(body: PromptBody, http: Request) -> list[Json]:
    call = Call(http, body)
    shared = {"model": call.service.name, "cache_salt": call.namespace.salt}
    prompts = await call.service.prompter.prompts(body)
    return [{"token_ids": prompt.tokens, **shared} for prompt in prompts]


@router.get("/get_server_info")
@router.get("/get_model_info")
async def server_info(http: Request) -> Response:
    """What replicas must have in common for a router to compare their caches."""
    service = Call(http).service
    return json_response(
        {
            "model_id": service.name,
            "kv_block_size": service.config.block_size,  # the router refuses `block_size` beside it
            "max_model_len": service.engine.info.max_tokens,
            "system_fingerprint": service.engine.info.fingerprint,
            "version": kvlens.__version__,
        }
    )


@router.get("/kv_event_sources")
async def kv_event_sources(http: Request) -> Response:
    """Where KV events are published, under the rank "0". Empty if they are off."""
    if (publisher := Call(http).service.publisher) is None:
        return json_response({})
    wire = {"encoding": "msgpack", "schema_version": 1}  # without these, the router passes it over
    return json_response({"0": msgspec.structs.asdict(publisher.config) | wire})


@router.get("/get_load")
async def get_load(http: Request) -> Response:
    """Sequences that are running or waiting."""
    counters = Call(http).service.engine.counters
    return json_response({"load": counters.running + counters.waiting})
