"""Tiers as a user meets them: through `kvlens serve`, its routes, its metrics and its log."""

import psutil
from click.testing import CliRunner

from kvlens.app.cli import main
from support.engines import tokens
from support.server import block_hashes, byte_model, serving, wait_for
from support.tiers import PASSWORD

BODY = {"max_tokens": 6, "seed": 1, "logprobs": 2, "return_hidden_states": True}
ON_DISK, IN_VALKEY = ([token % 256 for token in tokens(300, seed)] for seed in (1, 2))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def lower(server):
    return {tier["name"]: tier for tier in server.get("/v1/cache")["tiers"][1:]}


def command(server, *arguments):
    return CliRunner().invoke(main, ["cache", *arguments], env={"KVLENS_URL": server.url})


def test_a_restart_and_a_second_replica(tmp_path, valkey, monkeypatch):
    monkeypatch.setenv("KVLENS_REMOTE_CACHE", valkey.url)
    flags = "--disk-cache", str(tmp_path), "--always-load"
    with serving(byte_model(), *flags) as first:
        wanted = [first.complete(IN_VALKEY, **BODY)]
        wait_for(lambda: not any(t["status"]["pending_writes"] for t in lower(first).values()))
        for path in tmp_path.glob("*/entries/*"):
            path.unlink()
        wanted.append(first.complete(ON_DISK, **BODY))  # and SIGTERM follows at once

    with serving(byte_model(), *flags) as server:
        found = server.post("/v1/cache/lookup", prompt=[*ON_DISK[:150], 256])
        assert (found["cached_tokens"], found["loadable_tokens"]) == (0, 150)
        assert (found["miss"]["position"], found["miss"]["reason"]) == (150, "new")
        for prompt, before, tier in zip(
            (IN_VALKEY, ON_DISK), wanted, ("remote", "disk"), strict=True
        ):
            reply = server.complete(prompt, **BODY)
            assert (cached(before), cached(reply), reply["choices"]) == (0, 300, before["choices"])
            request = server.get(f"/v1/cache/requests/{reply['id']}")
            assert (request["tier"], request["loaded_tokens"]) == (tier, {tier: 300})
            assert request["miss"] is None
            assert server.get(f"/v1/cache/blocks/{block_hashes(prompt)[3]}")["loaded_from"] == tier
        assert server.hit(ON_DISK[:100]) == 100

        stats, metrics = server.get("/v1/cache"), server.metrics()
        served = {tier["name"]: tier["hit_tokens"] for tier in stats["tiers"]}
        assert (stats["hit_tokens"], served) == (700, {"device": 100, "disk": 300, "remote": 300})
        assert metrics["vllm:prefix_cache_hits_total"] == 100
        assert metrics["vllm:external_prefix_cache_hits_total"] == 600
        assert metrics["vllm:external_prefix_cache_queries_total"] == 600
        assert (metrics["kvlens_hit_tokens_total"], metrics["kvlens_tier_up"]) == (700, 2)
        assert metrics["kvlens_tier_faults_total"] == 0
        rows = [line.split() for line in command(server, "stats").stdout.splitlines()]
        assert [row[:3] for row in rows if row[:1] == ["disk"]] == [["disk", "300", "42.9%"]]
        assert "hit (from disk)" in command(server, "requests").stdout

        assert server.delete(f"/v1/cache/blocks/{block_hashes(ON_DISK)[2]}")["success"]
        assert server.hit(ON_DISK, cache_write=False) == 32
        wait_for(lambda: server.engine.status() == psutil.STATUS_SLEEPING)  # it does not spin

        valkey.kill()
        wait_for(lambda: server.metrics()["kvlens_tier_up"] == 1)  # with no request
        assert server.get("/health") and server.metrics()["kvlens_tier_faults_total"] > 0
        reset = server.http.post("/reset_prefix_cache")
        assert (reset.status_code, reset.json()["pending_tiers"]) == (202, ["remote"])
        reply = server.complete(IN_VALKEY, **BODY)
        assert (cached(reply), reply["choices"]) == (0, wanted[0]["choices"])
        assert "Last fault of remote" in command(server, "stats").stdout
        assert "The remote tier has a fault" in server.log and "Traceback" not in server.log
        shown = [
            server.http.get(path).text for path in ("/v1/cache", "/metrics", "/get_server_info")
        ]
        assert PASSWORD not in " ".join([server.log, *shown, *server.engine.cmdline()])
