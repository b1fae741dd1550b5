"""What every route works with: the one served model."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property

from fastapi import Request as HttpRequest

from kvlens.app import limits
from kvlens.app.answers import Json
from kvlens.app.engine_client import EngineClient
from kvlens.app.errors import ApiError
from kvlens.app.insight.feed import Feed
from kvlens.app.insight.history import PromptRecord, Record
from kvlens.app.insight.traffic import Tracker, Traffic
from kvlens.app.kv_events import Publisher
from kvlens.app.metrics import Metrics
from kvlens.app.middleware import CALLER, REQUEST_ID
from kvlens.app.pins import Pins
from kvlens.app.prompts import Prompter
from kvlens.app.schemas import ModelBody, PromptBody, SaltBody
from kvlens.app.tenants import Caller
from kvlens.app.vocabulary import Vocabulary
from kvlens.cache.hashing import Namespace
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import Request, Update


@dataclass(frozen=True)
class Service:
    name: str
    config: EngineConfig
    engine: EngineClient
    vocabulary: Vocabulary
    prompter: Prompter
    traffic: Traffic
    metrics: Metrics
    pins: Pins
    feed: Feed
    publisher: Publisher | None
    created: int = field(default_factory=lambda: int(time.time()))

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {name[:200]!r} does not exist. This server has {self.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")


class Call:
    """One HTTP request's use of the service."""

    def __init__(
        self, http: HttpRequest, body: ModelBody | None = None, *, admin: bool = False
    ) -> None:
        self.service: Service = http.app.state.service
        self.caller: Caller = http.scope[CALLER]
        if admin and not self.caller.admin:
            raise ApiError("This needs an admin's API key.", status=403)
        if "cache_salt" in http.query_params:
            advice = "Give it in the body, or as X-Cache-Salt."
            raise ApiError(
                f"A salt does not go in a URL, which gets logged. {advice}", "cache_salt"
            )
        self.service.check_model(body.model if body else None)
        self._http, self._body, self._arrived_at = http, body, time.monotonic()
        self._tracker: Tracker | None = None
        self.id = ""  # the response's

    @cached_property
    def namespace(self) -> Namespace:
        """The salt is the body's, or else the X-Cache-Salt header's."""
        salt = self._body.cache_salt if isinstance(self._body, SaltBody) else None
        if salt is None and (header := self._http.headers.get("x-cache-salt")):
            try:
                salt = header.encode("latin-1").decode()
            except UnicodeDecodeError:
                raise ApiError("X-Cache-Salt must be UTF-8.", "X-Cache-Salt") from None
            if len(salt) > limits.SALT_CHARACTERS:
                limit = f"at most {limits.SALT_CHARACTERS} characters"
                raise ApiError(f"X-Cache-Salt may have {limit}.", "X-Cache-Salt")
        return Namespace(self.caller.tenant, salt)

    def name_response(self, prefix: str) -> str:
        self.id = f"{prefix}-{secrets.token_hex(16)}"
        return self.id

    async def one_prompt(self, body: PromptBody) -> list[int]:
        prompt, *others = await self.service.prompter.prompts(body)
        if others:
            raise ApiError("This route takes one prompt, not a batch.", "prompt")
        return prompt.tokens

    async def stream(
        self, requests: list[Request], tracked: bool = True
    ) -> AsyncGenerator[list[Update], None]:
        """If not `tracked`, it counts in no total, history or metric of requests."""
        self.service.engine.check_room(len(requests))
        observers = []
        if tracked:
            self._tracker = self._track(requests)
            observers = [self.service.metrics.observer(self._arrived_at), self._tracker.observe]

        def observe(update: Update) -> None:
            for observer in observers:
                observer(update)

        try:
            async with aclosing(self.service.engine.generate(requests, observe)) as batches:
                async for updates in batches:
                    yield updates
        finally:
            if self._tracker:
                self._tracker.close("aborted")

    async def finish(self, requests: list[Request], tracked: bool = True) -> list[Update]:
        """Each request's whole output, as one update."""
        whole: dict[int, Update] = {}
        async with aclosing(self.stream(requests, tracked)) as batches:
            async for updates in batches:
                for update in updates:
                    update.merge_into(whole)
        return [whole[request.id] for request in requests]

    def usage(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
        """For the caller. From now on the server's totals include it, even after an abort."""
        assert self._tracker is not None
        self._tracker.count(cached_tokens)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _track(self, requests: list[Request]) -> Tracker:
        body, scope = self._body, self._http.scope
        assert isinstance(body, PromptBody)
        prompts = [PromptRecord(len(request.prompt)) for request in requests if not request.choice]
        record = Record(
            self.id,
            scope[REQUEST_ID],
            self.namespace,
            scope["path"],
            body.prompt_cache_key,
            time.time(),
            prompts,
        )
        messages, soon = body.messages or (), asyncio.get_running_loop().call_soon
        return Tracker(
            self.service.traffic, record, requests, messages, self._arrived_at, body.tools, soon
        )
