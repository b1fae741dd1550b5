"""A store in this process's memory."""

import threading
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

from kvlens.engine.tiers.entries import Bytes, family
from kvlens.engine.tiers.store import Fill

INDEX_BYTES = 512  # what an entry takes besides its bytes and its key's


class HostStore:
    def __init__(self, size: int) -> None:
        self._size, self._used, self._lock = size, 0, threading.RLock()
        self._entries: OrderedDict[str, Bytes] = OrderedDict()  # least recently used first
        self._families: dict[str, list[str]] = {}  # sorted

    def open(self) -> None:
        pass

    def has(self, keys: list[str]) -> list[bool]:
        return [key in self._entries for key in keys]

    def near(self, keys: list[str]) -> list[str]:
        found = []
        with self._lock:
            for key in keys:
                siblings = self._families.get(family(key), [])
                at = bisect_left(siblings, key)
                found += siblings[max(at - 1, 0) : at + 1]
        return found

    def get(self, keys: list[str]) -> list[Bytes | None]:
        return [self._entries.get(key) for key in keys]

    def put(self, entries: dict[str, Bytes]) -> None:
        with self._lock:
            self.delete(list(entries))
            for key, entry in entries.items():
                self._entries[key] = entry
                insort(self._families.setdefault(family(key), []), key)
                self._used += _charge(key, entry)
            while self._used > self._size:
                self.delete([next(iter(self._entries))])

    def touch(self, keys: list[str]) -> list[bool]:
        for key in filter(self._entries.__contains__, reversed(keys)):
            self._entries.move_to_end(key)
        return self.has(keys)

    def scan(self, prefix: str) -> Iterator[list[str]]:
        yield [key for key in self._entries if key.startswith(prefix)]

    def delete(self, keys: list[str]) -> None:
        with self._lock:
            for key in filter(self._entries.__contains__, keys):
                self._used -= _charge(key, self._entries.pop(key))
                siblings = self._families[family(key)]
                del siblings[bisect_left(siblings, key)]
                if not siblings:
                    del self._families[family(key)]

    def fill(self) -> Fill:
        return Fill(len(self._entries), self._used, self._size)


def _charge(key: str, entry: Bytes) -> int:
    return len(entry) + 2 * len(key) + INDEX_BYTES
