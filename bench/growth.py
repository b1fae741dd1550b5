"""Whether ten times the input costs more than ten times the time, or much memory.

    python bench/growth.py [WORD ...]

Words pick the rows that hold one. The model is too small to matter, so what is measured is all that
lies around it. Each request is sent twice. The second is timed, with its prompt cached and its
grammar compiled. The first gives the growth in memory, and the longest that /health had to wait.
"""

import json
import random
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from serving import (
    CHAT,
    COMPLETIONS,
    HIDDEN,
    Server,
    passage,
    print_table,
    prose,
    record,
    serving_speck,
    tools,
)

Body = dict[str, Any]
SHORT = {"prompt": "Once", "max_tokens": 100, "ignore_eos": True}
ASK = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": 8}


def on_prompt(length: int, **fields: Any) -> Body:
    return {"prompt": passage(length), "max_tokens": 1} | fields


def reply(length: int, **fields: Any) -> Body:
    return SHORT | {"max_tokens": length} | fields


def chat(count: int) -> list[Body]:
    return [{"role": ("user", "assistant")[at % 2], "content": prose(8)} for at in range(count + 1)]


def long_call(length: int) -> Body:
    """The arguments cannot end before the tokens run out."""
    return ASK | tools(1, record(1, minLength=20 * length)) | {"max_tokens": length, "stream": True}


def past_call(length: int) -> Body:
    function = {"name": "f0", "arguments": json.dumps({"field_0": prose(length)})}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    result = {"role": "tool", "tool_call_id": "1", "content": "Done."}
    return ASK | tools(1, record(1)) | {"messages": [*ASK["messages"], call, result]}


def formed(**form: Any) -> Body:
    return ASK | {"structured_outputs": form}


def on_one_prefix(count: int) -> Body:
    prefix = passage(500)
    return {"prompt": [prefix + passage(8) for _ in range(count)], "max_tokens": 1}


# label: (path, the smaller size, the body for a size)
CASES: dict[str, tuple[str, int, Callable[[int], Body]]] = {
    "Prompt, as ids": (COMPLETIONS, 2000, on_prompt),
    "Prompt, as text": (COMPLETIONS, 2000, lambda n: {"prompt": prose(n), "max_tokens": 1}),
    "Prompt, with `n` of 16": (COMPLETIONS, 2000, partial(on_prompt, n=16)),
    "Prompt, with `n` of 16 and a penalty": (
        COMPLETIONS,
        2000,
        partial(on_prompt, n=16, repetition_penalty=1.1, max_tokens=8),
    ),
    "Prompt, with `echo` and `logprobs`": (
        COMPLETIONS,
        1000,
        partial(on_prompt, echo=True, logprobs=1),
    ),
    "Prompt, with `prompt_logprobs` of 20": (
        COMPLETIONS,
        1000,
        partial(on_prompt, prompt_logprobs=20),
    ),
    "Prompt, for hidden states": (HIDDEN, 2000, on_prompt),
    "Prompt, to look up": ("/v1/cache/lookup", 2000, on_prompt),
    "Prompt, to tokenise": ("/tokenize", 5000, lambda n: {"prompt": prose(n)}),
    "Prompts in a request": (
        COMPLETIONS,
        200,
        lambda n: {"prompt": [passage(20) for _ in range(n)], "max_tokens": 1},
    ),
    "Prompts on one prefix of 500": (COMPLETIONS, 200, on_one_prefix),
    "Inputs to embed": ("/v1/embeddings", 200, lambda n: {"input": [prose(20) for _ in range(n)]}),
    "Choices, as `n`": (COMPLETIONS, 12, lambda n: reply(16, n=n)),
    "Messages in a chat": (CHAT, 150, lambda n: ASK | {"messages": chat(n)}),
    "Messages in a response's input": (
        "/v1/responses",
        150,
        lambda n: {"input": chat(n), "max_output_tokens": 16},
    ),
    "Reply": (COMPLETIONS, 200, reply),
    "Reply, streamed with `logprobs`": (COMPLETIONS, 200, partial(reply, stream=True, logprobs=20)),
    "Reply, with penalties": (COMPLETIONS, 200, partial(reply, frequency_penalty=0.5)),
    "Stop strings of 1,000 characters": (
        COMPLETIONS,
        6,
        lambda n: SHORT | {"stop": [prose(1000)[:1000] for _ in range(n)]},
    ),
    "Stop tokens, with `min_tokens`": (
        COMPLETIONS,
        400,
        lambda n: SHORT | {"stop_token_ids": random.sample(range(49000), n), "min_tokens": 100},
    ),
    "Entries of `logit_bias`": (
        COMPLETIONS,
        400,
        lambda n: reply(8, n=16, logit_bias=dict.fromkeys(random.sample(range(49000), n), 1)),
    ),
    "Tools": (CHAT, 30, lambda n: ASK | tools(n, record(2))),
    "Tool arguments, generated": (CHAT, 200, long_call),
    "Tool arguments, in the history": (CHAT, 1500, past_call),
    "Properties of a schema": (CHAT, 100, lambda n: formed(json=record(n))),
    "Texts to choose from": (CHAT, 200, lambda n: formed(choice=[prose(5) for _ in range(n)])),
}


def watched(server: Server, path: str, body: Body) -> tuple[float, float, float]:
    """Milliseconds in all, those of the longest pause, and the MiB that both processes grew by."""

    def resident() -> int:
        return sum(process.memory_info().rss for process in server.processes)

    def watch() -> None:
        while not done.wait(0.01):
            pauses.append(server.milliseconds("/health"))
            sizes.append(resident())

    pauses, sizes, done = [0.0], [resident()], threading.Event()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    server.milliseconds(path, body)
    done.set()
    watcher.join()
    time.sleep(0.01)  # for what the server does after it has answered
    return server.milliseconds(path, body), max(pauses), (max(sizes) - sizes[0]) / 2**20


def row(server: Server, label: str) -> list[str | float]:
    path, size, body = CASES[label]
    (small, *_), (large, *costs) = (watched(server, path, body(n)) for n in (size, 10 * size))
    return [label, f"{size:,}", small, large, large / small, *costs]


def main() -> None:
    random.seed(0)
    labels = [label for label in CASES if any(word in label for word in sys.argv[1:] or [""])]
    with serving_speck("--speculator", "off", "--threads", "1", "--cache-tokens=400000") as server:
        head = ["Input", "Size", "ms", "At 10 times", "Ratio", "Longest pause, ms", "MiB"]
        print_table(head, (row(server, label) for label in labels))


if __name__ == "__main__":
    main()
