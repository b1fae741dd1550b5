"""Speed and memory in one process, and on two ranks.

    python bench/parallel.py [MODEL]

It prints Markdown for docs/parallel.md. Nothing else should be running.
"""

import random
import sys

from serving import Server, serving

MODEL = sys.argv[1] if sys.argv[1:] else "openai-community/gpt2"
PROMPT, REPLY, ROUNDS = 512, 32, 3
LAYOUTS = {
    "One process, 1 thread": ["--threads", "1"],
    "One process, 2 threads": ["--threads", "2"],
    "2 ranks, 1 thread each": ["--threads", "1", "--tensor-parallel-size", "2"],
}


def tokens_a_second(server: Server, prompt: int, reply: int, n: int = 1) -> float:
    def milliseconds() -> float:
        body = {"prompt": random.choices(range(100, 30000), k=prompt), "max_tokens": reply, "n": n}
        return server.milliseconds("/v1/completions", body | {"ignore_eos": True})

    return 1e3 * max(prompt, n * reply) / min(milliseconds() for _ in range(ROUNDS))


def main() -> None:
    random.seed(0)
    print("| Tokens a second | Prompt | 1 stream | 16 streams | MiB in each rank |")
    print("|---" * 5 + "|")
    baseline = None
    for label, flags in LAYOUTS.items():
        with serving(MODEL, "--cache-tokens", "16384", "--speculator", "off", *flags) as server:
            cases = (PROMPT, 1), (1, REPLY), (1, REPLY, 16)
            speeds = [tokens_a_second(server, *case) for case in cases]
            ranks = server.processes[1], *server.processes[1].children()
            memory = ", ".join(str(rank.memory_info().rss >> 20) for rank in ranks)
        baseline = baseline or speeds
        cells = (f"{new:.0f} ({new / old:.2f}x)" for new, old in zip(speeds, baseline, strict=True))
        print(f"| {label} |", " | ".join(cells), f"| {memory} |")


if __name__ == "__main__":
    main()
