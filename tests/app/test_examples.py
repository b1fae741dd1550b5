"""Each example runs as a user would run it, against a real model unless it trains one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import SMOL, real
from support.heads import speculators_logits, speculators_model
from support.server import PATIENCE, byte_model, serving

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = "examples-key"


@pytest.fixture(scope="module")
def smol():
    with serving(real(SMOL), key=KEY) as server:
        yield server


def run_example(server, name, *arguments):
    result = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py", *arguments],
        env=os.environ | {"KVLENS_URL": f"{server.url}/v1/", "KVLENS_API_KEY": KEY},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def printed(smol, request):
    """The output of the script that the test is named after."""
    smol.post("/reset_prefix_cache")
    return run_example(smol, request.node.name.removeprefix("test_"))


def hits(printed):
    """Each request's (cached, prompt) tokens."""
    return [(int(a), int(b)) for a, b in re.findall(r"\[(\d+) of (\d+) tokens cached]", printed)]


def test_each_script_is_listed_and_tested():
    listed = re.findall(r"\[(\w+)\.py]", (EXAMPLES / "README.md").read_text())
    assert sorted(listed) == sorted(script.stem for script in EXAMPLES.glob("*.py"))
    elsewhere = {"test_export_hidden_states"}  # in test_export.py
    assert {f"test_{name}" for name in listed} <= globals().keys() | elsewhere


def test_chat(printed):
    first, second, third = hits(printed)
    assert first[0] == 0
    assert second[0] > first[1]  # the reply hits too
    assert third[0] > second[1]
    assert "Paris" in printed


def test_fix_hit_rate(printed):
    before, after = map(int, re.findall(r"Hit rate with \w+: (\d+)%", printed))
    assert before < 15
    assert after > 55
    assert "diverged: The system prompt has a value that changes" in printed
    assert re.search(r"- '\d\d:.*\n  \+ '\d\d:", printed)


def test_multiple_choice(printed):
    assert [0 < total - cached <= 3 for cached, total in hits(printed)] == [True] * 4
    assert printed.endswith("Best: Tokyo\n")


def test_hidden_states(printed):
    assert hits(printed) == [(27, 28), (0, 28)]  # nothing was computed from the last token
    assert "Shape (28, 576)" in printed
    assert printed.endswith("The same bits: True\n")


def test_pin_and_watch(printed, smol):
    ((cached, _),) = hits(printed)
    assert f"Pinned {cached} tokens" in printed
    assert f"Event: stored, {cached} tokens\nEvent: hit, {cached} tokens\nUnpinned\n" in printed
    assert smol.get("/v1/cache/pins")["data"] == []


@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_train_eagle(tmp_path):
    folder, prompts, held_out = (tmp_path / name for name in ("head", "prompts", "held-out"))
    for path, count in ((prompts, 108), (held_out, 8)):
        path.write_text("".join(f'{{"prompt": "Count to {n}."}}\n' for n in range(count)))
    flags = "--held-out", held_out, "--max-tokens", "24", "--draft-vocab", "250"
    with serving(byte_model(), "--hidden-layers", "0,2", key=KEY) as server:
        run_example(server, "train_eagle", folder, *flags, "--samples", "4", "--epochs", "1")
        held = set(tmp_path.glob("head-data/*"))
        printed = run_example(server, "train_eagle", folder, *flags, "--prompts", prompts)
    assert "0 of 100 replies are in" in printed  # none of those held out
    assert "8 of 8 replies are in" in printed
    reported = [int(count) for count in re.findall(r"Depth \d: (\d+) of", printed)]
    assert reported[2] > 0

    # The package's own model, given the saved head, accepts the same drafts.
    model, accepted = speculators_model(folder), torch.zeros(3)
    for sample in map(load_file, held):
        tokens, start = sample["tokens"], int(sample["reply_start"])
        if b"Count to" in bytes(tokens[tokens < 256].tolist()) and len(tokens) > start + 3:
            states = torch.cat([sample["0"], sample["2"]], 1).float()
            logits = torch.stack(speculators_logits(model, tokens.tolist(), states, 3), 1)
            right = logits[start - 1 : -3].argmax(2) == tokens[start + 1 :].unfold(0, 3, 1)
            accepted += right.cumprod(1).sum(0)
    assert accepted.tolist() == pytest.approx(reported, abs=1)
