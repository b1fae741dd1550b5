"""What `--speculator auto` costs on sampled traffic.

    python bench/draft_cost.py [ROUNDS]

The workloads are those of docs/performance.md that decode. turns.py has the method.
"""

import sys

from turns import Engine, Workload, print_costs, two_engines

WORKLOADS = {
    "`solo`": Workload(1, 0, 1, 100, 256),
    "`batch`": Workload(16, 0, 1, 100, 96),
    "`shared`": Workload(16, 2000, 2, 50, 48),
    "`chat`": Workload(8, 600, 4, 100, 40, continues=True),
}


def main(rounds: str = "4") -> None:
    engines = two_engines(cache_tokens=16384)
    speculators = {engine: engine.speculator for engine in engines}

    def switch(engine: Engine, on: bool) -> None:
        engine.speculator = speculators[engine]
        engine.clear()
        engine.speculator = engine.speculator if on else None

    print_costs(engines, switch, WORKLOADS, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
