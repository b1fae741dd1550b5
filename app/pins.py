"""Pins: their quotas and lifetimes. The engine only holds their blocks."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from kvlens.app import limits
from kvlens.app.engine_client import EngineClient
from kvlens.app.errors import ApiError
from kvlens.cache.alignment import TokenArray
from kvlens.cache.hashing import Namespace
from kvlens.cache.shapes import Shape
from kvlens.engine import messages

ALL_PINS = 0.5  # of the pool, over all tenants


@dataclass
class Pin(Shape):
    id: str
    tokens: int
    blocks: int
    """What it counts against the quota, even if other pins share some of them. On a hybrid model
    this includes the room of its windows and states."""
    created_at: float
    expires_at: float
    text: str
    """The start of its prompt."""


@dataclass
class PinList(Shape):
    data: list[Pin]
    """A pin ends early if its blocks are deleted, or if a request cannot run without their room."""
    quota_blocks: int
    used_blocks: int
    """By the caller's tenant, under all its salts."""
    object: Literal["list"] = "list"


@dataclass
class Entry:
    """It takes up quota while it is live, or being computed."""

    pin: Pin
    namespace: Namespace
    digest: bytes  # of its tokens
    timer: asyncio.TimerHandle | None = None  # None unless it is live
    computing: int = 0  # calls that are making or renewing it


class Pins:
    def __init__(self, engine: EngineClient, block_size: int, share: float) -> None:
        self._engine, self._block_size = engine, block_size
        self.quota = int(engine.info.total_blocks * share)
        self._entries: dict[str, Entry] = {}

    async def listed(self, namespace: Namespace) -> PinList:
        await self.refresh()
        pins = [e.pin for e in self._entries.values() if e.namespace == namespace and e.timer]
        return PinList(pins, self.quota, sum(pin.blocks for pin in self._of(namespace.tenant)))

    async def refresh(self) -> None:
        """End those that the engine has let go."""
        live = [(entry, entry.timer) for entry in self._entries.values() if entry.timer]
        held = await self._held() if live else {}
        for entry, timer in live:
            if entry.pin.id not in held and entry.timer is timer:  # or it was renewed meanwhile
                self._end(entry)

    @contextmanager
    def reserve(self, namespace: Namespace, tokens: TokenArray, text: str) -> Iterator[Entry]:
        """The entry of these very tokens, or a new one within the quotas, to compute and `keep`."""
        digest = hashlib.sha256(tokens.tobytes()).digest()
        same = (e for e in self._entries.values() if (e.digest, e.namespace) == (digest, namespace))
        entry = next(same, None) or Entry(self._new(namespace, tokens, text), namespace, digest)
        self._entries[entry.pin.id] = entry
        entry.computing += 1
        try:
            yield entry
        finally:
            entry.computing -= 1
            if entry.timer is None:
                self._end(entry)

    async def keep(self, entry: Entry, seconds: float) -> None:
        """It has been computed. Its time starts afresh."""
        if (await self._held()).get(entry.pin.id) != entry.pin.tokens:
            self._end(entry)
            message = "Its blocks were deleted, or a request needed their room. Try again."
            raise ApiError(
                f"The pin was lost as it was made. {message}", status=409, code="pin_lost"
            )
        if entry.timer:
            entry.timer.cancel()
        entry.pin.expires_at = time.time() + seconds
        entry.timer = asyncio.get_running_loop().call_later(seconds, self._end, entry)

    def delete(self, namespace: Namespace, name: str) -> None:
        entry = self._entries.get(name)
        if entry is None or entry.timer is None or entry.namespace != namespace:
            raise ApiError("There is no such pin. It may have expired.", "id", status=404)
        self._end(entry)

    def _new(self, namespace: Namespace, tokens: TokenArray, text: str) -> Pin:
        blocks = -(-len(tokens) // self._block_size) + self._engine.info.checkpoint_blocks
        own = self._of(namespace.tenant)
        left = self.quota - sum(pin.blocks for pin in own)
        if blocks > left:
            raise _over_quota(
                f"This pin needs {blocks} blocks, and {left} of your {self.quota} are left. "
                "Delete a pin, or raise --pin-quota."
            )
        if len(own) >= limits.PINS:
            raise _over_quota(f"A tenant may have at most {limits.PINS} pins.")
        everyone = sum(entry.pin.blocks for entry in self._entries.values())
        if everyone + blocks > self._engine.info.total_blocks * ALL_PINS:
            raise _over_quota(
                f"All tenants' pins together may take only {ALL_PINS:.0%} of the cache."
            )
        return Pin(f"pin-{secrets.token_hex(16)}", len(tokens), blocks, time.time(), 0, text)

    async def _held(self) -> dict[str, int]:
        held: dict[str, int] = await self._engine.ask(messages.ListPins(), dict[str, int])
        return held

    def _of(self, tenant: str | None) -> list[Pin]:
        return [entry.pin for entry in self._entries.values() if entry.namespace.tenant == tenant]

    def _end(self, entry: Entry) -> None:
        if entry.timer:
            entry.timer.cancel()
        entry.timer = None
        # The engine may pin it again for a call in flight, so the last such call lets go.
        if not entry.computing:
            del self._entries[entry.pin.id]
            self._engine.tell(messages.Unpin(entry.pin.id))


def _over_quota(message: str) -> ApiError:
    return ApiError(message, status=409, code="pin_quota_exceeded")
