"""Two replicas, as a subscriber, a router and `kvlens cache` see them."""

import contextlib
import json
import random
import re
import shutil
import socket
import subprocess

import httpx
import msgspec
import pytest
import zmq
from click.testing import CliRunner

from kvlens.app import limits
from kvlens.app.cli import main
from kvlens.app.client import merging
from kvlens.app.client.connection import Connection
from support.families import tool
from support.kv_events import Mirror
from support.server import PATIENCE, events, refusal, wait_for

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
RULES = "Be brief and polite. Orders ship within two days, and returns are free for a month."


def said(text, **body):
    return {"model": "tiny", "messages": [{"role": "user", "content": text}], **body}


def full_hashes(server):
    return {block["hash"] for block in server.listed("blocks", limit=1000, partial=False)}


class Subscriber:
    def __init__(self, context, source):
        context.setsockopt(zmq.RCVTIMEO, PATIENCE * 1000)
        self.live, self._replays = context.socket(zmq.SUB), context.socket(zmq.DEALER)
        self.live.subscribe("")
        self.live.connect(source["endpoint"])
        self._replays.connect(source["replay_endpoint"])
        self.mirror, self.next, self.gaps = Mirror(), 0, 0

    def receive(self, batch):
        if (number := int.from_bytes(batch[1], "big")) == self.next:
            self._apply(*batch)
        elif number > self.next:
            self.gaps += 1
            self.replay()

    def replay(self):
        self._replays.send_multipart([b"", self.next.to_bytes(8, "big")])
        for _, *batch in iter(self._replays.recv_multipart, [b"", b"", b"\xff" * 8, b""]):
            self._apply(*batch)

    def _apply(self, topic, number, payload):
        time, batch, rank = msgspec.msgpack.decode(payload)
        assert (topic, number, type(time), rank) == (b"", self.next.to_bytes(8, "big"), float, 0)
        self.next += 1
        for event in batch:
            self.mirror.apply(event)


class TestEvents:
    @pytest.fixture
    def subscriber(self, replicas):
        context = zmq.Context()
        yield Subscriber(context, replicas[0].get("/kv_event_sources")["0"])
        context.destroy(linger=0)

    def test_who_misses_some_and_replays_them_knows_every_block(self, replicas, subscriber):
        server, rng = replicas[0], random.Random(0)
        evictions = server.get("/v1/cache")["evictions"]
        while not subscriber.live.poll(10):  # a subscription takes a moment to arrive
            server.hit(rng.choices(range(256), k=16))
        for turn in range(40):
            prompt = [*RULES[: rng.choice([0, 40, 80])].encode(), *rng.choices(range(256), k=90)]
            server.complete(prompt, max_tokens=rng.choice([0, 20]))
            if turn % 9 == 8:
                server.delete(f"/v1/cache/blocks/{server.listed('blocks', min_depth=2)[0]['hash']}")
            if turn == 20:
                server.delete("/v1/cache")
            while subscriber.live.poll(0):
                batch = subscriber.live.recv_multipart()
                if rng.random() < 0.7:
                    subscriber.receive(batch)
        subscriber.replay()
        assert subscriber.mirror.hashes == full_hashes(server) != set()
        assert len(subscriber.mirror.kinds) == 3 and subscriber.gaps > 1
        assert server.get("/v1/cache")["evictions"] > evictions

    def test_what_is_private_or_partial_is_not_told(self, replicas, subscriber, keys):
        server = replicas[0]
        server.hit(RULES)
        subscriber.replay()
        told = subscriber.next
        server.hit("Short")
        for key, salt in ((keys.tenant, None), (keys.admin, "salt")):
            with server.caller(key, salt) as caller:
                caller.hit(RULES)
                assert caller.delete("/v1/cache")["deleted_blocks"] == 6
        subscriber.replay()
        assert subscriber.next == told and len(subscriber.mirror.hashes) == 5


