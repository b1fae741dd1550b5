"""Times each feature through HTTP, on small and large inputs.

    python bench/features.py [prompts] [samplers] [structured] [streams] [context] [float32]

It prints Markdown for docs/performance.md. Drafts are off, or a repeated request would follow the
cache. Nothing else should be running.
"""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any

from serving import (
    CHAT,
    COMPLETIONS,
    HIDDEN,
    SMOL,
    Server,
    chosen,
    passage,
    print_table,
    prose,
    record,
    serving,
    tools,
)

Row = list[str | float]
ROUNDS = 3
FEATURES: dict[str, tuple[str, dict[str, Any]]] = {
    "First token": (COMPLETIONS, {"max_tokens": 1}),
    "First token, `n` of 16": (COMPLETIONS, {"max_tokens": 1, "n": 16}),
    "`echo` with `logprobs`": (COMPLETIONS, {"max_tokens": 0, "echo": True, "logprobs": 1}),
    "`prompt_logprobs` of 20": (COMPLETIONS, {"max_tokens": 0, "prompt_logprobs": 20}),
    "Embedding": ("/v1/embeddings", {"allow_token_ids": True}),
    "Hidden states, `mean`": (HIDDEN, {"pooling": "mean"}),
    "Hidden states, all layers, `last`": (HIDDEN, {"pooling": "last", "layers": "all"}),
}
SAMPLERS: dict[str, dict[str, Any]] = {
    "Greedy": {"temperature": 0},
    "Sampled": {},
    "`top_k` of 40": {"top_k": 40},
    "`top_p` of 0.9": {"top_p": 0.9},
    "`min_p` of 0.05": {"min_p": 0.05},
    "`repetition_penalty`": {"repetition_penalty": 1.1},
    "Presence and frequency penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5},
    "`logit_bias` of 4,000 tokens": {"logit_bias": dict.fromkeys(range(4000), -1)},
    "`min_tokens`, 4,000 stop tokens": {"min_tokens": 24, "stop_token_ids": [*range(4000)]},
    "64 stop strings": {"stop": [f"<stop {at}>" for at in range(64)]},
    "`logprobs` of 20, streamed": {"logprobs": 20, "stream": True},
}
LISTS = 'start: list\nlist: "[" item (", " item)~50..99 "]"\nitem: /[a-z]+/ | list'
start = partial(serving, SMOL, "--cache-memory", "1GiB", "--speculator", "off")


def first_token(server: Server, prompt: list[int]) -> float:
    return server.milliseconds(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})


def rate(server: Server, prompt: list[int], n: int, **fields: Any) -> float:
    """Tokens a second, once the prompt is cached."""
    first_token(server, prompt)
    body = fields | {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "n": n}
    return 24e3 * n / min(server.milliseconds(COMPLETIONS, body) for _ in range(2))


def time_prompts(server: Server) -> None:
    def row(label: str) -> Row:
        (path, fields), cells = FEATURES[label], []
        field = "input" if "embeddings" in path else "prompt"
        server.milliseconds(path, fields | {field: document})
        for prefix, new in (([], 16), (document, 100)):
            bodies = [fields | {field: prefix + passage(new)} for _ in range(ROUNDS)]
            for _ in ("first", "again"):
                cells.append(statistics.median(server.milliseconds(path, body) for body in bodies))
        return [label, *cells]

    document = passage(900)
    head = ["Milliseconds", "16 new tokens", "Again", "900 cached and 100 new", "Again"]
    print_table(head, map(row, FEATURES))

    def embed(count: int) -> Row:
        body = {"input": [prose(16) for _ in range(count)]}
        return [str(count), *(server.milliseconds("/v1/embeddings", body) for _ in range(2))]

    print_table(["Texts of 16 tokens to embed", "Milliseconds", "Again"], map(embed, (10, 100)))


def time_samplers(server: Server) -> None:
    prompt = passage(16)
    rows = (
        [label, *(rate(server, prompt, n, **fields) for n in (1, 16))]
        for label, fields in SAMPLERS.items()
    )
    print_table(["Tokens a second", "`n` of 1", "`n` of 16"], rows)


