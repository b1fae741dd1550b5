"""Queries that may have to wait for a lower tier."""

import asyncio
from contextlib import suppress
from typing import Any

from kvlens.app.engine_client import EngineClient
from kvlens.app.errors import ApiError
from kvlens.engine import messages

FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.05  # seconds


async def flush_tiers(engine: EngineClient) -> None:
    """Before the engine is stopped. It takes a few seconds at most."""
    if engine.counters.tiers:
        with suppress(ApiError):  # it has stopped already
            await engine.ask(messages.Flush(), None)


async def ask_tiers(engine: EngineClient, query: messages.Query, answer_type: Any) -> Any:
    """As `EngineClient.ask`. A ticket is collected even if the caller hangs up."""

    async def collect() -> Any:
        answer, pause = await engine.ask(query, answer_type | int), FIRST_PAUSE
        while isinstance(answer, int):
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
            answer = await engine.ask(messages.Collect(answer), answer_type | int)
        return answer

    return await asyncio.shield(collect())
