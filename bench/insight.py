"""Times the cache's routes on a full pool, and what an open dashboard costs.

    python bench/insight.py [small] [large] [dashboard]

It prints Markdown for docs/performance.md. `small` fills 10,000 blocks of a real server, whose
model is too small to matter. `large` fills a million, and needs 8 GiB. Nothing else should run.
"""

import statistics
import threading
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from serving import SMOL, Server, chosen, print_table, serving, serving_speck

POLL_SECONDS, ROUNDS = 2, 15
# What each view of the dashboard polls, under /v1/cache.
VIEWS = {
    "Overview": ["", "/hit-rate?group_by=prompt_cache_key", "/misses", "/capacity"],
    "Requests": ["/requests?limit=30"],
    "Tree": ["/tree?limit=60&breadth=8"],
    "Pool": ["/map?cells=1024", "/blocks?limit=25&sort=hits"],
    "Pins": ["/pins"],
}
PINS = "/v1/cache/pins"
POLLED = [f"/v1/cache{path}" for paths in VIEWS.values() for path in paths]
random = np.random.default_rng(0)


def text(length: int) -> list[int]:
    return random.integers(100, 49000, length).tolist()


def send(server: Server, prompts: list[list[int]]) -> None:
    body = {"prompt": prompts, "max_tokens": 0, "prompt_cache_key": str(random.integers(50))}
    server.milliseconds("/v1/completions", body)


def fill(server: Server, blocks: int) -> list[int]:
    """Prompts on 200 common prefixes, then single ones for the history. Returns the last."""
    prefixes = [text(random.integers(50, 400)) for _ in range(200)]

    def prompt(length: int) -> list[int]:
        return prefixes[int(random.zipf(1.3)) % 200] + text(length)

    while server.http.get("/v1/cache").json()["blocks"]["free"] > 0.03 * blocks:
        send(server, [prompt(400) for _ in range(256)])
    for _ in range(blocks // 100):
        send(server, [last := prompt(50)])
    return last


def poll_share(server: Server, paths: list[str]) -> str:
    """The most that a view can cost: as if generation stood still while it is answered."""
    rounds = [sum(server.milliseconds(f"/v1/cache{path}") for path in paths) for _ in range(ROUNDS)]
    return f"{statistics.median(rounds) / 1e3 / POLL_SECONDS:.2%}"


def changes(server: Server, prompt: list[int]) -> Iterator[tuple[str, list[float]]]:
    """The times of the routes that change the cache, and of the stream that tells of changes."""
    pins = [server.milliseconds(PINS, {"prompt": prompt[:-n]}) for n in range(1, ROUNDS + 1)]
    yield f"POST {PINS}", pins
    for label, path, key in (
        (f"{PINS}/{{id}}", PINS, "id"),
        ("/v1/cache/blocks/{hash}", f"/v1/cache/blocks?partial=true&limit={ROUNDS}", "hash"),
    ):
        found = server.http.get(path).json()["data"]
        paths = [label.format(**{key: each[key]}) for each in found]
        yield f"DELETE {label}", [server.milliseconds(path, method="DELETE") for path in paths]
    with server.http.stream("GET", "/v1/cache/events") as events:
        lines, times = (line for line in events.iter_lines() if "stored" in line), []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            send(server, [text(16)])
            next(lines)
            times.append((time.perf_counter() - start) * 1e3)
    yield "/v1/cache/events", times
    yield "/v1/cache/audit", [server.milliseconds("/v1/cache/audit")]
    yield "DELETE /v1/cache", [server.milliseconds("/v1/cache", method="DELETE")]


def time_routes(blocks: int) -> None:
    flags = "--max-num-batched-tokens", "8192", "--cache-tokens", str(blocks * 16)
    with serving_speck(*flags) as server:
        before, prompt = server.processes[0].memory_info().rss, fill(server, blocks)
        get = lambda path: server.http.get(f"/v1/cache{path}").json()  # noqa: E731
        hot = get("/blocks?sort=hits&limit=1")["data"][0]["hash"]
        fork = max(get("/tree")["data"], key=lambda node: node["child_count"])["hash"]
        oldest = get("/requests?limit=1000")["data"][-1]["id"]
        reads = {path: (path, None) for path in [*POLLED, "/metrics"]}
        for label in [
            "blocks",
            "blocks?limit=1000",
            "blocks?sort=hits&after={hot}",
            "blocks?sort=last_used&partial=false&min_depth=3",
            "blocks?parent={fork}",
            "blocks/{fork}",
            "tree?limit=500",
            "tree?root={fork}",
            "map?cells=4096",
            "requests?limit=1000",
            "requests?reason=evicted",
            "requests/{oldest}",
            "hit-rate?window=86400",
        ]:
            path = label.format(hot=hot, fork=fork, oldest=oldest)
            reads[f"/v1/cache/{label}"] = f"/v1/cache/{path}", None
        reads["/v1/cache/lookup"] = "/v1/cache/lookup", {"prompt": prompt + text(2000)}
        times = {
            label: [server.milliseconds(*request) for _ in range(ROUNDS)]
            for label, request in reads.items()
        }
        costs = {view: poll_share(server, paths) for view, paths in VIEWS.items()}
        grown = server.processes[0].memory_info().rss - before
        times |= changes(server, prompt)
        rows = ([f"`{label}`", statistics.median(ms), max(ms)] for label, ms in times.items())
        print_table([f"With {blocks:,} blocks", "Median, ms", "Slowest"], rows)
        print("\n- Share of the time spent answering a view:", costs)
        print(f"- The history took {grown >> 20} MiB")


def time_dashboard() -> None:
    with serving(SMOL) as server:
        prefix = text(200)
        for _ in range(100):
            send(server, [prefix + text(40)])
        polling = threading.Event()

        def poll() -> None:
            while polling.wait():
                for path in POLLED:  # as if every view were open at once
                    server.milliseconds(path)
                time.sleep(POLL_SECONDS)

        costs = {view: poll_share(server, paths) for view, paths in VIEWS.items()}
        print("\n- Share of the time spent answering a view:", costs)
        threading.Thread(target=poll, daemon=True).start()
        body = {"prompt": prefix, "max_tokens": 400, "ignore_eos": True, "cache_write": False}
        ratios = []
        for _ in range(12):
            closed = server.milliseconds("/v1/completions", body)
            polling.set()
            ratios.append(server.milliseconds("/v1/completions", body) / closed - 1)
            polling.clear()
            time.sleep(0.5)
        low, middle, high = statistics.quantiles(ratios)
        print(
            f"- One stream, open against closed: {middle:+.1%} (quartiles {low:+.1%}, {high:+.1%})"
        )


if __name__ == "__main__":
    sizes = {"small": partial(time_routes, 10_000), "large": partial(time_routes, 1_000_000)}
    for section in chosen(sizes | {"dashboard": time_dashboard}):
        section()
