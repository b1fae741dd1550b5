"""The only way to the terminal. Whatever is printed through here stays text."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich import filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Json = dict[str, Any]
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}  # in seconds


class Failure(click.ClickException):
    """One line, and a status of 1."""

    def __init__(self, message: str) -> None:
        super().__init__(visible(message))


def visible(text: str) -> str:
    """With control, bidirectional and invisible characters spelt out, as in Python."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(line: str = "", colour: str | None = None, *, err: bool = False) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    line = visible(line).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(line if os.getenv("NO_COLOR") or not colour else click.style(line, colour), err=err)


def say_if_more(page: Json, key: str, length: int | None = None) -> None:
    """How to get the next page: by the first `length` characters of its last row's `key`."""
    if page["has_more"]:
        say(f"There are more: --after {page['data'][-1][key][:length]}", err=True)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, ensure_ascii=True))


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A heading that starts with `>` is of numbers. Lines never wrap, so ids can be copied."""
    columns = (Column(h.lstrip(">"), justify="right" if ">" in h else "left") for h in headings)
    grid = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        grid.add_row(*(Text(visible(_cell(value))) for value in row))  # Text has no markup
    console = Console()
    for line in console.render_lines(grid, console.options.update_width(100_000), pad=False):
        say("".join(segment.text for segment in line).rstrip())


def facts(named: dict[str, Any]) -> None:
    """Those that are None are left out."""
    table(["", ""], [fact for fact in named.items() if fact[1] is not None])


def _cell(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else str(value)


def quoted(text: str, limit: int = 60, *, from_end: bool = False) -> str:
    """Quotes show where a prompt's spaces are, and tell its text from ours."""
    if len(text) <= limit:
        return repr(text)
    return f"...{text[-limit:]!r}" if from_end else f"{text[:limit]!r}..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def share(part: int, whole: int) -> str:
    return f"{part / max(whole, 1):.1%}"


def size(number: int | None) -> str | None:
    return None if number is None else filesize.decimal(number)


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)  # the server's clock may be ahead
    unit = next((unit for unit, length in UNITS.items() if seconds >= 2 * length), "s")
    return f"{seconds / UNITS[unit]:.0f}{unit}"


def milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:,.0f} ms"
