"""examples/export_hidden_states.py, stopped and started in every way."""

import fcntl
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support.server import PATIENCE

SCRIPT = str(Path(__file__).parents[2] / "examples/export_hidden_states.py")
ROWS = [{"prompt": f"Prompt é\u2028{number}"} for number in range(7)]
ROWS += [{"prompt": [1, 2, 3], "id": "ignored"}, {"messages": [{"role": "user", "content": "Hi"}]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
# Runs the script, and kills it at its Nth fsync. There is one before each rename, and one after.
KILLER = """
import itertools, os, runpy, sys
calls, fatal = itertools.count(1), int(sys.argv.pop(1))
os.fsync = lambda _: next(calls) == fatal and os.kill(os.getpid(), 9)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


class Job:
    def __init__(self, folder, monkeypatch):
        self.prompts, self.folder = folder / "prompts.jsonl", folder / "shards"
        self.arguments = [SCRIPT, str(self.prompts), str(self.folder), "--shard-prompts", "2"]
        self._monkeypatch = monkeypatch
        self.save(LINES)

    def save(self, lines):
        self.prompts.write_text("\n".join(lines), encoding="utf-8")

    def run(self, *flags):
        self._monkeypatch.setattr(sys, "argv", [*self.arguments, *flags])
        runpy.run_path(SCRIPT, run_name="__main__")

    def failure(self, *flags):
        with pytest.raises(SystemExit) as caught:
            self.run(*flags)
        return caught.value.code

    def files(self):
        return sorted(self.folder.glob("*.safetensors"))

    def tensors(self):
        pairs = [p for file in self.files() for p in safetensors.numpy.load_file(file).items()]
        assert len(dict(pairs)) == len(pairs), "a line is in two shards"
        return {name: tensor.tolist() for name, tensor in pairs}


@pytest.fixture
def job(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KVLENS_URL", server.url)
    return Job(tmp_path, monkeypatch)


def expected(server, numbers=range(1, 10), **body):
    tensors = {}
    for number, row in zip(numbers, ROWS, strict=False):
        (item,) = server.post("/v1/hidden_states", cache_write=False, **row, **body)["data"]
        named = item["hidden_states"] | {"token_ids": item["token_ids"]}
        tensors |= {f"{number}.{name}": value for name, value in named.items()}
    return tensors


def test_a_file_as_people_save_it_and_an_untouched_cache(job, server, capsys):
    job.prompts.write_bytes(("\ufeff" + " \r\n\r\n".join(LINES) + "\r\n").encode())
    job.run("--layers", "1,-1", "--pooling", "mean")
    assert job.tensors() == expected(server, range(1, 18, 2), layers=[1, -1], pooling="mean")
    assert "9/9" in capsys.readouterr().err
    assert server.get("/v1/cache")["blocks"]["cached"] == 0


def test_killed_before_and_after_a_shard_appears(job, server, capsys):
    for fatal, shards in ((3, 1), (4, 3)):
        command = [sys.executable, "-c", KILLER, str(fatal), *job.arguments]
        assert subprocess.run(command, timeout=PATIENCE).returncode == -signal.SIGKILL
        assert job.tensors() == expected(server, range(1, 2 * shards + 1))
    job.run()
    assert "3 of them from this run" in capsys.readouterr().out
    assert job.tensors() == expected(server)
    assert sorted(job.folder.iterdir()) == job.files()


def test_a_shard_that_is_damaged_or_deleted(job, server):
    job.run()
    second = job.files()[1]
    second.write_bytes(second.read_bytes()[:-1])
    assert job.failure().startswith(f"{second} is damaged")
    second.unlink()
    job.run()
    assert job.tensors() == expected(server)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": ', "not JSON"),
        ('{"prompt": "\\ud800"}', "not JSON"),
        ('{"text": "Hi"}', 'either "prompt" or "messages"'),
        ('{"prompt": ["a", "b"]}', "one prompt"),
        (json.dumps({"prompt": "a" * 2000}), "maximum context length"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named_and_can_be_mended(job, server, line, words):
    job.save([*LINES[:3], line, *LINES[4:]])
    message = job.failure()
    assert message.startswith(f"{job.prompts}, line 4: ")
    assert words in message
    job.save(LINES)
    job.run()
    assert job.tensors() == expected(server)


def test_a_change_stops_it(job):
    job.run()
    before = job.tensors()
    assert job.failure("--pooling", "last").startswith("The pooling has changed")
    assert job.failure("--layers", "all").startswith("The layer list has changed")
    for lines in (LINES[:-1], ["", *LINES], [LINES[1], *LINES[1:]]):
        job.save(lines)
        assert job.failure().startswith("The input has changed")
    assert job.tensors() == before


def test_shards_of_another_model_stop_it(job, server):
    job.run()
    with safetensors.safe_open(file := job.files()[0], "np") as shard:
        metadata = shard.metadata()
    assert server.complete("a", max_tokens=0)["system_fingerprint"] in metadata["model"]
    metadata["model"] = "org/tiny (fp_000000000000)"
    safetensors.numpy.save_file({"1.-1": np.zeros(1), "2.-1": np.zeros(1)}, file, metadata)
    assert job.failure().startswith("The model has changed")


def test_two_jobs_cannot_share_a_folder(job):
    job.folder.mkdir()
    fcntl.flock(handle := os.open(job.folder, os.O_RDONLY), fcntl.LOCK_EX)
    assert job.failure().startswith("Another job")
    os.close(handle)
