"""Pins, in a pool of 64 blocks, of which each tenant may pin 16 and all of them 32."""

import pytest

from support.server import answer, refusal, wait_for

PINS = "/v1/cache/pins"
PROMPT = [7] * 250  # 16 blocks, which take 16 steps


def cached(caller, prompt):
    return caller.post("/v1/cache/lookup", prompt=prompt)["cached_tokens"]


def churn(caller):
    for letter in "uvw":
        caller.hit(letter * 400)


def held(tenants):
    """Alice's pins and their blocks, by the server's account and by the engine's."""
    listed, pool = tenants.alice.get(PINS), tenants.root.get("/v1/cache")["blocks"]
    assert len(listed["data"]) == tenants.root.metrics()["kvlens_pins"]
    assert listed["used_blocks"] == pool["pinned"]
    return len(listed["data"]), pool["pinned"]


def test_a_pin_survives_eviction_until_it_is_deleted(tenants):
    alice = tenants.alice
    pin = alice.post(PINS, prompt="p" * 40)
    assert (pin["tokens"], pin["blocks"], pin["text"]) == (40, 3, "p" * 40)
    assert alice.hit("p" * 40 + "its last block is replaced") == 40
    churn(tenants.bob)
    assert (cached(alice, "p" * 40), alice.listed("pins"), held(tenants)) == (40, [pin], (1, 3))
    assert tenants.root.metrics()["vllm:kv_cache_usage_perc"] == 3 / 64
    assert alice.delete(f"{PINS}/{pin['id']}") == {"id": pin["id"], "deleted": True}
    assert (cached(alice, "p" * 40), held(tenants)) == (40, (0, 0))
    refusal(alice.http.delete(f"{PINS}/{pin['id']}"), 404)
    churn(tenants.bob)
    assert cached(alice, "p" * 40) == 0


def test_pinned_messages_serve_any_turn_that_follows(tenants):
    system = {"role": "system", "content": "Be brief."}
    pin = tenants.alice.post(PINS, messages=[system])
    found = tenants.alice.post("/v1/cache/lookup", messages=[system, system | {"role": "user"}])
    assert found["cached_tokens"] == pin["tokens"]


def test_a_pin_expires_unless_it_is_renewed(tenants):
    alice = tenants.alice
    first = alice.post(PINS, prompt=PROMPT, ttl_seconds=1000)
    assert alice.post(PINS, prompt=PROMPT, ttl_seconds=0.01)["id"] == first["id"]
    wait_for(lambda: tenants.root.metrics()["kvlens_pins"] == 0)
    assert held(tenants) == (0, 0)
    alice.post(PINS, prompt="renewed", ttl_seconds=0.3)
    renewed = alice.post(PINS, prompt="renewed", ttl_seconds=1000)
    alice.post(PINS, prompt="not renewed", ttl_seconds=0.4)
    wait_for(lambda: len(alice.listed("pins")) < 2)
    assert alice.listed("pins") == [renewed]
    assert renewed["expires_at"] >= renewed["created_at"] + 1000


def test_quotas(tenants):
    def refused(caller, **body):
        error = refusal(caller.http.post(PINS, json=body), 409)
        assert error["code"] == "pin_quota_exceeded"
        return error["message"]

    assert "needs 17 blocks, and 16 of your 16" in refused(tenants.alice, prompt="a" * 257)
    tenants.alice.post(PINS, prompt="a" * 256)
    assert "0 of your 16" in refused(tenants.alice, prompt="b", cache_salt="another")
    tenants.bob.post(PINS, prompt="a" * 256)
    assert "All tenants" in refused(tenants.carol, prompt="c")
    tenants.alice.delete("/v1/cache")
    tenants.carol.post(PINS, prompt="c")


def test_a_pin_gives_way_to_a_request_as_large_as_the_pool(tenants):
    tenants.alice.post(PINS, prompt=PROMPT)
    usage = tenants.bob.complete("b" * 1000, max_tokens=24, ignore_eos=True)["usage"]
    assert (usage["total_tokens"], held(tenants)) == (1024, (0, 0))


def test_concurrent_duplicates_are_one_pin(tenants):
    with tenants.alice.queueing() as begin:
        calls = [begin(PINS, {"prompt": PROMPT}) for _ in range(3)]
    assert len({answer(call)[1]["id"] for call in calls}) == 1
    assert held(tenants) == (1, 16)


@pytest.mark.parametrize("duplicates", [0, 1])
def test_hanging_up_frees_the_quota_unless_a_duplicate_goes_on(tenants, duplicates):
    with tenants.alice.queueing() as begin:
        first, *others = [begin(PINS, {"prompt": PROMPT}) for _ in range(1 + duplicates)]
        first.close()
        for _ in range(2):  # later requests, so that the hang-up has been acted on by now
            tenants.alice.get("/health")
        another = begin(PINS, {"prompt": [8] * 250})
    statuses = [answer(call)[0] for call in (*others, another)]
    assert statuses == ([200, 409] if duplicates else [200])
    assert held(tenants) == (1, 16)


def test_a_pin_that_is_deleted_while_it_is_computed_says_so(tenants):
    with tenants.alice.queueing() as begin:
        pinning, read = begin(PINS, {"prompt": PROMPT}), begin("/v1/cache", None, "GET")
        deleting = begin("/v1/cache", None, "DELETE")
    assert answer(read)[0] == 200
    assert answer(deleting)[1]["deleted_blocks"] > 0
    status, body = answer(pinning)
    assert (status, body["error"]["code"], held(tenants)) == (409, "pin_lost", (0, 0))
