"""The stored format, as docs/tiers.md gives it, and what each store does when it is full."""

import struct
from hashlib import sha256

import cbor2
import numpy as np
import pytest
import xxhash

from kvlens.cache.hashing import NO_PARENT, Namespace
from kvlens.engine.tiers import remote
from kvlens.engine.tiers.disk import EMPTY_BYTES, DiskStore
from kvlens.engine.tiers.entries import BLOCK, HEADER, Name, Space, seal, unseal
from kvlens.engine.tiers.host import HostStore
from support.engines import plain, tokens
from support.tiers import loads, lose_pool, through, tiered

ENTRY = np.zeros(8000, np.uint8)


def test_an_entry_is_as_documented():
    key = Space("build:", Namespace("acme", None)).key(Name(NO_PARENT, BLOCK, (1, 0x1F400)))
    namespace = sha256(cbor2.dumps(["acme", None], canonical=True)).hexdigest()[:32]
    assert key == f"build:{namespace}:{NO_PARENT.hex()}:block:000000010001f400"
    entry = np.frombuffer(bytearray(HEADER.size) + b"payload", np.uint8)
    seal(key, entry)
    checksum = xxhash.xxh3_128(key.encode() + b"payload").digest()
    assert entry.tobytes() == b"KVLT" + struct.pack("<I", 1) + checksum + b"payload"
    assert unseal(key, entry, 7).tobytes() == b"payload"
    assert unseal(key + "0", entry, 7) is unseal(key, entry[:5], 7) is None
    for at in range(len(entry)):
        entry[at] ^= 2
        assert unseal(key, entry, 7) is None
        entry[at] ^= 2


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_the_least_recently_used_go_and_a_path_goes_from_its_end(kind, tmp_path):
    size = 4 * 9000
    store = HostStore(size) if kind == "host" else DiskStore(tmp_path, size + EMPTY_BYTES, 30)
    store.open()
    for key in "abcd":
        store.put({f"f:{key}": ENTRY})
    assert store.touch(["f:a", "f:b", "f:c", "f:x"]) == [True, True, True, False]
    store.put({"f:e": ENTRY, "g:a": ENTRY})
    assert store.has([f"f:{key}" for key in "abcde"]) == [True, True, False, False, True]
    assert {"f:b", "f:e"} <= set(store.near(["f:c"]))
    assert store.fill().entries == 4


def test_a_tier_that_is_smaller_than_a_prompt_keeps_its_start(tmp_path):
    with tiered("llama", disk_cache=str(tmp_path), disk_cache_size=256 << 10) as engine:
        through(engine, plain(tokens(600, 1)))
        for _ in range(2):
            lose_pool(engine)
            (loaded,) = loads(through(engine, plain(tokens(600, 1))))
            assert 128 <= loaded["disk"] < 300


def test_every_remote_key_expires_and_a_family_stays_bounded(valkey, monkeypatch):
    monkeypatch.setattr(remote, "FAMILY_KEYS", 5)
    store = remote.RemoteStore(valkey.url, 30)
    for number in range(20):
        store.put({f"f:{number:02}": ENTRY})
    assert valkey.client.zcard("kvlens:f:") <= 6
    assert store.fill().used_bytes > 20 * len(ENTRY)
    assert all(valkey.client.ttl(key) > 0 for key in valkey.client.scan_iter())