class TestWorkerRoutes:
    @pytest.mark.parametrize(
        ("path", "body"),
        [
            (CHAT, said("héllo", chat_template_kwargs={"opening": "So"}, max_tokens=1)),
            (
                CHAT,
                said(
                    RULES, truncate_prompt_tokens=-1, max_tokens=1000, stop_token_ids=[*range(256)]
                ),
            ),
            (COMPLETE, {"prompt": ["one", "two"], "max_tokens": 1}),
            (COMPLETE, {"prompt": [1, 2, 3], "truncate_prompt_tokens": 2, "max_tokens": 1}),
        ],
    )
    def test_render_gives_the_tokens_that_would_run(self, replicas, path, body):
        server = replicas[0]
        rendered = server.post(f"{path}/render", **body)
        assert server.listed("blocks") == []
        ran = server.post(path, **body, return_token_ids=True)
        if path == CHAT:
            assert rendered["token_ids"] == ran["prompt_token_ids"]
        else:
            assert [r["token_ids"] for r in rendered] == [
                c["prompt_token_ids"] for c in ran["choices"]
            ]

    def test_a_response_renders_as_its_chat(self, replicas):
        rendered = replicas[0].post("/v1/responses/render", input="Hi")
        assert rendered == replicas[0].post(f"{CHAT}/render", **said("Hi"))

    @pytest.mark.parametrize(
        ("path", "body", "param"),
        [
            (CHAT, said("x" * 2000), "messages"),
            (COMPLETE, {"prompt": [-1]}, "prompt"),
            ("/v1/responses", {"input": "x" * 2000}, "input"),
        ],
    )
    def test_render_refuses_a_prompt_that_could_not_run(self, replicas, path, body, param):
        assert refusal(replicas[0].http.post(f"{path}/render", json=body))["param"] == param

    def test_discovery_needs_no_admin(self, replicas, keys):
        with replicas[0].caller(keys.tenant) as router:
            info = router.get("/get_server_info")
            assert (info["model_id"], info["kv_block_size"]) == ("tiny", 16)
            assert router.get("/kv_event_sources")["0"]["endpoint"].startswith("tcp://127.0.0.1:")
            assert router.get("/get_load") == {"load": 0}


def unused_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


@contextlib.contextmanager
def routing(replicas, key, *flags):
    if not shutil.which("vllm-router"):
        pytest.skip("vllm-router is not installed")
    command = ["vllm-router", "--host", "127.0.0.1", "--port", port := unused_port()]
    command += "--prometheus-host", "127.0.0.1", "--prometheus-port", unused_port()
    command += "--policy", "kv_aware", *flags, "--worker-urls", *(r.url for r in replicas)
    options = {"headers": {"Authorization": f"Bearer {key}"}, "timeout": 60, "trust_env": False}

    def ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return router.get("/health").is_success

    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as router,
    ):
        try:
            wait_for(ready)
            yield router
        finally:
            process.kill()


def named_sources(replicas):
    yield from ("--kv-event-model", "tiny")
    for replica in replicas:
        source = replica.get("/kv_event_sources")["0"]
        yield f"--kv-event-source={replica.url}={source['endpoint']}"
        yield f"--kv-event-replay-source={replica.url}={source['replay_endpoint']}"


@pytest.fixture(scope="module")
def router(two_servers, keys):
    """It holds no key of its own."""
    with routing(two_servers, keys.admin, *named_sources(two_servers)) as client:
        yield client


