"""Two replicas behind vllm-router, with a key: multi-turn chat under each policy, then a kill.

    python bench/router.py [MODEL] [--cache-tokens N]

It needs `vllm-router` on PATH, and prints Markdown for docs/scaling.md. Hit rates need no quiet
machine; times do.
"""

import argparse
import asyncio
import contextlib
import json
import random
import secrets
import socket
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

import httpx
from serving import SMOL, Server, serving

POLICIES = "round_robin", "cache_aware", "kv_aware"
CHATS, TURNS, CLIENTS = 10, 5, 2
SYSTEM_WORDS, DOCUMENT_WORDS, QUESTION_WORDS, REPLY_TOKENS = 60, 300, 30, 12
STREAMS, LATER_REQUESTS = 8, 20  # at the kill, and after it
WORDS = "time year people way day man thing life child world school state family hand part place"
KEY = secrets.token_hex(16)
AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}
ANY_PORT = "tcp://127.0.0.1:0"
EVENTS = {"enable_kv_cache_events": True, "endpoint": ANY_PORT, "replay_endpoint": ANY_PORT}

Messages = list[dict[str, str]]


class Turn(NamedTuple):
    follows: bool  # an earlier turn of its chat
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def words(count: int, seed: str) -> str:
    return " ".join(random.Random(seed).choices(WORDS.split(), k=count))


def unused_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@contextlib.contextmanager
def routing(policy: str, replicas: list[Server]) -> Iterator[str]:
    """Gives the router's URL. It has no key, so it is told where the events are."""
    urls, port = [str(replica.http.base_url) for replica in replicas], unused_port()
    command = ["vllm-router", "--policy", policy, "--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", unused_port()]
    command += ["--cb-failure-threshold", "3"]  # or cache_aware spends every retry on a dead one
    for url, replica in zip(urls, replicas, strict=True) if policy == "kv_aware" else ():
        source = replica.http.get("/kv_event_sources").json()["0"]
        command += ["--kv-event-model", "model", f"--kv-event-source={url}={source['endpoint']}"]
        command += [f"--kv-event-replay-source={url}={source['replay_endpoint']}"]
    with subprocess.Popen([*command, "--worker-urls", *urls], stdout=subprocess.DEVNULL) as router:
        try:
            while True:
                assert router.poll() is None, "the router has exited"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            router.kill()


async def chunks(http: httpx.AsyncClient, messages: Messages, tokens: int) -> AsyncIterator[Any]:
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


async def converse(http: httpx.AsyncClient) -> tuple[list[Turn], list[Messages]]:
    """The chats take their turns in a shuffled order, which is the same for every policy."""
    chats = [[{"role": "system", "content": words(SYSTEM_WORDS, "")}] for _ in range(CHATS)]
    order = random.Random(0).sample([*range(CHATS)] * TURNS, CHATS * TURNS)
    locks, turns = [asyncio.Lock() for _ in chats], []

    async def take_turn(number: int, messages: Messages) -> Turn:
        follows, seed = len(messages) > 1, f"{number} {len(messages)}"
        question = words(QUESTION_WORDS if follows else DOCUMENT_WORDS, seed)
        messages.append({"role": "user", "content": question})
        start, arrivals, reply = time.perf_counter(), [], ""
        async for chunk in chunks(http, messages, REPLY_TOKENS):
            arrivals.append(time.perf_counter() - start)
            reply += "".join(choice["delta"].get("content", "") for choice in chunk["choices"])
        messages.append({"role": "assistant", "content": reply})
        cached = chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Turn(follows, arrivals[0], chunk["usage"]["prompt_tokens"], cached)

    async def client() -> None:
        while order:
            async with locks[number := order.pop()]:
                turns.append(await take_turn(number, chats[number]))

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return turns, chats


async def kill_one(http: httpx.AsyncClient, replicas: list[Server]) -> str:
    async def completes(stream: AsyncIterator[Any]) -> bool:
        with contextlib.suppress(httpx.HTTPError):
            return any([chunk.get("usage") async for chunk in stream])
        return False

    def ask(seed: int, tokens: int) -> AsyncIterator[Any]:
        return chunks(http, [{"role": "user", "content": words(80, str(seed))}], tokens)

    streams = [ask(seed, 150) for seed in range(STREAMS)]
    await asyncio.gather(*map(anext, streams))
    loads = [replica.http.get("/get_load").json()["load"] for replica in replicas]
    for process in replicas[loads.index(max(loads))].processes:
        process.kill()
    later = [await completes(ask(seed, 1)) for seed in range(LATER_REQUESTS)]
    lost = [await completes(stream) for stream in streams].count(False)
    return f"{max(loads)} of {STREAMS} | {lost} | {later.count(False)} of {LATER_REQUESTS}"


async def measure(url: str, replicas: list[Server]) -> tuple[list[Turn], list[Messages], str]:
    options: dict[str, Any] = {"headers": AUTHORIZATION, "timeout": 600, "trust_env": False}
    async with httpx.AsyncClient(base_url=url, **options) as http:
        return *await converse(http), await kill_one(http, replicas)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--cache-tokens", default="16384", help="of each replica")
    given = parser.parse_args()
    flags = ["--threads", "1", "--cache-tokens", given.cache_tokens, "--speculator", "off"]
    flags += ["--kv-events-config", json.dumps(EVENTS)]
    print("| Policy | Hit rate | First token, later turns: median | Mean | Sooner, by the mean |")
    print("|---|---|---|---|---|")
    means, transcripts, kills = [], [], []
    for policy in POLICIES:
        with contextlib.ExitStack() as stack:
            replicas = [
                stack.enter_context(serving(given.model, *flags, KVLENS_API_KEY=KEY)) for _ in "ab"
            ]
            for replica in replicas:
                replica.http.headers.update(AUTHORIZATION)
            url = stack.enter_context(routing(policy, replicas))
            turns, chats, kill = asyncio.run(measure(url, replicas))
        rate = sum(t.cached_tokens for t in turns) / sum(t.prompt_tokens for t in turns)
        times = [turn.first_token_seconds * 1e3 for turn in turns if turn.follows]
        means.append(statistics.mean(times))
        transcripts.append(chats)
        kills.append(f"| `{policy}` | {kill} |")
        cells = f"{statistics.median(times):.0f} ms | {means[-1]:.0f} ms"
        print(f"| `{policy}` | {rate:.1%} | {cells} | {means[0] / means[-1]:.1f}x |", flush=True)
    print("\n| Policy | Streams on the killed replica | Streams lost | Later requests lost |")
    print("|---|---|---|---|", *kills, sep="\n")
    assert all(chats == transcripts[0] for chats in transcripts), "routing changed a reply"


if __name__ == "__main__":
    main()
