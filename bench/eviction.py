"""Times a block's whole life in the cache, and what the capacity curve costs the server.

    python bench/eviction.py [blocks] [curve]

It prints Markdown for docs/eviction.md, and needs no model. Nothing else should be running.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

from kvlens.cache.capacity import Capacity, Prompt
from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import TokenGroup
from kvlens.cache.hashing import Namespace
from kvlens.cache.policies import Eviction
from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.trail import Trail

SIZE, POOLS, ROUNDS, ROUND_BLOCKS = 16, (10_000, 100_000), 9, 25_000
PUBLIC = Namespace()
Requests = Iterator[tuple[list[int], list[int]]]  # a prompt and its reply
random = np.random.default_rng(0)


def text(length: int) -> list[int]:
    return random.integers(100, 49000, length).tolist()


def new_prompts(length: int) -> Requests:
    while True:
        yield text(length), []


def chats(pool: int) -> Requests:
    """Half of the requests are a later turn. Those that wait for one would fill two pools."""
    system, waiting = text(200), []
    while True:
        again = len(waiting) > pool // 50 and random.random() < 0.5
        before = waiting.pop(random.integers(len(waiting))) if again else system
        prompt, reply = before + text(random.integers(20, 1000)), text(random.integers(20, 400))
        if random.random() < 0.5 or len(waiting) <= pool // 50:
            waiting.append(prompt + reply)
        yield prompt, reply


def life(cache: PrefixCache, requests: Requests, blocks: int) -> float:
    """Microseconds for each block of a request, hit or new. A reply grows a block at a time."""
    seconds = count = 0
    while count < blocks:
        prompt, reply = next(requests)
        tokens, start = prompt + reply, time.perf_counter()
        lease = cache.acquire(PUBLIC, prompt)
        for length in [*range(len(prompt), len(tokens), SIZE), len(tokens)]:
            cache.reserve(lease, length)
            cache.advance(lease, tokens, length)
        cache.release(lease, tokens)
        cache.take_copies()
        seconds, count = seconds + time.perf_counter() - start, count + len(lease.blocks)
    return seconds / count * 1e6


def time_pools(eviction: Eviction, traffic: Callable[[int], Requests]) -> list[float]:
    groups = TokenGroup("kv", 1, 1), TokenGroup("hidden", 1)
    pairs = [
        (PrefixCache(Geometry(SIZE, groups, pool, pool), eviction=eviction), traffic(pool))
        for pool in POOLS
    ]
    for cache, requests in pairs:  # until the memory of evicted blocks is full too
        while cache.evicted_blocks < 4 * cache.geometry.total_blocks:
            life(cache, requests, ROUND_BLOCKS)
    rounds = [[life(*pair, ROUND_BLOCKS) for pair in pairs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def time_blocks() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], 2**31 - 1)  # as in the engine
    print(f"| Traffic | Policy | {POOLS[0]:,} blocks | {POOLS[1]:,} blocks | Ratio |")
    print("|---" * 5 + "|")
    for name, traffic in {
        "New prompts of 2,048 tokens": lambda pool: new_prompts(2048),
        "Chats": chats,
        "New prompts of 256 tokens": lambda pool: new_prompts(256),
    }.items():
        for eviction in ("adaptive", "lru"):
            small, large = time_pools(eviction, traffic)
            times = f"{small:.1f} µs | {large:.1f} µs"
            print(f"| {name} | {eviction} | {times} | {large / small:.2f} |")
            gc.collect()


def time_curve() -> None:
    print(f"\n| Pool, blocks | A request | Slowest | A read |\n{'|---' * 4}|")
    for pool in POOLS:
        capacity, trail = Capacity(pool, SIZE, 1, True, "adaptive"), Trail(1 << 23, SIZE)
        requests, times = chats(pool), []
        for _ in range(pool // 3):  # until the largest size is full, and then as many again
            prompt, reply = next(requests)
            tokens, start = np.array(prompt + reply, np.int32), time.perf_counter()
            known = trail.known(PUBLIC, tokens[: len(prompt)])
            capacity.note(PUBLIC, tokens, Prompt(len(prompt), 0, known, len(prompt)), writes=True)
            times.append(time.perf_counter() - start)
            trail.add(PUBLIC, tokens, len(prompt))
        start = time.perf_counter()
        capacity.curve()
        read, mean = time.perf_counter() - start, statistics.mean(times[len(times) // 2 :])
        costs = f"{mean * 1e6:.0f} µs | {max(times) * 1e3:.0f} ms | {read * 1e6:.0f} µs"
        print(f"| {pool:,} | {costs} |")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["blocks", "curve"]:
        {"blocks": time_blocks, "curve": time_curve}[part]()
