"""Whatever befalls a tier, the answer is right, and the fault is counted and logged."""

import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from kvlens.cache.hashing import Namespace
from kvlens.engine.tiers import disk, setup
from kvlens.engine.tiers.disk import DiskStore
from kvlens.engine.tiers.host import HostStore
from kvlens.errors import ConfigError
from support.checkpoints import tiny
from support.engines import cold, drain, full, hits, new_engine, outputs, plain, steps, tokens
from support.heads import tiny_head
from support.server import wait_for
from support.tiers import PASSWORD, faults, flush, hanging, loads, lose_pool, through, tiered

PROMPT, OTHER = tokens(200, 1), tokens(200, 2)
HOST = {"host_cache_memory": 64 << 20}


@pytest.fixture(scope="module")
def wanted():
    return outputs(cold(new_engine(tiny("llama")), full(PROMPT)))


def files(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def entries(folder):
    return [path for path in files(folder) if path.parent.name == "entries"]


def recovered(engine):
    wait_for(lambda: all(tier.writable for tier in engine.tiers.all))


def flip(path):
    data = bytearray(path.read_bytes())
    data[random.Random(path.name).randrange(len(data))] ^= 4
    path.write_bytes(data)


def swap(paths):
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(data)


DAMAGE = {
    "flipped": lambda folder: [flip(path) for path in entries(folder)],
    "truncated": lambda folder: [os.truncate(path, 1000) for path in entries(folder)],
    "swapped": lambda folder: swap(entries(folder)),
    "all emptied": lambda folder: [os.truncate(path, 0) for path in files(folder)],
    "all truncated": lambda folder: [os.truncate(path, 5000) for path in files(folder)],
    "all overwritten": lambda folder: [path.write_bytes(b"\xee" * 9999) for path in files(folder)],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_a_miss_and_are_written_again(damage, tmp_path, wanted, caplog):
    with tiered("llama", disk_cache=str(tmp_path)) as engine:
        through(engine, plain(PROMPT))
        lose_pool(engine)
        DAMAGE[damage](tmp_path)
        got = through(engine, full(PROMPT))
        assert (hits(got), outputs(got)) == ([0], wanted)
        recovered(engine)
        assert faults(engine)["damaged"] > 0
        assert "The disk tier has a fault (damaged)" in caplog.text
        through(engine, plain(PROMPT))
        lose_pool(engine)
        got = through(engine, full(PROMPT))
        assert (hits(got), outputs(got)) == ([200], wanted)


def test_a_load_keeps_the_blocks_before_a_damaged_one(valkey, wanted):
    with tiered("llama", remote_cache=valkey.url) as engine:
        through(engine, plain(PROMPT))
        lose_pool(engine)
        (key,) = valkey.client.keys("*:block:" + "".join(f"{t:08x}" for t in PROMPT[80:96]))
        valkey.client.setrange(key, 500, b"\x55\xaa")
        (got,) = through(engine, full(PROMPT))
        assert (loads([got]), outputs([got])) == ([{"remote": 80}], wanted)
        miss = got.prefill.miss
        assert (miss.reason, miss.tier, miss.recoverable_tokens) == ("evicted", "remote", 120)
        assert faults(engine) == {"damaged": 1}


@pytest.mark.parametrize(("name", "group"), [("gemma3", "window_100"), ("granite", "recurrent")])
def test_a_hybrid_whose_checkpoint_is_damaged_is_replayed(name, group, valkey):
    with tiered(name, remote_cache=valkey.url) as engine:
        wanted = outputs(through(engine, full(PROMPT)))
        lose_pool(engine)
        for key in valkey.client.keys(f"*:{group}:?*"):
            valkey.client.setrange(key, 500, b"\x55\xaa")
        got = through(engine, full(PROMPT))
        assert (hits(got), outputs(got)) == ([0], wanted)
        assert faults(engine)["damaged"] > 0


def test_a_full_disk_is_still_read_and_is_written_once_it_has_room(tmp_path, monkeypatch):
    def no_room(path, flags):
        os.close(os.open(path, flags, 0o600))
        raise OSError(errno.ENOSPC, "No space left on device")

    with tiered("llama", disk_cache=str(tmp_path)) as engine:
        through(engine, plain(PROMPT))
        before = entries(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(disk, "_private", no_room)
            through(engine, plain(OTHER))
            status = engine.tiers.all[0].status()
            assert status.faults["write_failed"] > 0 and status.dropped_writes >= 13
            assert "No space" in status.last_fault and entries(tmp_path) == before
            engine.cache.clear(top=engine.cache.match(Namespace(), PROMPT).path[0])
            got = through(engine, plain(PROMPT))
            assert loads(got) == [{"disk": 200}]
        recovered(engine)
        through(engine, plain(OTHER))  # a hit in the pool, which shows what the disk lacks
        lose_pool(engine)
        assert loads(through(engine, plain(OTHER))) == [{"disk": 200}]


def test_two_engines_share_a_private_folder_within_its_size(tmp_path, wanted):
    folder, size = tmp_path / "new" / "cache", 1 << 20
    settings = {"disk_cache": str(folder), "disk_cache_size": size}
    with tiered("llama", **settings) as one, tiered("llama", **settings) as two:
        for seed in range(3, 9):
            for engine, own in ((one, seed), (two, 10 * seed)):
                engine.submit(plain(PROMPT[:64] + tokens(100, own)))
                drain(engine)
        flush(one)
        flush(two)
        assert size / 2 < sum(path.stat().st_blocks * 512 for path in folder.rglob("*")) <= size
        through(one, plain(PROMPT))
        lose_pool(two)
        got = through(two, full(PROMPT))
        assert (loads(got), outputs(got)) == ([{"disk": 200}], wanted)
        assert faults(one) == faults(two) == {}
    for path in (folder, *folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


WRITER = """
import sys, itertools, numpy as np
from pathlib import Path
from kvlens.engine.tiers.disk import DiskStore
store = DiskStore(Path(sys.argv[1]), 4 << 20, 30)
store.open()
for batch in itertools.count():
    numbers = range(batch % 9 * 20, batch % 9 * 20 + 20)
    store.put({f"k:{n}": np.full(50_000, n, np.uint8) for n in numbers})
    print(flush=True)
"""


def test_a_writer_that_is_killed_leaves_only_whole_entries(tmp_path):
    keys = [f"k:{n}" for n in range(180)]
    for batches in (2, 6, 11):
        command = [sys.executable, "-P", "-c", WRITER, str(tmp_path)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            for _ in range(batches):
                assert writer.stdout.readline()
            before = entries(tmp_path)
            while set(entries(tmp_path)) <= set(before):  # until it is within a transaction
                pass
            writer.send_signal(signal.SIGKILL)
        store = DiskStore(tmp_path, 4 << 20, 30)
        assert store.open() is None
        found = {n: entry for n, entry in enumerate(store.get(keys)) if entry is not None}
        assert all(len(entry) == 50_000 and (entry == n).all() for n, entry in found.items())
        assert 20 <= len(found) == len(entries(tmp_path)) == store.fill().entries


def test_only_the_same_weights_and_settings_hit(tmp_path):
    model, settings = shutil.copytree(tiny("llama"), tmp_path / "model"), {"cache_tokens": 512}
    settings["disk_cache"] = str(tmp_path / "cache")

    def hit(folder=model, **changes):
        with tiered(folder, **settings | changes) as engine:
            (update,) = through(engine, plain(PROMPT[:70]))
            assert faults(engine) == {}
            return update.prefill.cached_tokens

    assert (hit(), hit(tiny("llama"), cache_tokens=1024, max_model_len=500)) == (0, 70)
    heads = tiny_head("llama"), tiny_head("llama", norm_before_residual=False)
    changes = [{"block_size": 32}, {"hidden_layers": (1,)}, {"hidden_layers": (2,)}]
    changes += [{"quantization": "int8"}]
    changes += [{"dtype": "float32"}, *({"speculator": str(head)} for head in heads)]
    assert [hit(**change) for change in changes] == [0] * len(changes)

    (path,) = model.glob("*.safetensors")
    before, weights = path.stat(), load_file(path)
    weights["model.norm.weight"][0] += 1
    save_file(weights, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, hit()) == (before.st_size, 0)


def test_valkey_may_die_and_come_back(valkey, wanted, caplog):
    with tiered("llama", remote_cache=valkey.url) as engine:
        through(engine, plain(PROMPT))
        lose_pool(engine)
        valkey.kill()
        got = through(engine, full(PROMPT))
        assert (hits(got), outputs(got)) == ([0], wanted)
        assert engine.counters().tiers[0].state == "down"
        assert "The remote tier has a fault" in caplog.text and PASSWORD not in caplog.text
        valkey.start()
        recovered(engine)
        through(engine, plain(PROMPT))
        lose_pool(engine)
        assert loads(through(engine, plain(PROMPT))) == [{"remote": 200}]


def test_valkey_may_hang(valkey, wanted, monkeypatch):
    monkeypatch.setattr(setup, "ALWAYS_LOAD_PATIENCE", 0.4)
    with tiered("llama", remote_cache=valkey.url) as engine, valkey.hanging():
        got = through(engine, full(PROMPT))
        assert (hits(got), outputs(got)) == ([0], wanted)
        assert engine.counters().tiers[0].state == "down"
        engine.submit(plain(OTHER))  # and now nobody waits for it
        assert steps(engine, 1) != [[]]


def test_a_valkey_that_is_full_is_still_read(valkey, caplog):
    with tiered("llama", remote_cache=valkey.url) as engine:
        through(engine, plain(PROMPT))
        valkey.client.config_set("maxmemory", 1)
        through(engine, plain(OTHER))
        lose_pool(engine)
        assert loads(through(engine, plain(PROMPT))) == [{"remote": 200}]
        assert faults(engine).keys() == {"write_failed"}
        assert "maxmemory" in caplog.text and ":block:" not in caplog.text


@pytest.mark.parametrize("call", ["has", "get"])
def test_a_request_that_waits_for_a_tier_holds_up_no_other_and_is_computed_in_the_end(
    call, wanted, monkeypatch
):
    with tiered("llama", **HOST) as engine:
        through(engine, plain(PROMPT))
        lose_pool(engine)
        through(engine, plain(OTHER))
        with hanging(HostStore, call) as entered:
            engine.submit(stuck := full(PROMPT))
            whole = {}
            wait_for(lambda: steps(engine, 1) and entered.is_set())
            engine.submit(other := plain(OTHER, 5, cache_write=False))
            while other.id not in whole or not whole[other.id].finish_reason:
                steps(engine, 1, whole)
            assert stuck.id not in whole and engine.counters().waiting == 1
            later = time.monotonic() + 60
            with monkeypatch.context() as patch:
                patch.setattr(time, "monotonic", lambda: later)
                steps(engine, 1, whole)
            assert outputs([drain(engine, whole)[stuck.id]]) == wanted
            assert faults(engine) == {"timed_out": 1}


def test_a_few_tokens_in_common_do_not_make_a_request_wait_for_a_load():
    with tiered("llama", **HOST) as engine:
        through(engine, plain(PROMPT))
        lose_pool(engine)
        with hanging(HostStore, "get") as entered:
            engine.submit(plain(PROMPT))
            wait_for(lambda: steps(engine, 1) and entered.is_set())
            engine.submit(plain(PROMPT[:5] + OTHER))
            wait_for(lambda: steps(engine, 1) and len(engine.scheduler.loading) == 2)
            assert faults(engine) == {}
        drain(engine)


def test_a_load_is_declined_while_computing_is_quicker(wanted):
    with tiered("llama", always_load=False, **HOST) as engine:
        through(engine, plain(PROMPT))
        (tier,) = engine.tiers.all
        tier.speed.note(seconds=1e4, size=1_000_000)
        tier.speed.note = lambda *_: None
        for token_seconds, loaded in ((1e-6, {}), (1e4, {"host": 200})):
            lose_pool(engine)
            engine.scheduler.counters.token_seconds = token_seconds
            (got,) = through(engine, full(PROMPT))
            assert (loads([got]), outputs([got])) == ([loaded], wanted)
            assert tier.status().declined_loads == 1
            assert loaded or got.prefill.miss.tier == "host"


@pytest.mark.parametrize(
    "url",
    [
        f"http://:{PASSWORD}@localhost",
        f"redis://user:{PASSWORD}/x@localhost",
        f"redis://user:1#{PASSWORD}@localhost",
        f"redis://localhost:{PASSWORD}",
        f"redis://localhost?{PASSWORD}=1",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(ConfigError, match="--remote-cache must be a URL") as refusal:
        setup.RemoteStore(url, 1)
    assert PASSWORD not in str(refusal.value)


def test_a_folder_that_cannot_be_one_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Cannot use --disk-cache"):
        DiskStore(tmp_path / "file", 1 << 20, 1)
