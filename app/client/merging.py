"""One answer, in a single server's form, from those of several replicas. They come by URL."""

from collections import defaultdict
from operator import itemgetter
from typing import Any

from kvlens.app.client.terminal import Failure, Json

SETTINGS = {"block_size", "page_bytes"}  # numbers that do not add up
STATES = ["cached", "in_use", "pinned"]  # a block shows the last that any replica gives
TIER_STATES = ["ok", "read_only", "down"]  # likewise


def stats(answers: dict[str, Json]) -> Json:
    values = list(answers.values())
    whole: Json = _added(values)
    for part in (whole, *whole["tiers"]):
        part["hit_rate"] = part["hit_tokens"] / max(whole["queried_tokens"], 1)
    statuses = [tier["status"] for value in values for tier in value["tiers"] if tier["status"]]
    for merged in (tier["status"] for tier in whole["tiers"] if tier["status"]):
        alike = [status for status in statuses if status["name"] == merged["name"]]
        merged["state"] = max((status["state"] for status in alike), key=TIER_STATES.index)
        for size in ("used_bytes", "total_bytes") if merged["name"] == "remote" else ():
            merged[size] = max(filter(None, (s[size] for s in alike)), default=None)  # it is shared
    return whole


def longest_hit(answers: dict[str, Json]) -> Json:
    hit = itemgetter("cached_tokens", "loadable_tokens")
    url = max(answers, key=lambda url: hit(answers[url]))
    return answers[url] | {"replica": url}


def pins(answers: dict[str, Json]) -> Json:
    listed = newest_first({url: answer["data"] for url, answer in answers.items()})
    return dict(_added([answer | {"data": None} for answer in answers.values()]), data=listed)


def deletion(answers: dict[str, Json]) -> Json:
    values = answers.values()
    pending = sorted({tier for value in values for tier in value.get("pending_tiers", ())})
    deleted = sum(value["deleted_blocks"] for value in values)
    merged: Json = {"deleted_blocks": deleted, "success": not pending}
    return merged | ({"pending_tiers": pending} if pending else {})


def first(answers: dict[str, Json]) -> Json:
    """For a request or a pin, which one replica has."""
    url = next(iter(answers))
    return answers[url] | {"replica": url}


def apart(answers: dict[str, Json]) -> Json:
    """For answers that do not add up. They are shown in turn."""
    return {}


def block(copies: dict[str, Json]) -> Json:
    """What cannot be merged, such as its children, is from the replica where it was hit most."""
    values = copies.values()
    return max(values, key=itemgetter("hits")) | {
        "hits": sum(copy["hits"] for copy in values),
        "ref_count": sum(copy["ref_count"] for copy in values),
        "state": max((copy["state"] for copy in values), key=STATES.index),
        "created_at": min(copy["created_at"] for copy in values),
        "last_used_at": max(copy["last_used_at"] for copy in values),
        "held_by": list(copies),
    }


def blocks(listings: dict[str, list[Json]], sort: str | None, order: str | None) -> list[Json]:
    copies: defaultdict[str, dict[str, Json]] = defaultdict(dict)
    for url, listing in listings.items():
        for copy in listing:
            copies[copy["hash"]][url] = copy
    field = sort if sort in ("hits", "depth") else f"{sort or 'created'}_at"
    descending = order == "desc" if order else sort in ("hits", "last_used")
    key = itemgetter(field, "created_at", "depth")
    return sorted(map(block, copies.values()), key=key, reverse=descending)


def newest_first(listings: dict[str, list[Json]]) -> list[Json]:
    rows = (row | {"replica": url} for url, listing in listings.items() for row in listing)
    return sorted(rows, key=itemgetter("created_at"), reverse=True)


def page(rows: list[Json], key: str, after: str | None, limit: int) -> Json:
    start = 0
    if after is not None:
        start = next((at for at, row in enumerate(rows, 1) if row[key] == after), 0)
        if not start:
            raise Failure("--after is not in this list on any replica. It may have gone since.")
    end = start + limit
    return {"object": "list", "data": rows[start:end], "has_more": len(rows) > end}


def _added(values: list[Any], name: str = "") -> Any:
    """Adds up numbers: in objects by field, and in lists by each entry's name or tenant."""
    values = [value for value in values if value is not None]
    match values:
        case []:
            return None
        case [dict(), *_]:
            fields = dict.fromkeys(field for value in values for field in value)
            return {field: _added([v.get(field) for v in values], field) for field in fields}
        case [list(), *_]:
            alike = defaultdict(list)
            for entry in (entry for value in values for entry in value):
                alike[entry.get("name"), entry.get("tenant")].append(entry)
            return [_added(entries) for entries in alike.values()]
    adds_up = type(values[0]) in (int, float) and name not in SETTINGS
    return sum(values) if adds_up else values[0]
