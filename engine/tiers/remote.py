"""A store in Valkey or Redis: a string for each entry, and a sorted set of each family's keys.

The server may evict either without the other, so a set is only a list of keys to try.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import valkey

from kvlens.engine.tiers.entries import Bytes, family
from kvlens.engine.tiers.store import Fill
from kvlens.errors import ConfigError

PREFIX = "kvlens:"
IDLE_SECONDS = 7 * 24 * 3600  # after which a key expires, if the server has not evicted it
FAMILY_KEYS = 4096  # or a system prompt's would list every question that ever followed it
NEIGHBOURS = 2  # on each side, in case the nearest has been evicted
SCANNED_KEYS = 1000
BAD_URL = (
    "--remote-cache must be a URL such as redis://user:password@host:6379/0, with the scheme "
    "redis, rediss, valkey, valkeys or unix. Percent-encode a password's punctuation."
)


class RemoteStore:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            # Otherwise a part of the password would be taken for the host, and logged.
            if "@" in "".join(urlsplit(url)[2:]):
                raise ValueError
            self._client: Any = valkey.Valkey.from_url(
                url.strip(), socket_timeout=timeout, socket_connect_timeout=timeout
            )
            self._client.connection_pool.make_connection()  # checks the options, and no more
        except (ValueError, TypeError, valkey.ValkeyError):
            raise ConfigError(BAD_URL) from None
        self._client.set_response_callback("INFO", bytes)  # its own parser makes a reference cycle

    def open(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)
        self._client.ping()

    def has(self, keys: list[str]) -> list[bool]:
        return list(map(bool, self._run(("EXISTS", PREFIX + key) for key in keys)))

    def near(self, keys: list[str]) -> list[str]:
        commands = []
        for name, member in map(_listing, keys):
            commands.append(("ZRANGEBYLEX", name, f"[{member}", "+", "LIMIT", 0, NEIGHBOURS))
            commands.append(("ZREVRANGEBYLEX", name, f"({member}", "-", "LIMIT", 0, NEIGHBOURS))
        listed = _keys([name for _, name, *_ in commands], self._run(commands))
        return [key for key, stored in zip(listed, self.has(listed), strict=True) if stored]

    def get(self, keys: list[str]) -> list[Bytes | None]:
        values = self._client.mget([PREFIX + key for key in keys])
        return [None if value is None else np.frombuffer(value, np.uint8) for value in values]

    def put(self, entries: dict[str, Bytes]) -> None:
        names = list({_listing(key)[0] for key in entries})
        replies = self._run(
            [("ZCARD", name) for name in names]
            + [
                ("SET", PREFIX + key, data.data, "EX", IDLE_SECONDS)
                for key, data in entries.items()
            ]
            + [("ZADD", name, 0, member) for name, member in map(_listing, entries)]
            + [("EXPIRE", name, IDLE_SECONDS) for name in names]
        )
        for name, count in zip(names, replies, strict=False):
            if count > FAMILY_KEYS:
                self._client.zrem(name, *self._client.zrandmember(name, count - FAMILY_KEYS))

    def touch(self, keys: list[str]) -> list[bool]:
        names = (PREFIX + name for key in keys for name in (key, family(key)))
        replies = self._run(("EXPIRE", name, IDLE_SECONDS) for name in names)
        return list(map(all, zip(replies[::2], replies[1::2], strict=True)))

    def scan(self, prefix: str) -> Iterator[list[str]]:
        cursor = None
        while cursor != 0:
            cursor, found = self._client.scan(cursor or 0, f"{PREFIX}{prefix}*", SCANNED_KEYS)
            names = [name.decode(errors="replace") for name in found]
            sets = [name for name in names if name.endswith(":")]
            keys = [name.removeprefix(PREFIX) for name in names if not name.endswith(":")]
            yield keys + _keys(sets, self._run(("ZRANGE", name, 0, -1) for name in sets))

    def delete(self, keys: list[str]) -> None:
        self._run(
            [("UNLINK", PREFIX + key) for key in keys] + [("ZREM", *_listing(key)) for key in keys]
        )

    def fill(self) -> Fill:
        """The whole server's memory, if it will say."""
        text = b""
        with suppress(valkey.ResponseError):
            text = self._client.info("memory")
        sizes = {name: int(size) for name, size in re.findall(rb"(\w+):(\d+)\r", text)}
        return Fill(None, sizes.get(b"used_memory"), sizes.get(b"maxmemory") or None)

    def _run(self, commands: Iterable[tuple[object, ...]]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies: list[Any] = pipeline.execute(raise_on_error=False)  # its error quotes the command
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies


def _listing(key: str) -> tuple[str, str]:
    """The set that lists it, and its member there."""
    start = family(key)
    return PREFIX + start, key[len(start) :]


def _keys(sets: list[str], members: list[list[bytes]]) -> list[str]:
    return [
        name.removeprefix(PREFIX) + member.decode(errors="replace")
        for name, listed in zip(sets, members, strict=True)
        for member in listed
    ]
