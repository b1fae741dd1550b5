"""What the benchmarks share: a server on loopback, text to send it, and tables of results."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import httpx
import psutil
from tokenizers import Tokenizer

from kvlens.app.hub import model_folder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS, CHAT, HIDDEN = "/v1/completions", "/v1/chat/completions", "/v1/hidden_states"
SPECK = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
SPECK |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 65536}


class Server(NamedTuple):
    http: httpx.Client
    processes: list[psutil.Process]
    start_seconds: float

    def milliseconds(
        self, path: str, body: dict[str, Any] | None = None, method: str | None = None
    ) -> float:
        """From a request that is already encoded, to an answer that is not yet parsed."""
        request = self.http.build_request(method or ("POST" if body else "GET"), path, json=body)
        start = time.perf_counter()
        response = self.http.send(request)
        assert response.is_success, response.text
        return (time.perf_counter() - start) * 1e3


@contextlib.contextmanager
def serving(model: str, *flags: str, **variables: str) -> Iterator[Server]:
    command = [sys.executable, "-P", "-m", "kvlens", "serve", model, "--port", "0", *flags]
    start = time.perf_counter()
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | variables)
        try:
            while not (ready := re.search(r"Serving .* at (\S+)\n", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.05)
            seconds, parent = time.perf_counter() - start, psutil.Process(process.pid)
            options = {"timeout": 600, "trust_env": False, "limits": httpx.Limits()}
            with httpx.Client(base_url=ready[1], **options) as http:
                yield Server(http, [parent, *parent.children()], seconds)
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def serving_speck(*flags: str) -> Iterator[Server]:
    """A random model with SmolLM2's tokenizer, so small that all else stands out."""
    with tempfile.TemporaryDirectory() as folder:
        for path in model_folder(SMOL, with_weights=False).glob("*.json"):
            shutil.copyfile(path, Path(folder, path.name))
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | SPECK))
        with serving(folder, "--load-format", "dummy", *flags) as server:
            yield server


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(model_folder(SMOL, with_weights=False) / "tokenizer.json"))


@cache
def corpus() -> list[int]:
    return tokenizer().encode("\n".join(topics.values())).ids


def passage(length: int) -> list[int]:
    """Real text, after two random tokens, so that no two passages share a prefix."""
    start = random.randrange(len(corpus()) - length)
    return random.sample(range(100, 49000), 2) + corpus()[start : start + length - 2]


def prose(length: int) -> str:
    return tokenizer().decode(passage(length))


def record(count: int, **of_each: Any) -> dict[str, Any]:
    """The schema of an object with this many strings."""
    fields = {f"field_{at}": {"type": "string", **of_each} for at in range(count)}
    return {"type": "object", "properties": fields, "required": [*fields]}


def tools(count: int, parameters: dict[str, Any]) -> dict[str, Any]:
    """A chat's fields, for a call of one of this many."""
    functions = (
        {"name": f"f{at}", "parameters": parameters, "strict": True} for at in range(count)
    )
    return {"tools": [{"function": each} for each in functions], "tool_choice": "required"}


def print_table(head: list[str], rows: Iterable[Iterable[str | float]]) -> None:
    """As Markdown, each row as soon as it is measured."""

    def cell(value: str | float) -> str:
        return value if isinstance(value, str) else f"{value:,.{int(value < 10)}f}"

    print("\n|", " | ".join(head), "|\n" + "|---" * len(head) + "|")
    for row in rows:
        print("|", " | ".join(map(cell, row)), "|", flush=True)


def chosen(sections: dict[str, Callable[..., None]]) -> list[Callable[..., None]]:
    """Those that the command line names, or all."""
    if unknown := set(sys.argv[1:]) - sections.keys():
        sys.exit(f"There is no section {min(unknown)}. There are: {', '.join(sections)}.")
    return [sections[name] for name in sys.argv[1:] or sections]
