"""Measures what a setting costs, when that is too little to see between two servers.

Two engines run the same workload, one with the setting, and take turns step by step, so that drift
hits both alike. They swap parts each round.
"""

import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # as in the engine's process

import torch
from serving import SMOL, corpus, print_table

from kvlens.app.hub import model_folder
from kvlens.engine.build import build_engine
from kvlens.engine.config import EngineConfig
from kvlens.engine.engine import Engine
from kvlens.engine.request import Request, Sampling, Stops

Switch = Callable[[Engine, bool], None]  # turns the setting on or off, before a round


class Workload(NamedTuple):
    clients: int
    shared_tokens: int
    turns: int
    tokens_in: int
    tokens_out: int
    continues: bool = False  # whether a turn follows the last


def two_engines(**settings: Any) -> list[Engine]:
    torch.set_num_threads(1)
    config = EngineConfig(str(model_folder(SMOL, with_weights=True)), **settings)
    corpus()  # now, and not in a timed step
    return [build_engine(config) for _ in range(2)]


def steps(engine: Engine, workload: Workload, seed: int) -> Iterator[None]:
    clients, shared, turns, asked, answered, continues = workload

    def passage(length: int, *key: int) -> list[int]:
        start = random.Random(f"{workload} {seed} {key}").randrange(len(corpus()) - length)
        return corpus()[start : start + length]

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


def time_ratio(engines: list[Engine], switch: Switch, workload: Workload, seed: int) -> float:
    """With the setting, over without."""
    on = seed % 2
    for index, engine in enumerate(engines):
        switch(engine, index == on)
    runs = {index: steps(engine, workload, seed) for index, engine in enumerate(engines)}
    seconds = [0.0, 0.0]
    while runs:
        index, start = min(runs, key=seconds.__getitem__), time.perf_counter()
        if next(runs[index], "done"):
            del runs[index]
        seconds[index] += time.perf_counter() - start
    return seconds[on] / seconds[1 - on]


def print_costs(
    engines: list[Engine], switch: Switch, workloads: dict[str, Workload], rounds: int
) -> None:
    def row(label: str) -> list[str]:
        ratios = [time_ratio(engines, switch, workloads[label], seed) for seed in range(rounds)]
        each = ", ".join(f"{ratio - 1:+.1%}" for ratio in ratios)
        return [label, f"{statistics.geometric_mean(ratios) - 1:+.1%}", each]

    print_table(["Workload", "Time added", "By round"], map(row, workloads))
