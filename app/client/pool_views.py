"""What the cache holds, for people to read."""

import time

from kvlens.app.client.connection import SHORT_DIGITS
from kvlens.app.client.terminal import (
    Json,
    count,
    duration,
    facts,
    quoted,
    say,
    say_if_more,
    share,
    size,
    table,
)
from kvlens.app.client.traffic_views import age, request_table


def stats(answer: Json) -> None:
    own = answer["own"]
    tokens = f"{answer['hit_tokens']:,} of {count(answer['queried_tokens'], 'prompt token')}"
    facts(
        {
            "Hit rate": f"{answer['hit_rate']:.1%} ({tokens})",
            "Requests": answer["requests"],
            "Time saved": f"at least {answer['time_saved_seconds']:,.1f} s",
            "Block size": count(answer["block_size"], "token"),
            "Your blocks": f"{own['blocks']:,} ({own['pinned_blocks']:,} pinned)",
            "Evicted blocks": answer["evictions"],
        }
    )
    if pool := answer["blocks"]:
        say()
        table(
            ["POOL", ">BLOCKS", ">SHARE", ">MEMORY"],
            [
                (
                    state,
                    pool[state],
                    share(pool[state], pool["total"]),
                    size(answer["bytes"][state]),
                )
                for state in ("in_use", "pinned", "cached", "free", "total")
            ],
        )
        say()
        table(
            ["GROUP", ">PAGE", ">IN USE", ">PINNED", ">CACHED", ">MEMORY"],
            map(_group_row, answer["groups"]),
        )
    if answer["tiers"][1:]:
        say()
        _tiers(answer)
    if answer["misses"]:
        say()
        rows = [(name, m["prompts"], m["tokens_lost"]) for name, m in answer["misses"].items()]
        table(["MISS", ">PROMPTS", ">TOKENS LOST"], sorted(rows, key=lambda row: -row[2]))
    if any(tenant["tenant"] for tenant in answer["tenants"] or ()):
        say()
        table(
            ["TENANT", ">REQUESTS", ">HIT RATE", ">BLOCKS", ">PINNED", ">SALTS"],
            map(_tenant_row, answer["tenants"]),
        )


def _tiers(answer: Json) -> None:
    rows = []
    for tier in answer["tiers"]:
        row = [
            tier["name"],
            tier["hit_tokens"],
            share(tier["hit_tokens"], answer["queried_tokens"]),
        ]
        if pool := tier["bytes"]:
            row += [size(pool["total"] - pool["free"]), size(pool["total"]), None, "ok"]
        elif status := tier["status"]:
            row += [size(status["used_bytes"]), size(status["total_bytes"])]
            row += [sum(status["faults"].values()), status["state"]]
        rows.append(row)
    headings = ["TIER", ">HIT TOKENS", ">HIT RATE", ">USED", ">SIZE", ">FAULTS", "STATE"]
    table(headings[: len(rows[0])], rows)
    for tier in answer["tiers"]:
        if tier["status"] and tier["status"]["last_fault"]:
            say(f"Last fault of {tier['name']}: {tier['status']['last_fault']}")


def _group_row(group: Json) -> tuple[object, ...]:
    pages = (group[f"{state}_pages"] for state in ("in_use", "pinned", "cached"))
    return group["name"], size(group["page_bytes"]), *pages, size(group["used_bytes"])


def _tenant_row(t: Json) -> tuple[object, ...]:
    rate = share(t["hit_tokens"], t["queried_tokens"])
    return t["tenant"], t["requests"], rate, t["blocks"], t["pinned_blocks"], t["salts"]


def capacity(answer: Json) -> None:
    if not answer["prompts"]:
        say("No prompts yet.")
        return
    table(
        ["SIZE", ">TOKENS", ">MEMORY", ">HIT RATE", ""],
        [
            (
                {None: "no limit", 1: "1x (now)"}.get(point["scale"]) or f"{point['scale']:g}x",
                point["cache_tokens"],
                size(point["cache_bytes"]),
                f"{point['hit_rate']:.1%}",
                "#" * round(20 * point["hit_rate"]),
            )
            for point in answer["data"]
        ],
    )
    say()
    prompts, real = count(answer["prompts"], "recent prompt"), answer["hit_rate"]
    say(f"Simulated with {answer['policy']} on {prompts}, which really got {real:.1%}.")
    if any((point["cache_tokens"] or 0) > answer["horizon_tokens"] for point in answer["data"]):
        say(f"Sizes above {answer['horizon_tokens']:,} tokens are simulated as that size.")


def blocks(answer: Json) -> None:
    if not answer["data"]:
        say("No blocks. Those under a salt show only with --salt.")
        return
    _block_table(answer["data"])
    say_if_more(answer, "hash", SHORT_DIGITS)


def _block_table(listed: list[Json]) -> None:
    table(
        ["HASH", ">DEPTH", ">TOKENS", "STATE", ">HITS", ">IDLE", "TEXT"],
        [
            (
                *(b["hash"][:SHORT_DIGITS], b["depth"], len(b["token_ids"]), b["state"]),
                *(b["hits"], age(b["last_used_at"]), quoted(b["text"], 40)),
            )
            for b in listed
        ],
    )


def block(answer: Json) -> None:
    facts(
        {
            "Hash": answer["hash"],
            "Parent": answer["parent_hash"],
            "Depth": answer["depth"],
            "State": answer["state"],
            "References": answer["ref_count"],
            "Hits": answer["hits"],
            "Created": f"{age(answer['created_at'])} ago",
            "Last used": f"{age(answer['last_used_at'])} ago",
            "Tier": f"{answer['tier']} ({', '.join(answer['groups'])})",
            "Loaded from": answer["loaded_from"],
            "Follows": quoted(answer["text_before"], from_end=True) if answer["depth"] else None,
            "Text": repr(answer["text"]),
            "Token ids": " ".join(map(str, answer["token_ids"])),
        }
    )
    if answer["children"]:
        say()
        say(f"Children ({len(answer['children']):,} of {answer['child_count']:,}):")
        _block_table(answer["children"])
    if answer["requests"]:
        say()
        say("Latest requests:")
        request_table(answer["requests"])


def cleared(answer: Json) -> None:
    say(f"Forgot {count(answer['deleted_blocks'], 'block')}.")


def pins(answer: Json) -> None:
    if answer["data"]:
        table(
            ["ID", ">TOKENS", ">BLOCKS", ">LEFT", "TEXT"],
            [
                (pin["id"], pin["tokens"], pin["blocks"], _left(pin), quoted(pin["text"], 40))
                for pin in answer["data"]
            ],
        )
    else:
        say("No pins.")
    say(f"{answer['used_blocks']:,} of your quota of {answer['quota_blocks']:,} blocks are used.")


def pinned(answer: Json) -> None:
    held = f"{count(answer['tokens'], 'token')} ({count(answer['blocks'], 'block')})"
    say(f"Pinned {held} for {_left(answer)}, as {answer['id']}")


def unpinned(answer: Json) -> None:
    say(f"Ended {answer['id']}. Its blocks stay until they are evicted.")


def _left(pin: Json) -> str:
    return duration(pin["expires_at"] - time.time())
