"""Who sees what. Routes come from the OpenAPI document, so that a new one cannot be forgotten."""

import contextlib
import json
import re

import jsonschema
import pytest

from support.server import block_hashes, refusal, wait_for

SALT, LABEL, REQUEST_ID = "pepper-and-salt", "label-of-alice", "request-of-alice"
REST = " then a long text, the same in both of the prompts."
PROMPT, VARIANT = (f"Code: {word}{REST}" for word in ("walrus", "narwhal"))
MESSAGES = [{"role": "user", "content": PROMPT}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 1},
    "/v1/embeddings": {"input": PROMPT},
    "/detokenize": {"tokens": [1]},
}
OPEN = {"/health", "/metrics"}
FOR_ADMINS = {"/v1/cache/capacity", "/v1/cache/audit", "/reset_prefix_cache"}
EVENTS = "/v1/cache/events"


def routes(server):
    """Reads come first, and deletes last."""
    paths = server.get("/openapi.json")["paths"]
    found = [
        (method.upper(), path, paths[path][method]) for path in paths for method in paths[path]
    ]
    return sorted(
        found, key=lambda r: (["GET", "POST", "DELETE"].index(r[0]), r[1] in FOR_ADMINS, -len(r[1]))
    )


def leave_traces(owner):
    """Returns the names that its things have in URLs."""
    headers = {"X-Request-Id": REQUEST_ID}
    for prompt in (PROMPT, VARIANT):
        body = {"prompt": prompt, "max_tokens": 2, "prompt_cache_key": LABEL}
        reply = owner.http.post("/v1/completions", json=body, headers=headers).json()
    owner.post("/v1/chat/completions", **BODIES["/v1/chat/completions"])
    return {
        "blocks": owner.listed("blocks")[0]["hash"],
        "requests": reply["id"],
        "pins": owner.post("/v1/cache/pins", prompt=PROMPT)["id"],
        "models": owner.name,
    }


def call(caller, method, path, names, **fields):
    url = re.sub(r"(\w+)/\{\w+\}", lambda found: f"{found[1]}/{names[found[1]]}", path)
    body = (
        BODIES.get(path.removesuffix("/render"), {"prompt": PROMPT}) | fields
        if method == "POST"
        else None
    )
    return caller.http.request(method, url, json=body)


def belongings(owner):
    return [owner.listed(name) for name in ("blocks", "requests", "pins", "misses", "tree")]


@pytest.mark.parametrize(
    ("own_salt", "name", "salt"),
    [
        (SALT, "bob", SALT),
        (None, "bob", None),
        (SALT, "root", SALT),
        (None, "root", None),
        (SALT, "alice", "another"),
        (SALT, "alice", None),
        (None, "alice", SALT),
    ],
)
def test_nothing_crosses(tenants, own_salt, name, salt):
    with contextlib.ExitStack() as stack:
        owner = stack.enter_context(tenants.root.caller(tenants.keys["alice"], own_salt))
        other = stack.enter_context(tenants.root.caller(tenants.keys[name], salt))
        events = stack.enter_context(other.watching())
        stack.enter_context(owner.watching())  # or the engine would note none of its events
        names, before = leave_traces(owner), belongings(owner)
        secrets = [names["requests"], names["pins"], "narwhal", "arwha", str([*b"narw"])[1:-1]]
        secrets += [block["hash"] for block in before[0]]
        secrets += [LABEL, REQUEST_ID] if name != "alice" else []  # or it used them in another case
        assert all(secret in json.dumps(before) for secret in secrets)

        answers = []
        for method, path, _ in routes(other):
            if path in (EVENTS, "/reset_prefix_cache"):
                continue
            answers.append(reply := call(other, method, path, names, cache_write="pins" in path))
            refused = 403 if path in FOR_ADMINS and name != "root" else 200
            assert reply.status_code == (404 if "{" in path and "models" not in path else refused)
            if method == "POST":
                assert not re.search(r'"cached_tokens":[1-9]|"diverged"', reply.text), path
            if "pins" in path and method == "POST":
                other.delete("/v1/cache")  # so that a later hit could only be the owner's
        for query in ("blocks?after=", "blocks?parent=", "tree?root="):
            reply = other.http.get(f"/v1/cache/{query}{names['blocks']}")
            assert reply.status_code in (400, 404)
        refusal(other.http.get(f"/v1/cache/requests?after={names['requests']}"))
        for query in ("route", "tenant", "prompt_cache_key"):
            answers.append(other.http.get(f"/v1/cache/hit-rate?group_by={query}"))
        answers.append(other.http.get(f"/v1/cache/requests/{REQUEST_ID}"))

        seen = "".join(reply.text.replace(",", ", ") for reply in answers)
        assert [secret for secret in secrets if secret in seen] == []
        assert belongings(owner) == before
        tenant_hashes = block_hashes(PROMPT.encode(), salt, name)
        assert next(events)["hashes"][0] == tenant_hashes[0]
        assert other.hit(PROMPT) == 0
        assert [block["hash"] for block in other.listed("blocks")] == tenant_hashes
        assert owner.hit(PROMPT) == len(PROMPT)


