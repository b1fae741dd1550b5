"""What is deleted goes from every tier, and does not come back."""

import time

from kvlens.cache.hashing import Namespace
from kvlens.engine import messages
from kvlens.engine.queries import Answerer
from kvlens.engine.request import HiddenQuery
from kvlens.engine.tiers.host import HostStore
from support.engines import drain, hits, plain, steps, tokens
from support.server import block_hashes, wait_for
from support.tiers import flush, hanging, lose_pool, through, tiered

HOST = {"host_cache_memory": 64 << 20}
PUBLIC, SALTED = Namespace(), Namespace(salt="s")
TRUNK = tokens(64, 1)
LEFT, RIGHT = TRUNK + tokens(70, 2), TRUNK + tokens(70, 3)


def ask(engine, query):
    answerer = Answerer(engine)
    answer = answerer.answer(query)
    while isinstance(answer, int):
        time.sleep(0.001)
        engine.step()
        answer = answerer.answer(messages.Collect(answer))
    return answer


def loadable(engine, prompt, namespace=PUBLIC):
    return ask(engine, messages.LookUp(namespace, prompt, HiddenQuery(()), True)).loadable_tokens


def test_a_namespace_a_subtree_or_everything(tier):
    with tiered("llama", **tier[1]) as engine:
        for prompt in (LEFT[:70], LEFT, RIGHT):  # the first leaves a shorter copy of a block
            through(engine, plain(prompt), plain(prompt, namespace=SALTED))
        lose_pool(engine)
        assert ask(engine, messages.Clear(PUBLIC, bytes(32))) is None
        top = bytes.fromhex(block_hashes(LEFT)[4])
        assert ask(engine, messages.Clear(SALTED, top)) is None
        assert [loadable(engine, LEFT, space) for space in (PUBLIC, SALTED)] == [134, 134]

        cleared = ask(engine, messages.Clear(PUBLIC, top))  # which only the tier has
        assert (cleared.blocks, cleared.pending_tiers) == (6, [])
        assert [loadable(engine, prompt) for prompt in (LEFT, RIGHT)] == [64, 134]
        assert ask(engine, messages.Clear(PUBLIC)).blocks == 9
        assert [loadable(engine, RIGHT, space) for space in (PUBLIC, SALTED)] == [0, 134]
        ask(engine, messages.Clear())
        assert loadable(engine, RIGHT, SALTED) == 0
        assert [keys for keys in engine.tiers.all[0]._store.scan("") if keys] == []


def test_a_subtree_takes_with_it_what_lay_under_an_evicted_block(valkey):
    with tiered("granite", remote_cache=valkey.url) as engine:
        through(engine, plain(LEFT))
        hashes = block_hashes(LEFT)
        valkey.client.delete(*valkey.client.keys(f"*:{hashes[5]}:*"))
        ask(engine, messages.Clear(PUBLIC, bytes.fromhex(hashes[4])))
        assert [digest for digest in hashes[3:] if valkey.client.keys(f"*:{digest}:*")] == []
        assert valkey.client.keys(f"*:{hashes[2]}:*")


def test_no_token_stays_on_disk(tmp_path):
    def on_disk():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return any(b"".join(b"%08x" % t for t in TRUNK[:4]) in path.read_bytes() for path in files)

    with tiered("llama", disk_cache=str(tmp_path)) as engine:
        through(engine, plain(LEFT))
        assert on_disk()
        ask(engine, messages.Clear(PUBLIC))
        assert not on_disk()


def test_a_write_in_flight_does_not_bring_it_back():
    with tiered("llama", max_num_batched_tokens=32, **HOST) as engine:
        with hanging(HostStore, "put") as entered:
            engine.submit(plain(LEFT + tokens(500, 4)))
            wait_for(lambda: steps(engine, 1) and entered.is_set())
            assert engine.busy
            engine.clear(PUBLIC)
            drain(engine)
        flush(engine)
        assert engine.counters().tiers[0].written_bytes > 0
        assert (engine.counters().tiers[0].entries, loadable(engine, LEFT)) == (0, 0)


def test_a_load_in_flight_does_not_bring_it_back():
    with tiered("llama", **HOST) as engine:
        through(engine, plain(LEFT))
        lose_pool(engine)
        with hanging(HostStore, "get") as entered:
            engine.submit(request := plain(LEFT))
            wait_for(lambda: steps(engine, 1) and entered.is_set())
            engine.clear(PUBLIC)
        assert hits([drain(engine)[request.id]]) == [0]


def test_a_tier_that_is_down_forgets_before_it_is_read_again(valkey):
    with tiered("llama", remote_cache=valkey.url) as engine:
        through(engine, plain(LEFT))
        valkey.client.save()
        valkey.kill()
        assert ask(engine, messages.Clear(PUBLIC)).pending_tiers == ["remote"]
        valkey.start()
        wait_for(lambda: loadable(engine, LEFT) or not engine.tiers.all[0].deletions)
        assert (loadable(engine, LEFT), valkey.client.dbsize()) == (0, 0)
        assert valkey.client.info("persistence")["rdb_last_load_keys_loaded"] > 0


def test_a_tier_that_refuses_a_deletion_still_serves_other_namespaces(valkey):
    with tiered("llama", remote_cache=valkey.url) as engine:
        through(engine, plain(LEFT), plain(LEFT, namespace=SALTED))
        lose_pool(engine)
        valkey.client.execute_command("ACL", "SETUSER", "default", "-unlink")
        assert ask(engine, messages.Clear(PUBLIC)).pending_tiers == ["remote"]
        assert [loadable(engine, LEFT, space) for space in (PUBLIC, SALTED)] == [0, 134]
