"""Mixed traffic with disconnects, on a small pool. Every answer must equal its cold one.

    python bench/soak.py [--minutes 20] [MODEL [FLAG ...]]

It fails on a 5xx, a changed answer, a dirty audit or growing memory. Any flags go to the server.
"""

import argparse
import contextlib
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from serving import SMOL, Server, serving

Case = tuple[str, dict[str, Any]]  # a path and a body
CLIENTS, CASES, POOL_TOKENS, HANG_UP_SHARE = 8, 72, 2048, 0.25
GROWTH_MIB = 16  # allowed from the third quarter to the last: the history of requests is filling
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
VARYING = {"id", "call_id", "created", "created_at", "completed_at", "usage", "prompt_cache_key"}
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 12}, "hard": {"type": "boolean"}},
    "required": ["topic", "hard"],
}


def cases(rng: random.Random) -> list[Case]:
    """Questions on a few shared documents, through every route that computes."""
    text = " ".join(" ".join(topics.values()).split())

    def passage(most: int) -> str:
        start = rng.randrange(len(text) - most)
        return text[start : start + rng.randint(most // 3, most)]

    documents, made = [passage(400) for _ in range(12)], []
    for index in range(CASES):
        document, question = rng.choice(documents), passage(60)
        messages = [{"role": "system", "content": document}, {"role": "user", "content": question}]
        prompt = {"prompt": f"{document}\n{question}"}
        reply = {"max_tokens": rng.choice([1, 16, 64]), "seed": index, "return_token_ids": True}
        reply |= {"temperature": rng.choice([0, 0.8]), "stream": rng.random() < 0.5}
        chat = reply | {"messages": messages}
        tool = {"type": "function", "function": {"name": "file", "parameters": SCHEMA}}
        form = {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}
        kinds = [
            (CHAT, chat),
            (CHAT, chat | {"n": 4, "logprobs": True, "frequency_penalty": 0.5, "stop": [". "]}),
            (CHAT, chat | {"response_format": form}),
            (CHAT, chat | {"messages": messages[1:], "tools": [tool], "tool_choice": "required"}),
            (COMPLETE, reply | prompt | {"echo": True, "logprobs": 2, "stream": False}),
            (COMPLETE, reply | prompt | {"ignore_eos": True, "max_tokens": 128}),
            ("/v1/responses", {"input": messages, "temperature": 0, "max_output_tokens": 24}),
            ("/v1/hidden_states", prompt | {"layers": [1, -1], "pooling": "last"}),
            ("/v1/embeddings", {"input": [document, prompt["prompt"]]}),
        ]
        made.append(kinds[index % len(kinds)])
    return made


def steady(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: steady(item) for key, item in value.items() if key not in VARYING}
    return [steady(item) for item in value] if isinstance(value, list) else value


def answer(http: httpx.Client, path: str, body: dict[str, Any]) -> Any:
    """What must not vary. How a stream is cut into chunks may."""
    response = http.post(path, json=body).raise_for_status()
    if not body.get("stream"):
        return steady(response.json())
    choices: dict[int, list[Any]] = {}
    *events, end = (line.removeprefix("data: ") for line in response.text.split("\n") if line)
    assert end == "[DONE]"
    for event in map(json.loads, events):
        for choice in event["choices"]:  # an error event has none
            tokens, text, _ = choices.get(choice["index"], ([], "", None))
            text += choice.get("text") or choice.get("delta", {}).get("content") or ""
            choices[choice["index"]] = [tokens + choice["token_ids"], text, choice["finish_reason"]]
    return choices


def hang_up(http: httpx.Client, path: str, body: dict[str, Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with (
        contextlib.suppress(httpx.ReadTimeout),
        http.stream("POST", path, json=body, timeout=httpx.Timeout(60, read=seconds)) as response,
    ):
        for _ in response.raise_for_status().iter_raw():
            if time.monotonic() > deadline:
                break


def client(server: Server, known: list[tuple[Case, Any]], seed: int, until: float) -> Counter[str]:
    rng, counts, seconds = random.Random(seed), Counter[str](), 1.0
    while (start := time.monotonic()) < until:
        (path, body), cold = rng.choice(known)
        body = body | {"cache_salt": rng.choice([None, None, "a"]), "prompt_cache_key": str(seed)}
        if (luck := rng.random()) < HANG_UP_SHARE:
            hang_up(server.http, path, body, rng.uniform(0.001, seconds))
            counts["cut short"] += 1
        elif luck < 0.995:
            counts["equal" if answer(server.http, path, body) == cold else "DIFFERENT"] += 1
            seconds = time.monotonic() - start
        else:
            server.http.delete("/v1/cache").raise_for_status()
            counts["deletions"] += 1
    return counts


def soak(server: Server, minutes: float) -> None:
    http, cold = server.http, {"cache_write": False}
    known = [
        ((path, body), answer(http, path, body | cold)) for path, body in cases(random.Random(0))
    ]
    assert http.get("/v1/cache").json()["hit_tokens"] == 0
    until, memory = time.monotonic() + 60 * minutes, []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, server, known, seed, until) for seed in range(CLIENTS)]
        while not any(future.done() for future in clients):
            time.sleep(minutes * 0.6)
            memory.append(sum(process.memory_info().rss for process in server.processes) / 2**20)
            http.get("/health").raise_for_status()
            assert http.get("/v1/cache/audit").json() == {"ok": True, "problems": []}
    counts = sum((future.result() for future in clients), Counter[str]())
    families = text_string_to_metric_families(http.get("/metrics").text)
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    quarters = [
        statistics.median(memory[len(memory) * i // 4 :][: len(memory) // 4]) for i in range(4)
    ]
    stats = http.get("/v1/cache").json()
    print("Requests:", dict(counts))
    print(f"Hit rate {stats['hit_rate']:.0%}; {stats['evictions']} evictions; {len(memory)} audits")
    for name in ("num_preemptions", "spec_decode_num_accepted_tokens"):
        print(f"{name}: {metrics[f'vllm:{name}_total']:.0f}")
    print("Resident MiB, by quarter:", *(f"{mib:.0f}" for mib in quarters))
    assert not counts["DIFFERENT"] and stats["bytes"]["in_use"] == 0
    assert quarters[3] - quarters[2] < GROWTH_MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with serving(options.model, "--cache-tokens", str(POOL_TOKENS), *options.flags) as server:
        soak(server, options.minutes)


if __name__ == "__main__":
    main()
