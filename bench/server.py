"""Starts a server, and measures its start, its memory, and each feature through HTTP.

    python bench/server.py [MODEL]

It prints Markdown for docs/performance.md. Nothing else should be running.
"""

import random
import statistics
import sys
import tempfile
from functools import partial
from typing import Any

from serving import SMOL, Server, serving

from kvlens.app.hub import model_folder

MODEL = sys.argv[1] if sys.argv[1:] else SMOL
POOL_BYTES, MIB, ROUNDS = 1 << 30, 1 << 20, 5
LENGTHS = (16, 1000)
COMPLETIONS, HIDDEN = "/v1/completions", "/v1/hidden_states"
FEATURES: dict[str, tuple[str, dict[str, Any]]] = {
    "First token": (COMPLETIONS, {"max_tokens": 1}),
    "First token, `n` of 16": (COMPLETIONS, {"max_tokens": 1, "n": 16}),
    "`echo` with `logprobs`": (COMPLETIONS, {"max_tokens": 0, "echo": True, "logprobs": 1}),
    "`prompt_logprobs` of 20": (COMPLETIONS, {"max_tokens": 0, "prompt_logprobs": 20}),
    "Hidden states, `float`": (HIDDEN, {}),
    "Hidden states, `base64`": (HIDDEN, {"encoding_format": "base64"}),
    "Hidden states, `safetensors`": (HIDDEN, {"encoding_format": "safetensors"}),
    "Hidden states, `mean`": (HIDDEN, {"pooling": "mean"}),
    "Hidden states, all layers, `last`": (HIDDEN, {"pooling": "last", "layers": "all"}),
    "Lookup": ("/v1/cache/lookup", {}),
}
SAMPLERS: dict[str, dict[str, Any]] = {
    "Greedy": {"temperature": 0},
    "Sampled": {},
    "`top_p`": {"top_p": 0.9},
    "`top_k`, penalties": {"top_k": 40, "repetition_penalty": 1.1, "frequency_penalty": 0.5},
    "`logprobs` of 20, streamed": {"logprobs": 20, "stream": True},
}


def prompt(length: int) -> list[int]:
    return random.choices(range(100, 30000), k=length)


def time_features(server: Server) -> None:
    columns = [f"{length} tokens, {state}" for length in LENGTHS for state in ("cold", "warm")]
    print("\n| Milliseconds |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    for label, (path, fields) in FEATURES.items():
        cells = []
        for length in LENGTHS:
            bodies = [fields | {"prompt": prompt(length)} for _ in range(ROUNDS)]
            for _ in ("cold", "warm"):
                cells.append(statistics.median(server.milliseconds(path, body) for body in bodies))
        print(f"| {label} |", " | ".join(f"{cell:.1f}" for cell in cells), "|")

    print("\n| Tokens a second | 1 stream | 16 streams |\n|---|---|---|")
    for label, fields in SAMPLERS.items():
        cells = []
        for n in (1, 16):
            body = fields | {"prompt": prompt(16), "max_tokens": 48, "ignore_eos": True, "n": n}
            cells.append(48e3 * n / min(server.milliseconds(COMPLETIONS, body) for _ in range(3)))
        print(f"| {label} |", " | ".join(f"{cell:.0f}" for cell in cells), "|")


def overhead_mib(server: Server) -> float:
    """Proportional set sizes, so that libraries which both processes map count once."""
    used = sum(process.memory_full_info().pss for process in server.processes)
    files = model_folder(MODEL, with_weights=True).glob("model*.safetensors")
    return (used - POOL_BYTES - sum(file.stat().st_size for file in files)) / MIB


def main() -> None:
    random.seed(0)
    model_folder(MODEL, with_weights=True)  # a download is no part of the start
    with tempfile.TemporaryDirectory() as kernels:
        start = partial(serving, MODEL, "--cache-memory", str(POOL_BYTES), NUMBA_CACHE_DIR=kernels)
        for which in ("First", "Later"):
            with start() as server:
                beyond = f"{overhead_mib(server):.0f} MiB beyond weights and pool"
                print(f"- {which} start: {server.start_seconds:.1f} s, {beyond}")
        with start("--speculator", "off") as server:  # or a repeat would follow the cache
            time_features(server)
            print(f"\n- After all that: {overhead_mib(server):.0f} MiB beyond weights and pool")


if __name__ == "__main__":
    main()
