"""Times one stream with each speculator, beside `--speculator off`.

    python bench/speculation.py [EAGLE_HEAD [PROMPTS.jsonl]]

The servers are up at once, and take turns. It prints Markdown for docs/performance.md. Nothing
else should be running.
"""

import contextlib
import inspect
import json
import random
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from serving import SMOL, Server, serving

Body = dict[str, Any]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for pancakes.",
    "What caused the fall of the Roman Empire?",
    "Write a short letter to a landlord about a broken heater.",
    "How do vaccines work?",
]


def chat(question: str, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": question}], "temperature": 0} | fields


def copying(text: str) -> Body:
    """The reply has begun to repeat the text, and is left to go on."""
    body = chat(f"Copy this text exactly.\n\n{text}", continue_final_message=True)
    body["messages"].append({"role": "assistant", "content": text[: text.index(" ", 30)]})
    return body


def workloads(questions: list[str]) -> dict[str, list[Body]]:
    words = " ".join(topics.values()).split()
    starts = random.Random(0).sample(range(len(words) - 150), 4)
    code = (inspect.getsource(f) for f in (textwrap.indent, json.load, random.Random.shuffle))
    greedy = [chat(question) for question in questions]
    return {
        "Copies prose": [copying(" ".join(words[start : start + 150])) for start in starts],
        "Copies code": [{"prompt": f"{text}\n\n{text[:60]}", "temperature": 0} for text in code],
        "Chat, greedy": greedy,
        "The same requests again": greedy,
        "Chat, sampled": [
            chat(q, temperature=0.8, top_k=40, seed=1, cache_salt="2") for q in questions
        ],
    }


def generate(server: Server, body: Body) -> tuple[list[int], float, float]:
    """The reply, the seconds that it took, and those of them after its first token."""
    body = body | {"max_tokens": 160, "stream": True, "return_token_ids": True}
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    tokens, times = [], [time.perf_counter()]
    with server.http.stream("POST", path, json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
                times.append(time.perf_counter())
    return tokens, times[-1] - times[0], times[-1] - times[1]


def draft_counts(server: Server) -> Counter[str]:
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return Counter({s.name.removeprefix("vllm:spec_decode_num_"): s.value for s in samples})


def race(servers: dict[str, Server], label: str, bodies: list[Body]) -> None:
    before = {name: draft_counts(server) for name, server in servers.items()}
    whole, decoding, tokens = Counter[str](), Counter[str](), 0
    for body in bodies:
        results = {name: generate(server, body) for name, server in servers.items()}
        tokens += len(results["off"][0])
        for name, (reply, seconds, after_first) in results.items():
            assert reply == results["off"][0], "speculation changed a reply"
            whole[name] += seconds
            decoding[name] += after_first
    for name in list(servers)[1:]:
        counts = draft_counts(servers[name]) - before[name]
        accepted = counts["accepted_tokens_total"] / max(counts["draft_tokens_total"], 1)
        print(
            f"| {label} | {name} | {tokens / decoding['off']:.0f} | {accepted:.0%}",
            f"| {decoding['off'] / decoding[name]:.2f} | {whole['off'] / whole[name]:.2f} |",
        )


def main(head: str | None = None, prompts: str | None = None) -> None:
    questions = QUESTIONS
    if prompts:
        lines = Path(prompts).read_text("utf-8-sig").splitlines()
        questions = [json.loads(line)["prompt"] for line in random.Random(0).sample(lines, 16)]
    speculators = {"off": "off", "auto": "auto"} | ({"EAGLE": head} if head else {})
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                serving(SMOL, "--cache-tokens", "32768", "--speculator", flag)
            )
            for name, flag in speculators.items()
        }
        print(
            "| Workload | Speculator | Tokens a second, off | Accepted | Speed-up | With prefill |"
        )
        print("|---" * 6 + "|")
        for label, bodies in workloads(questions).items():
            race(servers, label, bodies)


if __name__ == "__main__":
    main(*sys.argv[1:])
