"""Replays a trace at each size and under each policy, and shows the hit rates."""

from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress

from kvlens.app.client.prompts import read_text
from kvlens.app.client.terminal import Failure, count, say, say_json, table
from kvlens.app.replay.caches import optimal_hits, real_hits
from kvlens.app.replay.plot import Curves, plot
from kvlens.app.replay.trace import Trace, read_trace
from kvlens.cache.policies import POLICIES, Eviction
from kvlens.errors import ConfigError

OPTIMUM, DEFAULT_SIZES = "optimum", 7


def report(
    path: str,
    cache_tokens: tuple[int, ...],
    eviction: Eviction | None,
    block_size: int,
    as_json: bool,
) -> None:
    try:
        trace = read_trace(read_text(path).split("\n"), block_size)
    except ConfigError as error:
        raise Failure(f"{path}: {error}") from None
    sizes = sorted(set(cache_tokens)) or _default_sizes(trace)
    hits = _measure(trace, sizes, (eviction,) if eviction else POLICIES)
    if as_json:
        say_json(_summary(trace, sizes, hits))
    else:
        _show(trace, sizes, {name: [hit / trace.tokens for hit in hits[name]] for name in hits})


def _default_sizes(trace: Trace) -> list[int]:
    """Powers of two, up to one that holds at least half of the trace's blocks."""
    largest = 1 << trace.distinct_blocks.bit_length() - 1
    blocks = {max(largest >> halvings, 1) for halvings in range(DEFAULT_SIZES)}
    return [count * trace.block_size for count in sorted(blocks)]


def _measure(
    trace: Trace, sizes: list[int], policies: tuple[Eviction, ...]
) -> dict[str, list[int]]:
    """Hit tokens, by policy and size."""
    blocks = [size // trace.block_size for size in sizes]
    replays: dict[str, list[Iterator[int]]] = {
        policy: [real_hits(trace, size, policy) for size in blocks] for policy in policies
    }
    replays[OPTIMUM] = [optimal_hits(trace, size) for size in blocks]
    console, total = Console(stderr=True), len(replays) * len(sizes) * len(trace.requests)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Replaying", total=total)

        def tracked(hits: Iterator[int]) -> Iterator[int]:
            for hit in hits:
                progress.advance(task)
                yield hit

        return {name: [trace.hit_tokens(tracked(r)) for r in replays[name]] for name in replays}


def _unlimited_rate(trace: Trace) -> float:
    return trace.hit_tokens(optimal_hits(trace, trace.distinct_blocks)) / trace.tokens


def _too_long(trace: Trace, size: int) -> int:
    return sum(len(request.blocks) > size // trace.block_size for request in trace.requests)


def _summary(trace: Trace, sizes: list[int], hits: dict[str, list[int]]) -> dict[str, object]:
    results = [
        {
            "hit_rate": hit / trace.tokens,
            "hit_tokens": hit,
            "eviction": name,
            "cache_tokens": size,
            "too_long": _too_long(trace, size),
        }
        for name in hits
        for size, hit in zip(sizes, hits[name], strict=True)
    ]
    return {
        **(results[0] if len(sizes) == 1 else {}),
        "requests": len(trace.requests),
        "input_tokens": trace.tokens,
        "block_size": trace.block_size,
        "distinct_blocks": trace.distinct_blocks,
        "unlimited_hit_rate": _unlimited_rate(trace),
        "results": results,
    }


def _show(trace: Trace, sizes: list[int], curves: Curves) -> None:
    whole = trace.distinct_blocks * trace.block_size
    say(f"{count(len(trace.requests), 'request')}, {count(trace.tokens, 'input token')}.")
    say(f"A cache of {whole:,} tokens would evict nothing, and hit {_unlimited_rate(trace):.1%}.")
    say()
    rates = ([f"{rate:.1%}" for rate in curve] for curve in curves.values())
    table([">TOKENS", *(f">{name.upper()}" for name in curves)], zip(sizes, *rates, strict=True))
    for line in ["", *plot(sizes, curves)]:
        say(line)
    if tight := [size for size in sizes if _too_long(trace, size)]:
        size, requests = tight[-1], count(_too_long(trace, tight[-1]), "request")
        say()
        say(f"A cache of {size:,} tokens is too small for {requests}, which a server would refuse.")
        say("Here such a request keeps as much of its start as fits.")
