"""Runs the race's driver with a pause before each turn: `python bench/paused.py race.py ARG ...`.

vLLM spins on a core for a second after its last request, which would slow the next server's turn.
"""

import runpy
import sys
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

PAUSE_SECONDS = 1.2


def paused(workload: Callable[..., float]) -> Callable[..., float]:
    @wraps(workload)
    def turn(*arguments: Any) -> float:
        time.sleep(PAUSE_SECONDS)
        return workload(*arguments)

    return turn


if __name__ == "__main__":
    driver = runpy.run_path(sys.argv.pop(1))
    workloads = driver["WORKLOADS"]
    workloads.update({name: paused(workload) for name, workload in workloads.items()})
    driver["main"]()