def test_a_salt_in_the_body_does_not_cross_either(tenants):
    tenants.alice.hit(PROMPT, cache_salt=SALT)
    assert (
        tenants.bob.post("/v1/cache/lookup", prompt=PROMPT, cache_salt=SALT)["cached_tokens"] == 0
    )
    deleted = tenants.bob.http.request("DELETE", "/v1/cache", json={"cache_salt": SALT})
    assert deleted.json()["deleted_blocks"] == 0
    hits = [who.hit(PROMPT, cache_salt=SALT) for who in (tenants.bob, tenants.alice)]
    assert hits == [0, len(PROMPT)]


def test_only_an_admin_sees_the_pool_and_others_totals(tenants):
    carol, root = tenants.carol, tenants.root
    tenants.bob.hit("b" * 100)
    for salt in (None, None, "one", "two"):
        carol.hit("c" * 20, cache_salt=salt)
    stats = carol.get("/v1/cache")
    assert (stats["admin"], stats["queried_tokens"], stats["hit_rate"]) == (False, 40, 0.5)
    assert [stats[name] for name in ("blocks", "bytes", "groups", "tenants", "evictions")] == [
        None
    ] * 5
    assert (stats["own"]["blocks"], stats["own"]["tokens"]) == (2, 20)
    assert carol.get("/v1/cache/map")["cached"] == [1, 1]
    (group,) = carol.get("/v1/cache/hit-rate?group_by=tenant")["groups"]
    assert (group["key"], group["queried_tokens"]) == ("carol", 40)
    refusal(carol.http.post("/reset_prefix_cache"), 403)

    (share,) = [share for share in root.get("/v1/cache")["tenants"] if share["tenant"] == "carol"]
    assert [share[name] for name in ("queried_tokens", "blocks", "salts")] == [80, 6, 2]
    assert share["misses"]["new"]["prompts"] == 3
    groups = root.get("/v1/cache/hit-rate?group_by=tenant")["groups"]
    assert {group["key"]: group["queried_tokens"] for group in groups}["carol"] == 80
    assert not re.search("carol|bob", root.http.get("/metrics").text)
    assert root.post("/reset_prefix_cache")["deleted_blocks"] == 6 + 7


@pytest.mark.parametrize("key", [None, "wrong"])
def test_every_route_is_closed_unless_listed_as_open(tenants, key):
    listed = [(method, re.sub(r"\{\w+\}", "x", path)) for method, path, _ in routes(tenants.root)]
    unlisted = "/docs", "/openapi.json", "/nothing", "/health/", "/metrics/x", "/v1/cache/"
    with tenants.root.caller(key) as stranger:
        for method, path in [*listed, *(("GET", path) for path in unlisted)]:
            with stranger.http.stream(method, path) as reply:
                assert reply.status_code == (200 if path in OPEN else 401), path
        for path in ("/", "/static/index.html"):
            assert stranger.http.get(path).status_code == 200
        assert stranger.http.get("/static/%2e%2e/v1/cache").status_code == 404


def test_no_secret_reaches_the_log(tenants):
    with tenants.root.caller(tenants.keys["alice"], SALT) as alice:
        names = leave_traces(alice)
        for method, path, _ in routes(alice):
            if path != EVENTS:
                call(alice, method, path, names)
                call(alice, method, path, names, prompt=[PROMPT, 1], cache_salt=SALT)
        digest = names["blocks"]
        for path in (
            f"blocks/{digest}",
            f"block/{digest}",
            f"tree?root={digest}",
            f"?cache_salt={SALT}",
        ):
            assert alice.http.get(f"/v1/cache/{path}", follow_redirects=True).is_client_error
        alice.http.get(f"/v1/cache/requests?prompt_cache_key={LABEL}&limit=0")
    with tenants.root.caller("mistyped-s3cret") as stranger:
        stranger.http.get("/the/end")
    wait_for(lambda: "/the/end" in alice.log)
    assert re.findall(f"s3cret|walrus|narwhal|{SALT}|{LABEL}|[0-9a-f]{{64}}", alice.log) == []


@pytest.mark.parametrize("name", ["alice", "root"])
def test_responses_match_their_openapi_schemas(tenants, name):
    def closed(schema):
        """Every field that is sent must be described, and every one described must be sent."""
        if "properties" in schema:
            schema |= {"additionalProperties": False, "required": list(schema["properties"])}
        return schema

    def validate(value, response):
        (content,) = response["content"].values()
        assert content["schema"] or "cache" not in path, path
        jsonschema.validate(value, content["schema"] | {"components": document["components"]})

    caller = getattr(tenants, name)
    document = json.loads(caller.http.get("/openapi.json").text, object_hook=closed)
    with caller.watching() as events:
        names, event = leave_traces(caller), next(events)
    for method, path, operation in routes(caller):
        responses = operation["responses"]
        forgets = path == "/reset_prefix_cache" or (method == "DELETE" and "pins" not in path)
        assert responses.keys() == {"200", "4XX", *(["202"] if forgets else [])}
        if path == EVENTS:
            assert "text/event-stream" in responses["200"]["content"]
            validate(event, responses["200"])
        elif path != "/metrics":
            if method == "DELETE":
                names = leave_traces(caller)
            reply = call(caller, method, path, names)
            assert reply.is_success or (path in FOR_ADMINS and name != "root"), reply.text
            validate(reply.json(), responses["200" if reply.is_success else "4XX"])
    path = "/v1/cache/hit-rate"
    grouped = caller.get(path, params={"group_by": "route"})
    validate(grouped, document["paths"][path]["get"]["responses"]["200"])
