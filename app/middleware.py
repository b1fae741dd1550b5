"""Pure ASGI middleware: Starlette's BaseHTTPMiddleware would hide a client's disconnect."""

import asyncio
import re
import secrets

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvlens.app import limits
from kvlens.app.errors import ApiError
from kvlens.app.settings import Settings, is_loopback
from kvlens.app.tenants import Caller

OPEN_PATHS = re.compile(r"/(health|metrics|static/[\w./-]+)?")  # every other route needs a key
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
CALLER, REQUEST_ID = "kvlens.caller", "kvlens.request_id"  # keys of the scope


class RequestIds:
    """Returns the caller's X-Request-Id, or a new one if it gave none that is plain."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if re.fullmatch("[ -~]{1,256}", given) else secrets.token_hex(16)
        scope[REQUEST_ID] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)


class Access:
    """With a key, demands it. Without, keeps web pages from reaching the server via a browser."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope, Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope, headers: Headers) -> ApiError | None:
        """Also notes who is calling."""
        if self._settings.keys:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            scope[CALLER] = self._settings.keys.caller(key.encode("latin-1").strip())
            if OPEN_PATHS.fullmatch(scope["path"]) or (
                scope[CALLER] and scheme.lower() == "bearer"
            ):
                return None
            message = "Give a valid API key, as Authorization: Bearer KEY."
            challenge = {"WWW-Authenticate": "Bearer"}
            return ApiError(message, status=401, code="invalid_api_key", headers=challenge)
        scope[CALLER] = Caller()
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return ApiError("A server with no API key answers no other web origin.", status=403)
        if not self._settings.no_auth and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            advice = "Start it with --api-key, or --no-auth."
            return ApiError(
                f"A server with no API key answers only as localhost. {advice}", status=403
            )
        return None


class Connection:
    """Reads a body of bounded size, then cancels the route if the client hangs up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = int(Headers(scope=scope).get("content-length", 0))
        body, more = bytearray(), True
        while more and max(len(body), declared) <= limits.BODY_BYTES:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if error := _past_a_limit(body, declared):
            await error.response()(scope, receive, send)
            return

        # The body comes once. Starlette's responses then wait for more, and would spin on a repeat.
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": bytes(body)})
        route = asyncio.ensure_future(self._app(scope, replay.get, send))
        hang_up = asyncio.ensure_future(receive())  # also ends when the response is complete
        try:
            await asyncio.wait([route, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            route.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()


def _past_a_limit(body: bytearray, declared: int) -> ApiError | None:
    if max(len(body), declared) > limits.BODY_BYTES:
        return ApiError(f"The body is over the limit of {limits.BODY_BYTES} bytes.", status=413)
    if body.count(b"[") + body.count(b"{") > limits.NESTING and _nesting(body) > limits.NESTING:
        return ApiError(f"The body is nested deeper than the limit of {limits.NESTING} levels.")
    return None


def _nesting(body: bytearray) -> int:
    """Of JSON, without parsing it."""
    unescaped = body.replace(rb"\\", b"").replace(rb"\"", b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    steps = (brackets & 2).view(np.int8) - 1  # that bit is set in [ and {, and not in ] and }
    return int(steps.cumsum(dtype=np.int32).max(initial=0))
