"""Requests and their misses, for people to read."""

import textwrap
import time

from kvlens.app.client.terminal import (
    Json,
    count,
    duration,
    facts,
    milliseconds,
    quoted,
    say,
    say_if_more,
    share,
    table,
)

WIDTH = 88  # of a paragraph


def age(moment: float) -> str:
    return duration(time.time() - moment)


def lookup(answer: Json) -> None:
    text, cut = "".join(block["text"] for block in answer["blocks"]), answer["cached_text_length"]
    loadable = answer["loadable_tokens"]
    whole = answer | {"cached_tokens": answer["cached_tokens"] + loadable}
    note = f" Of them, {loadable:,} would be loaded from a lower tier." if loadable else ""
    _prompt(whole, {"cached": text[:cut], "computed": text[cut:]}, note)


def requests(answer: Json) -> None:
    if not answer["data"]:
        say("No requests. Those under a salt show only with --salt.")
        return
    request_table(answer["data"])
    say_if_more(answer, "id")


def request_table(listed: list[Json]) -> None:
    table(
        ["ID", ">AGE", ">PROMPT", ">CACHED", ">TTFT", "RESULT", "KEY"],
        [
            (
                *(r["id"], age(r["created_at"]), r["prompt_tokens"], r["cached_tokens"]),
                *(milliseconds(r["timings"]["first_token"]), _result(r), r["prompt_cache_key"]),
            )
            for r in listed
        ],
    )


def _result(request: Json) -> str:
    result = _kind(request["miss"]) if request["miss"] else "hit"
    if request["loaded_tokens"]:
        result += f" (from {request['tier']})"
    if request["status"] == "finished":
        return result
    return f"{result}, {request['status']}" if request["miss"] else str(request["status"])


def request(answer: Json) -> None:
    loads = answer["loaded_tokens"]
    facts(
        {
            "Id": answer["id"],
            "Request id": answer["request_id"],
            "Route": answer["route"],
            "Key": answer["prompt_cache_key"],
            "Arrived": f"{age(answer['created_at'])} ago",
            "Status": answer["status"],
            "Generated": count(answer["completion_tokens"], "token"),
            "Tier": answer["tier"],
            "Loaded": ", ".join(f"{n:,} from {tier}" for tier, n in loads.items()) or None,
            "Queued": milliseconds(answer["timings"]["queued"]),
            "First token": milliseconds(answer["timings"]["first_token"]),
            "In all": milliseconds(answer["timings"]["total"]),
        }
    )
    for prompt in answer["prompts"]:
        say()
        if answer["prompt_count"] > 1:
            say(f"Prompt {prompt['index']}:")
        _prompt(prompt, prompt["excerpt"])


def _prompt(prompt: Json, excerpt: Json | None, note: str = "") -> None:
    """How much of it hit, where the hit ends, and why there."""
    cached, tokens, miss = prompt["cached_tokens"], prompt["prompt_tokens"], prompt["miss"]
    if cached is None:
        say(f"Its {count(tokens, 'token')} did not start.")
        return
    say(f"{cached:,} of {count(tokens, 'token')} cached ({share(cached, tokens)}).{note}")
    if excerpt and excerpt["cached"]:
        say(f"  cached    {quoted(excerpt['cached'], from_end=True)}")
    if excerpt and excerpt["computed"]:
        say(f"  computed  {quoted(excerpt['computed'])}")
    if miss:
        say()
        say(f"Miss at token {miss['position']:,}: {_kind(miss)}")
        _explain(miss)


def misses(answer: Json) -> None:
    if not answer["data"]:
        say("No misses. Those under a salt show only with --salt.")
        return
    table(
        ["MISS", "IN", ">PROMPTS", ">TOKENS LOST", ">COMPUTED"],
        [
            (_kind(c), c["role"], c["prompts"], c["tokens_lost"], c["missed_tokens"])
            for c in answer["data"]
        ],
    )
    for cause in answer["data"]:
        if cause["reason"] != "new":  # which is no fault
            say()
            say(f"{_kind(cause)}, as in {cause['example_id']}")
            _explain(cause["example"])


def _kind(miss: Json) -> str:
    return f"{miss['reason']}: {miss['cause']}" if miss["cause"] else str(miss["reason"])


def _explain(miss: Json) -> None:
    for line in textwrap.wrap(miss["advice"], WIDTH, break_on_hyphens=False):
        say(f"  {line}")
    for field, sign, colour in (
        ("text_before", " ", None),
        ("cached_text", "-", "red"),
        ("prompt_text", "+", "green"),
        ("text_after", " ", None),
    ):
        if miss[field]:
            say(f"  {sign} {miss[field]!r}", colour)
