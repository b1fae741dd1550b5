"""The answers of several replicas, for people to read: the whole, and each one's part."""

from collections.abc import Callable
from functools import partial

from kvlens.app.client import pool_views, traffic_views
from kvlens.app.client.connection import SHORT_DIGITS
from kvlens.app.client.terminal import Json, count, quoted, say, say_if_more, share, table

View = Callable[[Json], None]


def in_place_of(view: View) -> View:
    """The view for several replicas, given that for one server."""
    views: dict[View, View] = {
        pool_views.stats: stats,
        pool_views.blocks: blocks,
        pool_views.block: block,
        traffic_views.lookup: lookup,
        traffic_views.requests: requests,
    }
    return views.get(view, partial(_in_turn, view))


def stats(merged: Json) -> None:
    pool_views.stats(merged)
    say()
    table(
        ["REPLICA", ">REQUESTS", ">HIT RATE", ">YOUR BLOCKS", ">EVICTED"],
        [
            (url, s["requests"], f"{s['hit_rate']:.1%}", s["own"]["blocks"], s["evictions"])
            for url, s in _answers(merged)
        ],
    )


def lookup(merged: Json) -> None:
    table(
        ["REPLICA", ">CACHED", ">SHARE", ">LOADABLE", "MISS"],
        [
            (
                *(url, a["cached_tokens"], share(a["cached_tokens"], a["prompt_tokens"])),
                *(a["loadable_tokens"], a["miss"] and a["miss"]["reason"]),
            )
            for url, a in _answers(merged)
        ],
    )
    say()
    if merged["cached_tokens"]:
        say(f"{merged['replica']} holds the longest prefix.")
    traffic_views.lookup(merged)


def blocks(merged: Json) -> None:
    if not merged["data"]:
        pool_views.blocks(merged)
        return
    numbers = {replica["url"]: str(n) for n, replica in enumerate(merged["replicas"], 1)}
    table(
        ["HASH", ">DEPTH", "STATE", ">HITS", "REPLICAS", "TEXT"],
        [
            (
                *(b["hash"][:SHORT_DIGITS], b["depth"], b["state"], b["hits"]),
                *(",".join(numbers[url] for url in b["held_by"]), quoted(b["text"], 40)),
            )
            for b in merged["data"]
        ],
    )
    say()
    say("Replicas: " + ", ".join(f"{n} is {url}" for url, n in numbers.items()))
    say_if_more(merged, "hash", SHORT_DIGITS)


def block(merged: Json) -> None:
    pool_views.block(merged)
    say()
    say(f"Held by {count(len(merged['held_by']), 'replica')}:")
    table(
        ["REPLICA", "STATE", ">HITS", ">IDLE", ">CHILDREN"],
        [
            (url, b["state"], b["hits"], traffic_views.age(b["last_used_at"]), b["child_count"])
            for url, b in _answers(merged)
        ],
    )


def requests(merged: Json) -> None:
    if not merged["data"]:
        traffic_views.requests(merged)
        return
    table(
        ["ID", "REPLICA", ">AGE", ">PROMPT", ">CACHED", "MISS", "STATUS"],
        [
            (
                *(r["id"], r["replica"], traffic_views.age(r["created_at"]), r["prompt_tokens"]),
                *(r["cached_tokens"], r["miss"] and r["miss"]["reason"], r["status"]),
            )
            for r in merged["data"]
        ],
    )
    say_if_more(merged, "id")


def _in_turn(view: View, merged: Json) -> None:
    for index, (url, answer) in enumerate(_answers(merged)):
        if index:
            say()
        say(f"{url}:")
        view(answer)


def _answers(merged: Json) -> list[tuple[str, Json]]:
    return [(each["url"], each["answer"]) for each in merged["replicas"] if each["answer"]]
