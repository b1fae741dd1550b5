"""A server that cannot start says why, with no traceback."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from support.server import COMMAND, PATIENCE, byte_model


def failure(*arguments, **variables):
    defaults = {"KVLENS_PORT": "0", "KVLENS_CACHE_TOKENS": "64", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [*COMMAND, *arguments],
        env=os.environ | defaults | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode in (1, 2)
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "Give --api-key, --api-keys-file, or --no-auth"),
        (["--host", "a..b", "--no-auth"], "Cannot use a..b"),
        (["--api-key", " "], "--api-key is empty"),
        (["--api-keys-file", "missing.toml"], "Cannot read --api-keys-file missing.toml"),
        (["--pin-quota", "0.6"], "--pin-quota"),
        (["--block-size", "24"], "--block-size"),
        (["--cache-memory", "lots"], "such as 4GiB"),
        (["--cache-memory", "1GiB"], "either --cache-memory or --cache-tokens"),
        (["--hidden-layers", "a"], "such as 8,16"),
        (["--max-model-len", "5000"], "--max-model-len 5000 is more than 1024"),
    ],
)
def test_a_bad_flag(flags, cause):
    assert cause in failure(byte_model(), *flags)


def test_a_flag_is_also_a_variable():
    assert "--max-num-seqs" in failure(byte_model(), KVLENS_MAX_NUM_SEQS="0")


def test_a_missing_model(tmp_path):
    assert "is no folder, and no Hugging Face id" in failure(tmp_path / "missing")
    assert "Check the name" in failure("nobody/nothing")
    assert "config.json" in failure(tmp_path)


def test_an_unknown_architecture(tmp_path):
    folder = shutil.copytree(byte_model(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "novel"}))
    assert "Unknown architecture novel. Known: " in failure(folder)


def test_a_port_taken_while_the_model_loads():
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        flags = ["--port", str(rival.getsockname()[1]), "--cache-tokens", "64"]
        command = [*COMMAND, byte_model(), *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert any("Loading" in line for line in process.stderr)
            rival.listen()
            log = process.stderr.read()
    assert "already in use" in log
    assert "Traceback" not in log


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = failure(byte_model(), "--port", str(taken.getsockname()[1]))
    assert "already in use" in line and "give another --port" in line