class TestBehindTheRouter:
    @staticmethod
    def follows_the_cache(router, replicas):
        """The router never saw these prompts, so only events can tell it where they are."""
        rng = random.Random()

        def finds_all():
            holders = [rng.choice(replicas) for _ in range(12)]
            bodies = [said(rng.randbytes(20).hex(), max_tokens=1) for _ in holders]
            for holder, body in zip(holders, bodies, strict=True):
                holder.post(CHAT, **body)
            usages = [router.post(CHAT, json=body).json()["usage"] for body in bodies]
            return all(u["prompt_tokens_details"]["cached_tokens"] > 40 for u in usages)

        return any(finds_all() for _ in range(10))  # events may be slower than the requests

    def test_with_its_sources_named_and_no_key(self, router, replicas):
        assert self.follows_the_cache(router, replicas)

    def test_with_a_tenants_key_to_discover_them(self, replicas, keys):
        with routing(replicas, keys.admin, "--api-key", keys.tenant) as router:
            assert self.follows_the_cache(router, replicas)

    @pytest.mark.parametrize(
        "body",
        [
            said("Hi", max_tokens=5, logprobs=True, return_hidden_states=True, cache_salt="s"),
            said("Hi", max_tokens=99, tools=[tool("time")], tool_choice="required", top_k=5),
        ],
    )
    def test_answers_are_a_replicas_own(self, router, replicas, body):
        def choices(http, **more):
            response = http.post(CHAT, json=body | more | {"seed": 1}).raise_for_status()
            last = events(response)[-1] if more else response.json()
            return re.sub(r"call_\w+", "", json.dumps(last["choices"]))

        assert choices(router) == choices(replicas[0].http)
        assert '"finish_reason": "' in choices(router, stream=True)

    def test_it_opens_nothing(self, router, replicas):
        replicas[0].hit(RULES)
        for path in ("/reset_prefix_cache", "/v1/cache/lookup"):  # it drops the caller's key
            assert router.post(path, json={"prompt": RULES}).status_code == 401
        stranger = {"Authorization": "Bearer wrong"}
        assert router.post(CHAT, json=said("Hi"), headers=stranger).status_code == 401
        router.post("/flush_cache")
        assert len(full_hashes(replicas[0])) == 5


