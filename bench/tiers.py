"""Times a long prompt's first token: cold, after a restart, and on a second replica.

    python bench/tiers.py [MODEL]

It needs valkey-server on the PATH, and prints Markdown for docs/tiers.md. Nothing else should be
running. No server has --always-load, so each loads only what it expects to gain from.
"""

import contextlib
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from serving import SMOL, Server, serving

MODEL = sys.argv[1] if sys.argv[1:] else SMOL
TOKENS, PROMPTS, PATH = 3000, 3, "/v1/completions"
ALONE = 20  # tokens that a stream gets before the prompt is sent
start = partial(serving, MODEL, "--cache-tokens", "16384", "--speculator", "off")


class Reply(NamedTuple):
    milliseconds: float
    cached_tokens: int
    choices: object


def lower_tiers(server: Server) -> list[Any]:
    return server.http.get("/v1/cache").json()["tiers"][1:]


def first_tokens(server: Server, prompts: list[list[int]]) -> list[Reply]:
    server.milliseconds(PATH, {"prompt": "Hello", "max_tokens": 1})
    replies = []
    for prompt in prompts:
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
        began = time.perf_counter()
        reply = server.http.post(PATH, json=body).raise_for_status().json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        replies.append(Reply((time.perf_counter() - began) * 1e3, cached, reply["choices"]))
        while any(tier["status"]["pending_writes"] for tier in lower_tiers(server)):
            time.sleep(0.05)
    return replies


def beside_a_stream(server: Server, prompt: list[int]) -> str:
    """What a stream notices while the prompt comes in."""
    body = {"prompt": "Once", "max_tokens": 400, "ignore_eos": True, "stream": True}
    times, reply = [], None
    with ThreadPoolExecutor() as thread, server.http.stream("POST", PATH, json=body) as stream:
        for _ in filter(None, stream.iter_lines()):
            times.append(time.perf_counter() * 1e3)
            if len(times) == ALONE:
                reply = thread.submit(
                    server.milliseconds, PATH, {"prompt": prompt, "max_tokens": 1}
                )
            if reply and reply.done():
                break
    gaps = [after - before for before, after in pairwise(times)]
    usual, longest = statistics.median(gaps[: ALONE - 1]), max(gaps[ALONE - 1 :])
    return f"{reply.result():.0f} | {usual:.0f} | {longest:.0f}"


@contextlib.contextmanager
def valkey() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["valkey-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield f"valkey://127.0.0.1:{port}"
        finally:
            process.kill()


def main() -> None:
    random.seed(0)
    prompts = [[100 + n, *random.choices(range(100, 30000), k=TOKENS - 1)] for n in range(PROMPTS)]
    rows: dict[str, list[Reply]] = {}
    with start() as server:
        rows["Cold, with no tier"] = cold = first_tokens(server, prompts)
        rows["In the pool"] = first_tokens(server, prompts)
        streams = {"Computed": beside_a_stream(server, prompts[0][::-1])}
    with tempfile.TemporaryDirectory() as folder:
        for label in ("Cold, writing to disk", "From disk, after a restart"):
            with start("--disk-cache", folder) as server:
                rows[label] = first_tokens(server, prompts)
        with start("--disk-cache", folder) as server:
            streams["From disk"] = beside_a_stream(server, prompts[0])
    with valkey() as url, start("--remote-cache", url) as one, start("--remote-cache", url) as two:
        rows["Cold, writing to Valkey"] = first_tokens(one, prompts)
        rows["From Valkey, on a second replica"] = first_tokens(two, prompts)

    print("| First token | Cached tokens | Median, ms | Slowest, ms | Times sooner |")
    print("|---" * 5 + "|")
    base = statistics.median(reply.milliseconds for reply in cold)
    for label, replies in rows.items():
        assert [reply.choices for reply in replies] == [reply.choices for reply in cold], label
        times = [reply.milliseconds for reply in replies]
        cached, median = min(reply.cached_tokens for reply in replies), statistics.median(times)
        print(f"| {label} | {cached} | {median:.0f} | {max(times):.0f} | {base / median:.1f} |")
    print("\n| Beside a stream, ms | First token | The stream's usual gap | Its longest gap |")
    print("|---" * 4 + "|")
    for label, cells in streams.items():
        print(f"| {label} | {cells} |")


if __name__ == "__main__":
    main()