def time_structured(server: Server) -> None:
    def row(label: str, fields: dict[str, Any]) -> Row:
        body = {"messages": [{"role": "user", "content": "Describe a city, in JSON."}]} | fields
        server.milliseconds(HIDDEN, body | {"pooling": "last"})  # which caches the prompt
        waits = [server.milliseconds(CHAT, body | {"max_tokens": 1}) for _ in range(2)]
        began = time.perf_counter()
        reply = server.http.post(CHAT, json=body | {"max_tokens": 24, "seed": 0}).json()
        return [label, *waits, reply["usage"]["completion_tokens"] / (time.perf_counter() - began)]

    forms = {
        "Any JSON object, the server's first grammar": {"json_object": True},
        "Schema of 5 properties": {"json": record(5)},
        "Schema of 200": {"json": record(200)},
        "Regex": {"regex": r"([A-Z][a-z]{2,9}, \d{4}; ){20}"},
        "1,000 choices": {"choice": [prose(12) for _ in range(1000)]},
        "Lark grammar": {"grammar": LISTS},
    }
    cases = {"Free text": {"ignore_eos": True}}
    cases |= {label: {"structured_outputs": form} for label, form in forms.items()}
    cases |= {"Call of 1 tool": tools(1, record(5)), "Call among 16": tools(16, record(2))}
    head = ["", "First token, ms", "Again", "Tokens a second"]
    print_table(head, (row(*case) for case in cases.items()))


def time_streams(server: Server) -> None:
    def stream(prompt: list[int]) -> float:
        """Milliseconds to its first chunk. httpx would take much of the time with so many."""
        body = {"prompt": prompt, "max_tokens": 16, "ignore_eos": True, "stream": True}
        url, began = server.http.base_url, time.perf_counter()
        with closing(HTTPConnection(url.host, url.port)) as http:
            http.request(
                "POST", COMPLETIONS, json.dumps(body), {"Content-Type": "application/json"}
            )
            (response := http.getresponse()).readline()
            waited = time.perf_counter() - began
            assert b'"length"' in response.read()
        return 1e3 * waited

    def row(streams: int) -> Row:
        prompts, http = [passage(4) for _ in range(streams)], server.processes[0]
        began, spent = time.perf_counter(), sum(http.cpu_times()[:2])
        with ThreadPoolExecutor(streams) as pool:
            waits = list(pool.map(stream, prompts))
        seconds, spent = time.perf_counter() - began, sum(http.cpu_times()[:2]) - spent
        return [str(streams), 16 * streams / seconds, max(waits), f"{spent / seconds:.0%}"]

    head = ["Streams", "Tokens a second", "Slowest first token, ms", "HTTP's share of a core"]
    print_table(head, map(row, (16, 64, 256)))


def speeds(server: Server, length: int) -> Row:
    prompt = passage(length)
    prefill = 1e3 * length / first_token(server, prompt)
    warm = statistics.median(first_token(server, prompt + passage(20)) for _ in range(ROUNDS))
    return [prefill, warm, rate(server, prompt, 1), rate(server, prompt, 16)]


SPEEDS = ["Prompt tokens a second", "20 more, ms", "Reply tokens a second", "With `n` of 16"]


def time_context(server: Server) -> None:
    print_table(["Context", *SPEEDS], ([f"{n:,}", *speeds(server, n)] for n in (800, 8000)))


def time_float32(server: Server) -> None:
    with start("--dtype", "float32") as wide:
        servers = {"`bfloat16`": server, "`float32`": wide}
        rows = ([dtype, *speeds(each, 800)] for dtype, each in servers.items())
        print_table(["With a context of 800", *SPEEDS], rows)


def main() -> None:
    random.seed(0)
    sections = (
        time_prompts,
        time_samplers,
        time_structured,
        time_streams,
        time_context,
        time_float32,
    )
    wanted = chosen({section.__name__.removeprefix("time_"): section for section in sections})
    with start() as server:
        for section in wanted:
            section(server)


if __name__ == "__main__":
    main()
