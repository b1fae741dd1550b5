"""Recent requests, the hit rate over time, and the ranking of misses."""

import pytest

from support.server import refusal

REST = " and then comes a long text, which is the same in all of these prompts."


def test_a_request_by_either_id(salted):
    salted.hit("known start, ")
    body = {"prompt": "known start, new end", "n": 2, "max_tokens": 3, "ignore_eos": True}
    reply = salted.http.post("/v1/completions", json=body, headers={"X-Request-Id": "a/b c"}).json()
    request = salted.get(f"/v1/cache/requests/{reply['id']}")
    assert request == salted.get("/v1/cache/requests/a/b c")
    assert request.items() >= salted.listed("requests")[0].items()
    expected = {
        "route": "/v1/completions",
        "status": "finished",
        "prompt_tokens": 20,
        "cached_tokens": 13,
        "completion_tokens": 6,
        "tier": "device",
        "excerpt": {
            "cached": "known start, ",
            "computed": "new end",
            "omitted_before": 0,
            "omitted_after": 0,
        },
    }
    assert request.items() >= expected.items()
    assert (request["miss"]["position"], request["miss"]["reason"]) == (13, "new")
    assert None not in request["timings"].values()


def test_a_batch_is_summed_up_by_the_prompt_that_lost_most(salted):
    salted.hit("Time: 1" + REST)
    reply = salted.complete(["Time: 1", "unrelated", "Time: 2" + REST, "more"], max_tokens=0, n=2)
    request = salted.get(f"/v1/cache/requests/{reply['id']}")
    reasons = [prompt["miss"] and prompt["miss"]["reason"] for prompt in request["prompts"]]
    assert reasons == [None, "new", "diverged", "new"]
    assert request["miss"] == request["prompts"][2]["miss"]
    assert (request["prompt_count"], request["cached_tokens"]) == (4, 7 + 6)
    brief = request["excerpt"]
    assert len(brief["cached"] + brief["computed"]) + brief["omitted_after"] == 7 + len(REST)


def test_filters_and_paging(salted):
    def found(**params):
        page = salted.get("/v1/cache/requests", params=params)
        return [ids.index(request["id"]) for request in page["data"]], page["has_more"]

    sent = [("1", "a"), ("1", None), ("2", "a"), ("3", "b"), ("3", "a")]
    ids = [
        salted.complete(f"Time: {digit}{REST}", max_tokens=0, prompt_cache_key=key)["id"]
        for digit, key in sent
    ]
    middle = salted.listed("requests")[2]["created_at"]
    assert found() == ([4, 3, 2, 1, 0], False)
    assert found(reason="hit") == ([4, 1], False)
    assert found(reason="diverged") == found(cause="changed_value") == ([3, 2], False)
    assert found(reason="evicted") == found(cause="template") == ([], False)
    assert (found(since=middle), found(until=middle)) == (([4, 3, 2], False), ([2, 1, 0], False))
    assert found(prompt_cache_key="a", limit=2) == ([4, 2], True)
    assert found(prompt_cache_key="a", limit=2, after=ids[4]) == ([2, 0], False)
    assert refusal(salted.http.get("/v1/cache/requests?after=gone"))["param"] == "after"


def test_a_causes_example_is_typical(salted):
    for digit, extra in zip("1234", (90, 90, 0, 20), strict=True):
        salted.complete(f"Time: {digit}{REST}" + "x" * extra, max_tokens=0)
    assert salted.listed("misses")[0]["example"]["recoverable_tokens"] == len(REST) + 20


def test_misses_are_ranked_by_tokens_lost(salted):
    for prompt in ("c" * 100, "c" * 120):
        salted.hit(prompt)
    salted.delete("/v1/cache")
    cleared = salted.complete("c" * 120, max_tokens=0)["id"]
    prompts = [f"Time: {digit}{REST}" for digit in "123"] + ["n" * 500]
    ids = [salted.complete(prompt, max_tokens=0)["id"] for prompt in prompts]
    fields = "reason", "prompts", "tokens_lost", "missed_tokens", "example_id"
    assert [[cause[field] for field in fields] for cause in salted.listed("misses")] == [
        ["diverged", 2, 2 * len(REST), 2 * len(REST) + 2, ids[2]],
        ["cleared", 1, 120, 120, cleared],
        ["new", 4, 0, 100 + 20 + 7 + len(REST) + 500, ids[3]],
    ]
    assert salted.listed("misses")[0]["example"]["prompt_text"] == "3"
    latest = salted.listed("requests")[0]["created_at"]
    assert [cause["prompts"] for cause in salted.listed("misses", since=latest)] == [1]
    counts = salted.get("/v1/cache")["own"]["misses"]
    assert counts["diverged"] == {"prompts": 2, "tokens_lost": 2 * len(REST)}


@pytest.mark.parametrize(("window", "step"), [(1800, 5), (1801, 60), (86400, 600)])
def test_the_hit_rate_by_key(tenants, window, step):
    # A tenant of its own: other tests' salts would use up the keys that one step tells apart.
    with tenants.carol.caller(tenants.keys["carol"], salt=str(window)) as salted:
        for prompt, key in (("a" * 30, "x"), ("a" * 50, "x"), ("a" * 20, None)):
            salted.hit(prompt, prompt_cache_key=key)
        series = salted.get(f"/v1/cache/hit-rate?window={window}&group_by=prompt_cache_key")
    groups = [
        (group["key"], group["queried_tokens"], group["hit_rate"]) for group in series["groups"]
    ]
    assert groups == [("x", 80, 30 / 80), (None, 20, 1)]
    assert (series["step_seconds"], len(series["data"])) == (step, -(-window // step))
    assert sum(point["hit_tokens"] for point in series["data"]) == 50
    assert sum(point["time_saved_seconds"] for point in series["data"]) > 0
