"""JSON bodies, event streams, and the pieces that several routes' answers share."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np
import orjson
from fastapi import Response
from numpy.typing import NDArray
from starlette.types import Receive, Scope, Send

from kvlens.app import limits
from kvlens.app.errors import ApiError
from kvlens.engine.request import Rows

Json = dict[str, Any]
VALUES_AT_ONCE = 1 << 14


def _dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(_dumps(value), status, media_type="application/json")


class EventStream(Response):
    """Server-sent events, a batch to a write; an empty one is a comment.

    The source is closed however the stream ends. If `named`, each event is named by its `type`,
    and the last of them ends the stream in place of `[DONE]`.
    """

    media_type = "text/event-stream"

    def __init__(self, batches: AsyncGenerator[list[Json], None], named: bool = False) -> None:
        self.status_code, self.background, self._batches = 200, None, batches
        self._named = named
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: list[Json]) -> None:
            body = b"".join(map(self._frame, events)) or b":\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with aclosing(self._batches) as batches:
                async for events in batches:
                    await write(events)
        except ApiError as error:
            await write([error.body])
        await send(
            {"type": "http.response.body", "body": b"" if self._named else b"data: [DONE]\n\n"}
        )

    def _frame(self, event: Json) -> bytes:
        name = f"event: {event.get('type', 'error')}\n" if self._named else ""
        return b"%bdata: %b\n\n" % (name.encode(), _dumps(event))


def as_float32(rows: Rows) -> NDArray[np.float32]:
    if rows.dtype == "float32":
        return np.frombuffer(rows.data, "<f4").reshape(rows.shape)
    bits: NDArray[np.uint32] = np.left_shift(np.frombuffer(rows.data, "<u2"), 16, dtype=np.uint32)
    return bits.view(np.float32).reshape(rows.shape)


def as_numbers(values: NDArray[np.float32]) -> orjson.Fragment:
    """Widened, so that a client that parses doubles gets the very same values.

    orjson holds the GIL, so it gets a few rows at a time.
    """
    step = max(VALUES_AT_ONCE // values[0].size, 1)
    parts = (values[at : at + step].astype(np.float64) for at in range(0, len(values), step))
    return orjson.Fragment(b"[%b]" % b",".join([_dumps(part)[1:-1] for part in parts]))


def check_hidden_size(values: int, as_text: bool, param: str, advice: str) -> None:
    limit = limits.HIDDEN_VALUES_AS_TEXT if as_text else limits.HIDDEN_VALUES_AS_BYTES
    if values > limit:
        size = f"The response could hold {values} hidden-state values; the limit is {limit}."
        raise ApiError(f"{size} {advice}", param)
