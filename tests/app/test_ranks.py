"""Servers of several ranks: on one host and under torchrun, and how they end."""

import contextlib
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from kvlens.app.cli import main
from support.heads import tiny_head
from support.server import (
    COMMAND,
    PATIENCE,
    Server,
    block_hashes,
    byte_model,
    events,
    serving,
    wait_for,
)

BOTH = "--tensor-parallel-size", "2", "--decode-context-parallel-size", "2"
FIRST, SECOND = [7] * 150 + [8] * 400, [7] * 150 + [9] * 400
ASKED = {
    "max_tokens": 12,
    "temperature": 0,
    "logprobs": 3,
    "prompt_logprobs": 1,
    "ignore_eos": True,
}
ASKED |= {"return_token_ids": True}
STREAM = {"prompt": "Hi", "max_tokens": 20, "ignore_eos": True, "stream": True}


def ask(server, prompt):
    reply = server.complete(prompt, **ASKED)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def check_the_common_prefix(server):
    """Returns the cold answer to the second prompt."""
    assert ask(server, FIRST)[0] == 0
    hit, warm = ask(server, SECOND)
    listed = {block["hash"] for block in server.listed("blocks", limit=1000)}
    assert hit == 150 and listed >= {*block_hashes(FIRST)[:34], *block_hashes(SECOND)[:34]}
    with server.caller(salt="cold") as other:
        assert ask(other, SECOND) == (0, warm)
    return warm


def ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def addresses(processes):
    return {c.laddr.ip.removeprefix("::ffff:") for p in processes for c in p.net_connections()}


def test_a_head_and_a_disk_until_sigterm_then_until_a_rank_dies_in_a_step(tmp_path):
    flags = [*BOTH, "--disk-cache", str(tmp_path), "--always-load"]
    flags += ["--speculator", str(tiny_head("deepseek")), "--num-speculative-tokens", "3"]
    with serving(byte_model("deepseek"), *flags) as server:
        cold = check_the_common_prefix(server)
        assert server.metrics()["vllm:spec_decode_num_drafts_total"] > 0
        ranks = server.engine, *server.engine.children()
        assert len(ranks) == 2 and addresses(ranks) == {"127.0.0.1"}
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        wait_for(lambda: all(map(ended, ranks)))
        assert "ERROR" not in server.log and "Traceback" not in server.log

    with serving(byte_model("deepseek"), *flags) as server:
        assert ask(server, SECOND) == (550, cold)
        (follower,) = server.engine.children()
        follower.suspend()
        with server.http.stream("POST", "/v1/completions", json=STREAM) as reply:
            server.get("/health")  # a later request, so that rank 0 has had the first
            follower.kill()
            reply.read()
        assert [event["error"]["type"] for event in events(reply)] == ["server_error"]
        assert server.process.wait(PATIENCE) == 1 and ended(server.engine)
        assert "Rank 1 has stopped" in server.log and "Traceback" not in server.log


def test_a_rank_that_dies_at_start():
    command = [*COMMAND, str(byte_model()), "--port", "0", *BOTH[:2]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            root = psutil.Process(process.pid)
            wait_for(lambda: [p for engine in root.children() for p in engine.children()])[0].kill()
            log = process.communicate(timeout=PATIENCE)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and "Rank 1 has stopped" in log and "Traceback" not in log


@contextlib.contextmanager
def two_nodes(folder, models, *flags):
    """Each node's torchrun, and its log."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = []
    try:
        for rank, model in enumerate(models):
            command = [sys.executable, "-P", "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            command += ["-m", "kvlens", "serve", str(model), "--port=0", "--cache-tokens=4096"]
            with (log := folder / f"{rank}.log").open("w") as file:
                process = subprocess.Popen([*command, *flags], stdout=file, stderr=file, cwd=folder)
            nodes.append((process, log))
        yield nodes
    finally:
        for process, _ in nodes:
            if process.poll() is None:
                for member in psutil.Process(process.pid).children(recursive=True):
                    member.kill()
            process.kill()
            process.wait()


def test_two_torchrun_nodes_serve_until_an_idle_rank_dies(tmp_path):
    with two_nodes(tmp_path, [byte_model("deepseek")] * 2, *BOTH) as nodes:
        server = Server(*nodes[0], key=None)
        with server.http, server.openai:
            check_the_common_prefix(server)
        ranks = [p for node, _ in nodes for p in psutil.Process(node.pid).children(recursive=True)]
        assert len(ranks) == 3 and addresses(ranks) == {"127.0.0.1"}
        ranks[1].kill()  # rank 0's engine
        assert [node.wait(PATIENCE) for node, _ in nodes] == [1, 1]
        assert all(map(ended, ranks)) and "Rank 0 has stopped" in nodes[1][1].read_text()


@pytest.mark.sweep
def test_a_node_with_other_weights_is_refused(tmp_path):
    weights = shutil.copytree(byte_model(), tmp_path / "model") / "model.safetensors"
    data = weights.read_bytes()
    weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with two_nodes(tmp_path, [byte_model(), weights.parent], *BOTH[:2]) as nodes:
        for node, log in nodes:
            assert node.wait(PATIENCE) == 1
            assert "Rank 1 has another config.json or other weights" in log.read_text()


def test_torchruns_ranks_must_be_the_layouts():
    given = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    given |= dict.fromkeys(["RANK", "LOCAL_RANK", "TORCHELASTIC_RESTART_COUNT"], "0")
    given |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    result = CliRunner().invoke(main, ["serve", str(byte_model()), "--port", "0"], env=given)
    assert "torchrun started 2 ranks, but --tensor-parallel-size is 1." in result.output
