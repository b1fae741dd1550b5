"""What `--speculator auto` costs on sampled traffic, too little to see between two servers.

    python bench/draft_cost.py [ROUNDS]

Two engines run the same workload, one with drafts, and take turns step by step, so that drift hits
both alike. They swap parts each round. The workloads are those of docs/performance.md that decode.
"""

import itertools
import os
import random
import sys
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # as in the engine's process

import torch
from serving import SMOL
from tokenizers import Tokenizer

from kvlens.app.hub import model_folder
from kvlens.engine.build import build_engine
from kvlens.engine.config import EngineConfig
from kvlens.engine.engine import Engine
from kvlens.engine.request import Request, Sampling, Stops

# name: (clients, shared tokens, turns, tokens in, tokens out, whether a turn follows the last)
WORKLOADS = {
    "solo": (1, 0, 1, 100, 256, False),
    "batch": (16, 0, 1, 100, 96, False),
    "shared": (16, 2000, 2, 50, 48, False),
    "chat": (8, 600, 4, 100, 40, True),
}


def steps(engine: Engine, corpus: list[int], name: str, seed: int) -> Iterator[None]:
    clients, shared, turns, asked, answered, continues = WORKLOADS[name]

    def passage(length: int, *key: int) -> list[int]:
        start = random.Random(f"{name} {seed} {key}").randrange(len(corpus) - length)
        return corpus[start : start + length]

    def ask(client: int, turn: int, before: list[int]) -> None:
        id, prompt = client * turns + turn, before + passage(asked, client, turn)
        sampling = Sampling(temperature=0.8, top_k=40, seed=id)
        engine.submit(Request(id, prompt, Stops(answered), sampling))
        texts[id] = list(prompt)

    texts: dict[int, list[int]] = {}
    for client in range(clients):
        ask(client, 0, passage(shared))
    while engine.busy:
        for update in engine.step():
            texts[update.id] += update.tokens
            client, turn = divmod(update.id, turns)
            if update.finish_reason and turn + 1 < turns:
                ask(client, turn + 1, texts[update.id] if continues else passage(shared))
        yield


def main(rounds: str = "4") -> None:
    torch.set_num_threads(1)
    folder = model_folder(SMOL, with_weights=True)
    corpus = (
        Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\n".join(topics.values())).ids
    )
    engines = [build_engine(EngineConfig(str(folder), cache_tokens=16384)) for _ in range(2)]
    speculators = [engine.speculator for engine in engines]
    for name in WORKLOADS:
        ratios = []
        for seed, drafting in zip(range(int(rounds)), itertools.cycle([0, 1])):
            for index, engine in enumerate(engines):
                engine.speculator = speculators[index]
                engine.clear()
                engine.speculator = engine.speculator if index == drafting else None
            runs = {
                index: steps(engine, corpus, name, seed) for index, engine in enumerate(engines)
            }
            seconds = [0.0, 0.0]
            while runs:
                index, start = min(runs, key=seconds.__getitem__), time.perf_counter()
                if next(runs[index], "done"):
                    del runs[index]
                seconds[index] += time.perf_counter() - start
            ratios.append(seconds[1 - drafting] / seconds[drafting])
        each = ", ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"{name}: speed-up {sum(ratios) / len(ratios):.3f} ({each})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
