"""What prefix caching costs when nothing hits, and the pool is so full that each new block evicts.

    python bench/cache_cost.py [ROUNDS]

turns.py has the method.
"""

import sys

from serving import passage
from turns import Engine, Workload, print_costs, two_engines

from kvlens.cache.hashing import Namespace
from kvlens.cache.prefix_cache import Reuse

WORKLOADS = {
    "One stream; 50 tokens in, 100 out": Workload(1, 0, 1, 50, 100),
    "16 streams; 30 in, 32 out": Workload(16, 0, 1, 30, 32),
    "8 prompts of 100 in turn; 1 out": Workload(1, 0, 8, 100, 1),
}


def switch(engine: Engine, on: bool) -> None:
    engine.clear()
    cache = engine.cache
    cache.reuse = Reuse.TOKENS if on else Reuse.NONE
    while on and cache.pool.free_blocks:  # with no model, under a salt that nothing will hit
        lease = cache.acquire(Namespace(salt="filler"), tokens := passage(100))
        cache.advance(lease, tokens, len(tokens))
        cache.release(lease, tokens)
    cache.take_copies()


def main(rounds: str = "4") -> None:
    print_costs(two_engines(cache_tokens=16384, speculator="off"), switch, WORKLOADS, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
