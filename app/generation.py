"""What completions and chat share: engine requests from a body, and a reply from their updates."""

import asyncio
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Response

from kvlens.app import limits, logprobs
from kvlens.app.answers import (
    EventStream,
    Json,
    as_float32,
    as_numbers,
    check_hidden_size,
    json_response,
)
from kvlens.app.errors import ApiError
from kvlens.app.prompts import Prompt
from kvlens.app.schemas import GenerationBody
from kvlens.app.service import Call
from kvlens.app.structured.replies import Reply
from kvlens.engine.request import HiddenQuery, Prefill, Request, Sampling, Stops, Update

ENTRIES_ON_THE_LOOP = 4096  # of logprobs: a few milliseconds' work


@dataclass
class Choice:
    index: int
    prompt: Prompt
    request: Request


class Generation(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, call: Call, body: GenerationBody, prompts: list[Prompt], reply: Reply
    ) -> None:
        self._call, self._body, self.vocabulary = call, body, call.service.vocabulary
        requests = _requests(call, body, prompts, reply)
        self._requests = requests
        self._choices = {
            request.id: Choice(index, prompts[index // body.n], request)
            for index, request in enumerate(requests)
        }
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self._cached_tokens = self._completion_tokens = 0
        self._head = {
            "id": call.name_response(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": call.service.name,
            "system_fingerprint": call.service.engine.info.fingerprint,
        }

    @abstractmethod
    def describe(self, choice: Choice, update: Update, response: Json) -> Json:
        """The route's own fields of a choice. It may add to the response that holds it."""

    def prompt_fields(self, choice: Choice, prefill: Prefill) -> Json:
        fields: Json = {}
        tokens, count = choice.prompt.tokens, self._body.prompt_logprobs
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = tokens
        if count is not None:
            listed = logprobs.prompt_logprobs(self.vocabulary, tokens, prefill.scores, count)
            fields["prompt_logprobs"] = listed
        return fields

    async def respond(self) -> Response:
        return (
            EventStream(self.chunks()) if self._body.stream else json_response(await self.whole())
        )

    async def whole(self) -> Json:
        """The answer to a body that does not ask for a stream."""
        response = await self._built(await self._call.finish(self._requests))
        return response | {"usage": self._usage()}

    def chunks(self) -> AsyncGenerator[list[Json], None]:
        """The answer to one that does, in batches. Close it to abort."""
        self._call.service.engine.check_room(len(self._requests))  # while a status can be sent
        return self._chunks()

    async def _chunks(self) -> AsyncGenerator[list[Json], None]:
        async with aclosing(self._call.stream(self._requests)) as batches:
            async for updates in batches:
                yield [await self._chunk(update) for update in updates]
        if self._body.stream_options.include_usage:
            yield [self._response([]) | {"usage": self._usage()}]

    async def _chunk(self, update: Update) -> Json:
        chunk, options = await self._built([update]), self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    async def _built(self, updates: list[Update]) -> Json:
        if updates[0].hidden or sum(map(_logprob_entries, updates)) > ENTRIES_ON_THE_LOOP:
            return await asyncio.to_thread(self._response, updates)
        return self._response(updates)

    def _response(self, updates: list[Update]) -> Json:
        response: Json = self._head | {"choices": []}
        for update in updates:
            choice = self._choices[update.id]
            self._completion_tokens += len(update.tokens)
            if update.prefill and choice.request.choice == 0:
                self._cached_tokens += update.prefill.cached_tokens
            fields = {"index": choice.index, **self.describe(choice, update, response)}
            fields.setdefault("finish_reason", update.finish_reason)
            if update.finish_reason:
                reason = update.stop_reason
                fields["stop_reason"] = None if reason in self.vocabulary.end_tokens else reason
            if self._body.return_token_ids:
                fields["token_ids"] = update.tokens
            for rows in update.hidden.values():
                fields["hidden_states"] = as_numbers(as_float32(rows))
            response["choices"].append(fields)
        return response

    def _usage(self) -> Json:
        return self._call.usage(self._prompt_tokens, self._cached_tokens, self._completion_tokens)


def _logprob_entries(update: Update) -> int:
    parts = update.scores, update.prefill.scores if update.prefill else []
    return sum(len(scores) * (1 + len(scores[0].top_ids)) for scores in parts if scores)


def _requests(
    call: Call, body: GenerationBody, prompts: list[Prompt], reply: Reply
) -> list[Request]:
    engine, namespace = call.service.engine, call.namespace
    if len(prompts) * body.n > limits.SEQUENCES:
        raise ApiError(f"Prompts times n may be at most {limits.SEQUENCES}.", "n")
    logit_bias, stop_tokens = _logit_bias(call, body), _stop_tokens(call, body)
    hidden = HiddenQuery((engine.info.layers,)) if body.return_hidden_states else None
    skip_special = body.skip_special_tokens and not reply.needs_special_tokens
    requests = []
    for prompt in prompts:
        room = engine.info.max_tokens - len(prompt.tokens)
        max_tokens = room if body.output_tokens is None else body.output_tokens
        if body.min_tokens > max_tokens:
            raise ApiError(
                f"min_tokens is more than the {max_tokens} tokens allowed.", "min_tokens"
            )
        stops = Stops(
            max_tokens,
            body.min_tokens,
            stop_tokens,
            tuple(body.stop),
            body.include_stop_str_in_output,
        )
        sampling = Sampling(
            temperature=body.temperature,
            top_k=max(body.top_k, 0),
            top_p=body.top_p,
            min_p=body.min_p,
            seed=secrets.randbits(63) if body.seed is None else body.seed,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=body.repetition_penalty,
            logit_bias=logit_bias,
        )
        requests += [
            Request(
                id=next(engine.ids),
                prompt=prompt.tokens,
                stops=stops,
                sampling=sampling,
                choice=choice,
                logprobs=body.alternatives,
                prompt_logprobs=body.prompt_alternatives,
                hidden=hidden,
                grammar=reply.grammar,
                skip_special_tokens=skip_special,
                namespace=namespace,
                cache_write=body.cache_write,
                messages_length=len(prompt.tokens) - prompt.generation_tokens,
            )
            for choice in range(body.n)
        ]
    _check_response_size(requests, engine.info.width)
    return requests


def _logit_bias(call: Call, body: GenerationBody) -> dict[int, float]:
    if not all(re.fullmatch("-?[0-9]{1,18}", key) for key in body.logit_bias):
        raise ApiError("The keys of logit_bias must be token ids.", "logit_bias")
    biases = {int(key): bias for key, bias in body.logit_bias.items()}
    call.service.prompter.check_tokens(biases, "logit_bias")
    return biases


def _stop_tokens(call: Call, body: GenerationBody) -> frozenset[int]:
    service = call.service
    service.prompter.check_tokens(body.stop_token_ids, "stop_token_ids")
    size = service.engine.info.vocab_size
    ends = () if body.ignore_eos else (t for t in service.vocabulary.end_tokens if 0 <= t < size)
    tokens = frozenset(body.stop_token_ids).union(ends)
    if body.min_tokens and len(tokens) == size:
        raise ApiError("With min_tokens, stop_token_ids leaves no token to pick.", "stop_token_ids")
    return tokens


def _check_response_size(requests: list[Request], width: int) -> None:
    first = requests[0]
    prompt_tokens = sum(len(request.prompt) for request in requests)
    output_tokens = sum(request.stops.max_tokens for request in requests)
    advice = "Send fewer or shorter prompts, or lower n or max_tokens."
    if first.hidden:
        values = (prompt_tokens + output_tokens) * width
        check_hidden_size(values, True, "return_hidden_states", advice)
    parts = (prompt_tokens, first.prompt_logprobs), (output_tokens, first.logprobs)
    entries = sum(tokens * (count + 1) for tokens, count in parts if count is not None)
    if entries > limits.LOGPROB_ENTRIES:
        size = f"The response could hold {entries} logprobs; the limit is {limits.LOGPROB_ENTRIES}."
        raise ApiError(
            f"{size} {advice}", "prompt_logprobs" if first.logprobs is None else "logprobs"
        )