class TestCommands:
    @pytest.fixture
    def run(self, replicas, keys):
        def run(*arguments, urls=None, status=0):
            urls = ",".join(urls or [replica.url for replica in replicas])
            env = {"KVLENS_URL": urls, "KVLENS_API_KEY": keys.admin}
            result = CliRunner().invoke(main, ["cache", *arguments], None, env, False)
            assert result.exit_code == status, result.output
            return json.loads(result.stdout) if "--json" in arguments else result

        return run

    @pytest.fixture
    def filled(self, replicas):
        """Both hold the first two blocks of RULES, and the second holds the rest."""
        first, second = replicas
        for server, prompt in ((first, RULES[:32]), (first, RULES[:32]), (second, RULES)):
            server.hit(prompt)
        return replicas

    def test_stats_add_up(self, run, filled):
        merged, own = run("stats", "--json"), [server.get("/v1/cache") for server in filled]
        assert [replica["answer"] for replica in merged["replicas"]] == own
        hit, asked = (sum(each[name] for each in own) for name in ("hit_tokens", "queried_tokens"))
        assert (merged["hit_tokens"], merged["hit_rate"]) == (hit, hit / asked)
        assert (merged["block_size"], merged["blocks"]["total"]) == (16, 128)
        group = own[0]["groups"][0]
        assert (
            merged["groups"][0].items()
            >= {"page_bytes": group["page_bytes"], "used_pages": 8}.items()
        )
        assert all(server.url in run("stats").stdout for server in filled)
        twice = ["--url", filled[0].url, "--url", f"{filled[0].url}/v1"]
        assert run("stats", "--json", *twice) == own[0]

    def test_lookup_says_who_holds_a_prefix(self, run, filled):
        found = run("lookup", RULES, "--json")
        assert (found["replica"], found["cached_tokens"]) == (filled[1].url, len(RULES))
        assert found["replicas"][0]["answer"]["cached_tokens"] == 32
        assert f"{filled[1].url} holds the longest prefix" in run("lookup", RULES).stdout

    def test_blocks_are_listed_once_and_in_pages(self, run, filled, monkeypatch):
        monkeypatch.setattr(limits, "LISTED", 4)
        urls, head = [server.url for server in filled], run("blocks", "--limit", "3", "--json")
        tail = run("blocks", "--after", head["data"][-1]["hash"][:12], "--json")
        assert (head["has_more"], tail["has_more"]) == (True, False)
        blocks = head["data"] + tail["data"]
        assert "".join(block["text"] for block in blocks) == RULES
        assert [block["held_by"] for block in blocks] == [urls] * 2 + [urls[1:]] * 4
        assert " 1,2 " in run("blocks", "--sort", "hits", "--limit", "1").stdout
        shown = run("blocks", blocks[4]["hash"][:12]).stdout
        assert urls[1] in shown and urls[0] not in shown
        assert len(run("blocks", "--parent", blocks[3]["hash"], "--json")["data"]) == 1
        assert "not the hash of a block" in run("blocks", "0" * 64, status=1).stderr

    def test_requests_are_merged_by_time(self, run, replicas):
        order = [replicas[index] for index in (0, 1, 1, 0)]
        ids = [server.complete("Hi", cache_salt="merged", max_tokens=1)["id"] for server in order]
        listed = run("requests", "--salt", "merged", "--after", ids[3], "--limit", "2", "--json")
        assert [row["id"] for row in listed["data"]] == [ids[2], ids[1]] and listed["has_more"]
        assert replicas[1].url in run("requests", "--salt", "merged").stdout
        assert run("requests", ids[1], "--salt", "merged", "--json")["replica"] == order[1].url

    def test_a_pin_goes_to_each(self, run, replicas):
        assert run("pin", RULES).stdout.count("Pinned 83 tokens") == 2
        pins = run("pin", "--list", "--json")
        assert pins["used_blocks"] == 12
        ended, kept = pins["data"]
        assert ended["replica"] in run("pin", "--delete", ended["id"]).stdout
        assert run("pin", "--list", "--json")["data"] == [kept]

    def test_clear_reaches_every_holder(self, run, filled):
        second, third = (block["hash"] for block in filled[1].listed("blocks")[1:3])
        assert "Give --yes" in run("clear", "--all", status=1).stderr
        assert run("clear", third[:12], "--yes", "--json")["deleted_blocks"] == 4
        assert run("clear", second, "--yes", "--json")["deleted_blocks"] == 2
        assert run("clear", "--mine", "--yes").stdout.count("Forgot 1 block.") == 2

    @pytest.mark.parametrize(
        "command",
        [
            "stats",
            "blocks",
            "lookup Be",
            "requests",
            "misses",
            "capacity",
            "pin Be",
            "clear --all -y",
        ],
    )
    def test_one_that_is_down_hides_no_other(self, run, filled, command):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            down = f"http://127.0.0.1:{closed.getsockname()[1]}"
            result = run(*command.split(), urls=[down, filled[1].url], status=1)
        assert filled[1].url in result.stdout
        assert result.stderr.count(f"No answer from {down}") == 1

    def test_a_deletion_that_a_tier_has_not_finished_is_a_failure(self, run, monkeypatch):
        pending = {"deleted_blocks": 1, "success": False, "pending_tiers": ["remote"]}
        call = Connection.call

        def with_its_tier_down(server, route, *name):
            return call(server, route, *name) | (pending if route.method != "GET" else {})

        monkeypatch.setattr(Connection, "call", with_its_tier_down)
        assert run("clear", "--all", "-y", "--json", status=1)["deleted_blocks"] == 2
        assert "from the remote tier" in run("clear", "--mine", "-y", status=1).stderr

    def test_a_shared_tier_is_counted_once(self, filled):
        def with_remote(server, state):
            stats = server.get("/v1/cache") | {"queried_tokens": 100}
            status = {"name": "remote", "state": state, "read_bytes": 5}
            status |= {"used_bytes": 70, "total_bytes": None}
            stats["tiers"].append({"name": "remote", "hit_tokens": 10, "status": status})
            return stats

        answers = {"a": with_remote(filled[0], "ok"), "b": with_remote(filled[1], "down")}
        tier = merging.stats(answers)["tiers"][1]
        assert tier["hit_rate"] == 0.1
        assert list(tier["status"].values()) == ["remote", "down", 10, 70, None]

    def test_what_all_refuse_is_said_once(self, run):
        (line,) = run("lookup", "x" * 2000, status=1).stderr.splitlines()
        assert "maximum context length" in line
        lines = run("stats", "--api-key", "wrong", status=1).stderr.splitlines()
        assert ["refused the API key" in line for line in lines] == [True, True, False]
