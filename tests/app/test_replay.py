"""`kvlens replay`."""

import gzip
import itertools
import json
import random
import subprocess
import sys
from collections import OrderedDict
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvlens.app.cli import main
from kvlens.app.replay.caches import optimal_hits, real_hits
from kvlens.app.replay.trace import read_trace

CHATS = Path(__file__).parents[3] / "shared/traces/conversation-first-half.jsonl"
LINES = [
    '{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}',
    '{"timestamp": 1, "input_length": 1536, "output_length": 5, "hash_ids": [0, 3, 4]}',
    '{"timestamp": 2, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}',
]
TEXT = "\n".join(LINES)


def replay(data, *flags):
    return CliRunner().invoke(main, ["replay", "-", *map(str, flags)], input=data)


def trace_of(paths):
    return read_trace((json.dumps({"input_length": len(p), "hash_ids": p}) for p in paths), 1)


def random_paths(rng, count, depth):
    return [rng.choices(range(2), k=rng.randint(1, depth)) for _ in range(count)]


def prefixes(path):
    return [tuple(path[: end + 1]) for end in range(len(path))]


@pytest.mark.parametrize(
    ("size", "hit"), [(512, 1024), (1536, 1024), (2559, 1536), (2560, 1612), (10**12, 1612)]
)
def test_the_hit_rate_is_hit_tokens_over_input_tokens(size, hit):
    answer = json.loads(replay(TEXT, "--cache-tokens", size, "--json").stdout)
    assert (answer["hit_rate"], answer["eviction"]) == (hit / 3736, "adaptive")
    assert answer["too_long"] == (3 if size == 512 else 0)
    assert answer["unlimited_hit_rate"] == 1612 / 3736


def test_several_sizes_of_one_policy():
    flags = "--cache-tokens", 4096, "--cache-tokens", 512, "--eviction", "lru", "--json"
    answer = json.loads(replay(TEXT, *flags).stdout)
    listed = [(result["eviction"], result["cache_tokens"]) for result in answer["results"]]
    assert listed == [("lru", 512), ("lru", 4096), ("optimum", 512), ("optimum", 4096)]
    assert "hit_rate" not in answer


def test_the_table_and_the_plot():
    lines = replay(TEXT).stdout.splitlines()
    assert [line.split() for line in lines[3:7]] == [
        ["TOKENS", "ADAPTIVE", "LRU", "OPTIMUM"],
        ["512", "27.4%", "27.4%", "27.4%"],
        ["1,024", "27.4%", "27.4%", "27.4%"],
        ["2,048", "41.1%", "41.1%", "41.1%"],
    ]
    marked = [line for line in lines if "|" in line and "A" in line]
    assert [[at - 8 for at, c in enumerate(line) if c == "A"] for line in marked] == [[63], [0, 32]]
    assert marked[0].startswith("   40% |")
    assert "1,024 tokens is too small for 3 requests" in lines[-2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    data = "\r\n\r\n".join([*LINES, ""]).encode(encoding)
    assert replay(data).stdout == replay(TEXT).stdout


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"{LINES[0]}\n\n{LINES[1][:-9]}", "Line 3: Input data was truncated"),
        ('{"input_length": 5}', "Line 1: Object missing required field `hash_ids`"),
        ('{"input_length": -5, "hash_ids": []}', "`$.input_length`"),
        ('{"input_length": 5, "hash_ids": [1.5]}', "`$.hash_ids[0]`"),
        (f"[{LINES[0]}]", "Expected `object`, got `array`"),
        ('{"input_length": 48, "hash_ids": [1, 2, 3]}', "--block-size"),
        ('{"input_length": 0, "hash_ids": []}', "no requests"),
        ("\n", "is empty"),
        (gzip.compress(TEXT.encode(), mtime=0), "not UTF-8"),
    ],
)
def test_a_bad_trace_gets_one_line(data, message):
    result = replay(data)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_a_cache_needs_a_block():
    result = replay(TEXT, "--cache-tokens", 511)
    assert result.exit_code == 2 and "at least a block" in result.stderr


def test_lru_equals_a_plain_list():
    paths, cached, expected = random_paths(random.Random(0), 300, 7), OrderedDict(), []
    for path in paths:
        expected.append(sum(block in cached for block in prefixes(path)))
        for block in reversed(prefixes(path)):
            cached[block] = cached.pop(block, None)
        while len(cached) > 20:
            cached.popitem(last=False)
    assert list(real_hits(trace_of(paths), 20, "lru")) == expected


@pytest.mark.parametrize("seed", range(5))
def test_the_optimum_equals_an_exhaustive_search(seed):
    paths, size = random_paths(random.Random(seed), 25, 3), 5

    @cache
    def best(now, cached):
        if now == len(paths):
            return 0
        own = frozenset(prefixes(paths[now]))
        choices = itertools.combinations(cached - own, min(size - len(own), len(cached - own)))
        return len(own & cached) + max(best(now + 1, own.union(kept)) for kept in choices)

    assert sum(optimal_hits(trace_of(paths), size)) == best(0, frozenset())


def test_it_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "kvlens", "replay", "-", "--json"]
    result = subprocess.run(command, input=TEXT, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["requests"] == 3
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "kvlens.cache.plan" in modules and "torch" not in modules


@pytest.mark.skipif(not CHATS.exists(), reason="the trace is in ../shared/traces")
def test_the_gain_on_real_chat_traffic():
    trace = read_trace(CHATS.read_text().splitlines(), 512)
    for tokens, least in ((512_000, 1.7), (1_024_000, 1.7), (3_072_000, 1.2)):
        hits = (real_hits(trace, tokens // 512, name) for name in ("adaptive", "lru"))
        adaptive, lru = map(trace.hit_tokens, hits)
        assert adaptive >= least * lru
