"""What a tier keeps its entries in. A store knows keys and bytes, and nothing of their meaning."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from kvlens.engine.tiers.entries import Bytes


class Fill(NamedTuple):
    entries: int | None
    used_bytes: int | None
    total_bytes: int | None


class Store(Protocol):
    """Several threads read it, and one writes. Any call may block or raise."""

    def open(self) -> str | None:
        """Get ready, at the start or after a fault. Says what damage it cleared away, if any."""

    def has(self, keys: list[str]) -> list[bool]: ...

    def near(self, keys: list[str]) -> list[str]:
        """Stored keys, among which are each one's neighbours in its family's sorted order."""

    def get(self, keys: list[str]) -> list[Bytes | None]: ...

    def put(self, entries: dict[str, Bytes]) -> None:
        """The least recently used make room. The last of these will be the last to go."""

    def touch(self, keys: list[str]) -> list[bool]:
        """As `has`. They count as just used, and the first as the last to go."""

    def scan(self, prefix: str) -> Iterator[list[str]]:
        """The keys that start with it, in batches. Each batch may be deleted meanwhile."""

    def delete(self, keys: list[str]) -> None: ...

    def fill(self) -> Fill: ...
