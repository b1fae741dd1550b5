"""The kinds of value, and the options, that the commands share."""

import functools
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from kvlens.app import limits
from kvlens.app.client import replica_views
from kvlens.app.client.connection import HASH_DIGITS, SHORT_DIGITS
from kvlens.app.client.fleet import Fleet, connect
from kvlens.app.client.terminal import UNITS, Failure, Json, say_json

Decorator = Callable[[Any], Any]
Result = tuple[Json, Callable[[Json], None]]  # the server's answer, and how people read it


def block_hash(text: str) -> str:
    if not re.fullmatch(f"[0-9a-fA-F]{{{SHORT_DIGITS},{HASH_DIGITS}}}", text):
        raise ValueError(f"Give a block's hash, or at least its first {SHORT_DIGITS} digits.")
    return text.lower()


def pin_id(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text):
        raise ValueError("Give a pin's id, as `kvlens cache pin --list` shows it.")
    return text


def seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text)):
        raise ValueError(f"{text!r} is not a duration, such as 90s, 10m, 2h or 1d.")
    return float(found[1]) * UNITS[found[2] or "s"]


def moment(text: str) -> float:
    """As Unix time. A bare number is refused: it could be that, or seconds ago."""
    try:
        if text.endswith(tuple(UNITS)):
            return max(time.time() - seconds(text), 0)
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise ValueError(f"{text!r} is not a time, such as 10m or 2027-01-31T09:00.") from None


def together(*decorators: Decorator) -> Decorator:
    return lambda target: functools.reduce(lambda f, wrap: wrap(f), reversed(decorators), target)


def client(command: Callable[..., Result]) -> Any:
    """Gives a command its server, or its replicas as one, and prints its result."""

    @click.option(
        "--url",
        multiple=True,
        default=["http://127.0.0.1:8000"],
        envvar="KVLENS_URL",
        show_default=True,
        show_envvar=True,
        metavar="URL",
        help="The server. For several replicas, repeat it or use commas.",
    )
    @click.option("--api-key", envvar="KVLENS_API_KEY", show_envvar=True, metavar="KEY")
    @click.option("--salt", help="Work on what is under this cache_salt.")
    @click.option("--json", "as_json", is_flag=True, help="Print the server's JSON.")
    @functools.wraps(command)
    def run(
        url: tuple[str, ...], api_key: str | None, salt: str | None, as_json: bool, **given: Any
    ) -> None:
        with connect(url, api_key, salt) as server:
            answer, show = command(server, **given)
            if isinstance(server, Fleet):
                show = replica_views.in_place_of(show)
            (say_json if as_json else show)(answer)
            if pending := answer.get("pending_tiers"):
                tiers = " and ".join(pending)
                raise Failure(f"Not yet deleted from the {tiers} tier. The server goes on trying.")

    return run


limit = click.option(
    "--limit", type=click.IntRange(1, limits.LISTED), default=20, show_default=True, help="Rows."
)
since = click.option(
    "--since", type=moment, metavar="TIME", help="So long ago, such as 10m, or an ISO 8601 time."
)
prompt = together(
    click.argument("prompt", required=False),
    click.option("-f", "--file", metavar="FILE", help="The prompt's text; - is standard input."),
    click.option("-b", "--body", metavar="FILE", help="JSON: a request's body, or its messages."),
    click.option(
        "--role", type=click.Choice(["system", "user"]), help="Send the text as a chat message."
    ),
)
