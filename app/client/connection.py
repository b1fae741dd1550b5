"""Calls to one server. Each way in which one can fail becomes one line."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx

from kvlens.app import limits
from kvlens.app.client.routes import ANSWER_SECONDS, BLOCKS, Listing, Route
from kvlens.app.client.terminal import Failure, Json
from kvlens.app.settings import is_loopback

HASH_DIGITS = 64
SHORT_DIGITS = 12  # enough that the first block to match is the one meant
CONNECT_SECONDS = 10


class Absent(Failure):
    """The server is well, but does not have the block, request or pin that was named."""


class Connection:
    def __init__(self, url: str, api_key: str | None, salt: str | None) -> None:
        base = _base_url(url)
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")  # fit to print
        self.salt, self._key = salt, (api_key or "").strip()
        headers = {"Content-Type": b"application/json"}
        if self._key:
            headers["Authorization"] = b"Bearer " + _header("--api-key", self._key)
        if salt is not None:
            headers["X-Cache-Salt"] = _header("--salt", salt)
        self.http = httpx.Client(
            base_url=base,
            headers=[(name.encode(), value) for name, value in headers.items()],
            trust_env=not is_loopback(base.host),  # a proxy's loopback is not ours
        )

    def call(
        self, route: Route, name: str = "", *, query: Json | None = None, body: Json | None = None
    ) -> Json:
        """`name` goes in the route's path."""
        segment = quote(name, safe="", errors="replace").replace(".", "%2E")  # ".." is a name too
        path = route.path.format(segment)
        return self._answer(route.method, path, route.proof, query, body, route.patience)

    def page(self, listing: Listing, **query: Any) -> Json:
        return self._answer("GET", listing.path, "has_more", query)

    def rows(self, listing: Listing, **query: Any) -> Iterator[Json]:
        """Those of every page."""
        query |= {"limit": limits.LISTED, "after": None}
        while True:
            page = self.page(listing, **query)
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["data"][-1][listing.key]

    def whole_hash(self, start: str) -> str:
        """Tables show the start of a hash, and the routes take only a whole one."""
        if len(start) == HASH_DIGITS:
            return start
        for block in self.rows(BLOCKS):
            if block["hash"].startswith(start):
                return str(block["hash"])
        raise Absent(f"No block of yours starts with {start}. It may have been evicted.")

    def _answer(
        self,
        method: str,
        path: str,
        proof: str,
        query: Json | None,
        body: Json | None = None,
        patience: float | None = ANSWER_SECONDS,
    ) -> Json:
        try:
            response = self.http.request(
                method,
                path,
                params={name: value for name, value in (query or {}).items() if value is not None},
                content=None if body is None else json.dumps(body),
                timeout=httpx.Timeout(patience, connect=CONNECT_SECONDS),
            )
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = str(error).rstrip(".") or type(error).__name__
            unreached = isinstance(error, httpx.ConnectError)
            advice = " Is a server running there? Check --url." * unreached
            raise self._failure(f"No answer from {self.url}: {cause}.{advice}") from None
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.is_success and isinstance(answer, dict) and proof in answer:
            return answer
        match answer:
            case {"error": {"param": "hash" | "parent" | "id"}}:
                raise self._failure(self._refusal(response, answer), Absent)
        raise self._failure(self._refusal(response, answer))

    def _refusal(self, response: httpx.Response, answer: Any) -> str:
        status = response.status_code
        if status == 401:
            problem = "refused the API key" if self._key else "needs an API key"
            return f"{self.url} {problem}. Set --api-key or KVLENS_API_KEY."
        match answer:
            # A 404 that blames no parameter is for the route itself.
            case {"error": {"message": str(message), "param": param}} if param or status != 404:
                return message
        got = f"{response.request.url.path} gave {status} {response.reason_phrase}"
        if response.is_server_error:
            return f"The server at {self.url} is failing, or is not ready: {got}."
        return f"{self.url} does not answer like a kvlens server: {got}. Check --url."

    def _failure(self, message: str, kind: type[Failure] = Failure) -> Failure:
        """Another kind of server may quote the key back."""
        if self._key:
            message = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "***", message)
        return kind(message)


def _base_url(text: str) -> httpx.URL:
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            path = url.path.rstrip("/").removesuffix("/v1")
            return url.copy_with(path=path, query=None, fragment=None)
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise Failure("--url must be a server's address, such as http://127.0.0.1:8000.")


def _header(flag: str, value: str) -> bytes:
    """Checked here, since httpx would quote a bad value in its error."""
    if not value or value != value.strip(" ") or re.search("[\0-\x1f\x7f\ud800-\udfff]", value):
        raise Failure(
            f"{flag} goes in a header: it must be UTF-8, not empty, "
            "with no control character and no space at either end."
        )
    return value.encode()
