"""From a command's arguments and files to a request's body."""

import json
import os
import sys
from pathlib import Path

import click

from kvlens.app.client.terminal import Failure, Json, say


def request_body(
    salt: str | None, prompt: str | None, file: str | None, body: str | None, role: str | None
) -> Json:
    given = sum(source is not None for source in (prompt, file, body))
    if given > 1 or (not given and sys.stdin.isatty()):
        raise click.UsageError("Give one of PROMPT, --file and --body, or pipe a prompt in.")
    if body is not None:
        if role:
            raise click.UsageError("--role is for text. A --body has its own roles.")
        fields = _parse(read_text(body), _name(body))
        if salt is not None and fields.get("cache_salt") not in (None, salt):
            raise Failure(f"{_name(body)} has a cache_salt that is not --salt. Give only one.")
        return fields
    if prompt in (None, "-"):
        prompt = _read_prompt("-" if file is None else file)
    elif os.path.isfile(prompt):  # noqa: PTH113 - Path.is_file fails on a long name
        say("Note: PROMPT is the text itself. To read that file, use --file or --body.", err=True)
    return {"messages": [{"role": role, "content": prompt}]} if role else {"prompt": prompt}


def _name(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_text(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with a BOM or not
    except OSError as error:
        raise Failure(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Failure(f"{_name(path)} is not UTF-8, at line {line}. Save it as UTF-8.") from None
    if not text.strip():
        raise Failure(f"{_name(path)} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_prompt(path: str) -> str:
    text = read_text(path).rstrip("\n")  # editors and echo add them
    try:
        _parse(text, path)
    except Failure:
        return text
    # As text it would miss, and nothing would say why.
    raise Failure(f"{_name(path)} holds a request in JSON. Give it as --body {path}.")


def _parse(text: str, name: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        advice = "JSON has no comments, code fences or trailing commas. Text goes in --file."
        raise Failure(f"{name} is not one JSON value: {error}. {advice}") from None
    match value:
        case {"prompt": _} | {"messages": _}:
            return dict(value)
        case [{"role": _}, *_]:
            return {"messages": value}
    raise Failure(f"{name} must hold a list of messages, or an object with prompt or messages.")
