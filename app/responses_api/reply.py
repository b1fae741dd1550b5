"""A response and its events, from a chat completion or its chunks."""

import itertools
import json
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing

import orjson

from kvlens.app.answers import Json
from kvlens.app.errors import ApiError
from kvlens.app.responses_api.items import FunctionCall, Message, OutputItem, Reasoning
from kvlens.app.responses_api.schemas import ResponsesBody
from kvlens.app.responses_api.to_chat import given
from kvlens.app.schemas import ChatBody
from kvlens.app.service import Call


class Reply:
    def __init__(self, call: Call, body: ResponsesBody, chat: ChatBody) -> None:
        choice = body.tool_choice
        tools = [{"parameters": None, "strict": False, **given(tool)} for tool in body.tools]
        self._head = {
            "id": call.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": call.service.name,
            "system_fingerprint": call.service.engine.info.fingerprint,
            "instructions": body.instructions,
            "max_output_tokens": chat.output_tokens,
            "temperature": chat.temperature,
            "top_p": chat.top_p,
            "top_logprobs": body.top_logprobs,
            "tools": _echoed(tools, "tools"),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "parallel_tool_calls": chat.parallel_tool_calls,
            "text": {"format": _echoed(_named(given(body.text.format)), "text.format")},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "metadata": body.metadata,
            "prompt_cache_key": chat.prompt_cache_key,
            "previous_response_id": None,
            "background": False,
            "store": False,
            "truncation": "disabled",
        }
        self._cache_write = chat.cache_write
        self._items: list[OutputItem] = []  # only the last is open
        self._logprobs: list[Json] = []
        self._usage: Json | None = None
        self._status = "in_progress"
        self._numbers = itertools.count()

    def whole(self, completion: Json) -> Json:
        list(self._read(completion))
        return self._response()

    async def events(
        self, chunks: AsyncGenerator[list[Json], None]
    ) -> AsyncGenerator[list[Json], None]:
        async with aclosing(chunks):
            yield self._numbered([self._event("created"), self._event("in_progress")])
            try:
                async for batch in chunks:
                    if events := self._numbered(e for chunk in batch for e in self._read(chunk)):
                        yield events
            except ApiError as error:
                yield self._numbered(self._fail(error.body["error"]))
            else:
                yield self._numbered([self._event(self._status)])

    def _read(self, chunk: Json) -> Iterator[Json]:
        """A whole completion reads like a chunk that holds everything."""
        if chunk.get("usage"):
            self._usage = _usage(chunk["usage"], self._cache_write)
        for choice in chunk["choices"]:
            delta = choice.get("delta") or choice.get("message") or {}
            self._logprobs += choice["logprobs"]["content"] if choice["logprobs"] else ()
            yield from self._add(delta)
            if choice["finish_reason"]:
                yield from self._finish(choice["finish_reason"])

    def _add(self, delta: Json) -> Iterator[Json]:
        calls = delta.get("tool_calls", [])
        if calls and "id" not in calls[0]:  # the rest of the open call, which any text follows
            yield from self._add_arguments(calls[0])
            calls = calls[1:]
        if delta.get("reasoning"):
            if not self._is_open(Reasoning):
                yield from self._open(Reasoning(len(self._items)))
            yield self._items[-1].add(delta["reasoning"])
        if delta.get("content"):
            if not self._is_open(Message):
                yield from self._open(Message(len(self._items), self._logprobs))
            yield self._items[-1].add(delta["content"])
        for call in calls:
            name = call["function"]["name"]
            yield from self._open(FunctionCall(len(self._items), call["id"], name))
            yield from self._add_arguments(call)

    def _add_arguments(self, call: Json) -> Iterator[Json]:
        if arguments := call["function"]["arguments"]:
            yield self._items[-1].add(arguments)

    def _is_open(self, kind: type[OutputItem]) -> bool:
        return bool(self._items) and isinstance(self._items[-1], kind)

    def _open(self, item: OutputItem) -> list[Json]:
        events = self._close("completed")
        self._items.append(item)
        return events + item.open()

    def _close(self, status: str) -> list[Json]:
        is_open = self._items and self._items[-1].status == "in_progress"
        return self._items[-1].close(status) if is_open else []

    def _finish(self, reason: str) -> Iterator[Json]:
        self._status = "incomplete" if reason == "length" else "completed"
        if self._status == "completed" and all(isinstance(i, Reasoning) for i in self._items):
            # An agent's loop would take a reply with no message for one that has more to come.
            yield from self._open(Message(len(self._items), self._logprobs))
        yield from self._close(self._status)

    def _fail(self, error: Json) -> Iterator[Json]:
        self._status = "failed"
        yield from self._close("incomplete")
        flat = {name: error[name] for name in ("code", "message", "param")}
        yield {"type": "error", **flat, "error": error}  # the openai client raises on `error`
        failed = self._event("failed")
        failed["response"]["error"] = {"code": "server_error", "message": error["message"]}
        yield failed

    def _event(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response()}

    def _numbered(self, events: Iterable[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _response(self) -> Json:
        cut_short = self._status == "incomplete"
        return self._head | {
            "status": self._status,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "error": None,
            "output": [item.json() for item in self._items],
            "usage": self._usage,
        }


def _echoed(value: object, param: str) -> orjson.Fragment:
    """A schema may hold what orjson cannot write, such as an integer of over 64 bits."""
    try:
        return orjson.Fragment(json.dumps(value, allow_nan=False))
    except ValueError:
        raise ApiError(f"{param} has a number that is not finite.", param) from None


def _named(form: Json) -> Json:
    """A response's schema must have a name, though a request's need not."""
    return {"name": "response", **form} if form["type"] == "json_schema" else form


def _usage(chat: Json, cache_write: bool) -> Json:
    prompt, cached = chat["prompt_tokens"], chat["prompt_tokens_details"]["cached_tokens"]
    written = prompt - cached if cache_write else 0
    reasoning = chat.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "output_tokens": chat["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": chat["total_tokens"],
    }
