"""The stored format: how an entry is named, and how it is sealed. docs/tiers.md describes it.

A change to either, or to what a payload holds, needs a new FORMAT.
"""

import struct
from hashlib import sha256
from typing import NamedTuple

import cbor2
import numpy as np
import xxhash
from numpy.typing import NDArray

from kvlens.cache.hashing import Namespace
from kvlens.cache.tree import Tokens

FORMAT = 1
MAGIC = b"KVLT"
HEADER = struct.Struct("<4sI16s")  # the magic, the format, and the checksum
BLOCK = "block"  # in place of a group: the pages of every group that has one for each block
Bytes = NDArray[np.uint8]


class Name(NamedTuple):
    """An entry within its namespace. As in the tree, it lies under its parent's hash."""

    parent: bytes
    group: str
    tokens: Tokens


def build_prefix(*deciders: object) -> str:
    """What every key of one engine starts with. `deciders` are all that decides its bits."""
    return _prefix((FORMAT, *deciders))


class Space:
    """The keys of one namespace. Those of siblings sort as their tokens do."""

    def __init__(self, build: str, namespace: Namespace) -> None:
        self.namespace = namespace
        self.prefix = build + _prefix((namespace.tenant, namespace.salt))

    def key(self, name: Name) -> str:
        tokens = struct.pack(f">{len(name.tokens)}I", *name.tokens)
        return f"{self.prefix}{name.parent.hex()}:{name.group}:{tokens.hex()}"

    def name(self, key: str) -> Name | None:
        """None if it is not one of these keys. What a store lists is not trusted."""
        try:
            parent, group, text = key.removeprefix(self.prefix).split(":")
            tokens = struct.unpack(f">{len(text) // 8}I", bytes.fromhex(text))
            return Name(bytes.fromhex(parent), group, tokens)
        except (ValueError, struct.error):
            return None


def family(key: str) -> str:
    """The start that it shares with its siblings."""
    return key[: key.rfind(":") + 1]


def seal(key: str, entry: Bytes) -> None:
    """Fill in the header, for the payload that follows it."""
    HEADER.pack_into(entry.data, 0, MAGIC, FORMAT, _checksum(key, entry[HEADER.size :]))


def unseal(key: str, entry: Bytes, size: int) -> Bytes | None:
    """The payload, if it is whole, of this size, and was sealed for this key."""
    payload = entry[HEADER.size :]
    if len(payload) != size:
        return None
    sound = HEADER.unpack_from(entry.data) == (MAGIC, FORMAT, _checksum(key, payload))
    return payload if sound else None


def _checksum(key: str, payload: Bytes) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    digest.update(payload.data)
    return digest.digest()


def _prefix(value: object) -> str:
    return sha256(cbor2.dumps(value, canonical=True)).hexdigest()[:32] + ":"
