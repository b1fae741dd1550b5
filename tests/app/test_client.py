"""`kvlens cache`, against a real server whose tokens are bytes."""

import contextlib
import http.server
import json
import os
import pty
import re
import socket
import subprocess
import sys
import threading
import time

import pytest
from click.testing import CliRunner

from kvlens.app import limits
from kvlens.app.cli import main
from support.server import PATIENCE, byte_model, serving

ADMIN, USER = "key-of-the-admin", "key-of-the-user"
RULES = "Be brief and polite. Orders ship within two days, and returns are free for a month."
HOSTILE = "\x1b[31m\x1b]0;x\x07\r\x08\x7f\x9b\u202e\u2066\u2028[red]r[/red][/]:smile:"
PROCESS = [sys.executable, "-P", "-m", "kvlens"]


@pytest.fixture(scope="module")
def keyed_server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(f'[tenants."[b]acme\\u001b[2J"]\nkey = "{USER}"\n')
    with serving(byte_model(), "--api-keys-file", keys, key=ADMIN) as server:
        yield server
        assert "Traceback" not in server.log


class Cli:
    def __init__(self, url):
        self.env = {"KVLENS_URL": url, "KVLENS_API_KEY": ADMIN}

    def run(self, *arguments, input=None, **runner):
        result = CliRunner(**runner).invoke(
            main, ["cache", *map(str, arguments)], input, self.env, False, color=True
        )
        assert ADMIN not in result.output and USER not in result.output
        return result

    def __call__(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options))

    def rows(self, *arguments):
        return [re.split(" {2,}", line) for line in self(*arguments).splitlines()[1:]]

    def error(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert (result.exit_code, result.stdout) == (1, ""), result.output
        (line,) = result.stderr.splitlines()
        return line

    def misuse(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 2, result.output
        return result.stderr.splitlines()[-1]


@pytest.fixture
def server(keyed_server):
    keyed_server.post("/reset_prefix_cache")
    return keyed_server


@pytest.fixture
def cli(server):
    return Cli(server.url)


@pytest.fixture
def salt(request):
    """Clearing keeps the history, so a test that reads it needs a namespace of its own."""
    return request.node.name


def send(server, prompt, headers=None, **body):
    body = {"prompt": prompt, "max_tokens": 1, **body}
    response = server.http.post("/v1/completions", json=body, headers=headers)
    return response.raise_for_status().json()["id"]


def held(server, **headers):
    return [block["text"] for block in server.get("/v1/cache/blocks", headers=headers)["data"]]


@contextlib.contextmanager
def other_server(status, body):
    """Gives its URL, and the list of the methods that it was called with."""
    methods = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            methods.append(self.command)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST = do_DELETE = answer

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{other.server_port}", methods
        finally:
            other.shutdown()


@pytest.mark.parametrize(
    ("command", "route"),
    [("stats", ""), *((name, f"/{name}") for name in ("blocks", "requests", "misses", "capacity"))],
)
def test_json_is_the_servers(cli, server, command, route):
    send(server, "héllo")
    assert cli.json(command) == server.get(f"/v1/cache{route}", params={"limit": 20})


def test_stats(cli, server):
    for _ in range(2):
        send(server, "x" * 40, {"Authorization": f"Bearer {USER}"}, cache_salt="stats")
    own = cli("stats", "--api-key", USER, "--salt", "stats")
    assert "50.0% (40 of 80 prompt tokens)" in own
    assert "POOL" not in own and "TENANT" not in own
    rows = cli.rows("stats")
    assert [row[1] for row in rows if row[0] in ("cached", "free", "total")] == ["3", "253", "256"]
    assert [row[3] for row in rows if row[0] == r"[b]acme\x1b[2J"] == ["3"]


def test_capacity(cli, server):
    send(server, RULES)
    rates = [f"{point['hit_rate']:.1%}" for point in server.get("/v1/cache/capacity")["data"]]
    rows = cli.rows("capacity")[:7]
    assert [row[3] for row in rows] == rates
    assert (rows[2][:2], rows[6][:2]) == (["1x (now)", "4,096"], ["no limit", "-"])


@pytest.mark.parametrize("command", ["blocks", "requests", "misses"])
def test_an_empty_list_says_so(cli, command):
    assert cli(command, "--salt", "unused").startswith(f"No {command}.")


@pytest.mark.parametrize(
    ("flags", "letters"),
    [
        ("", "abcd"),
        ("--order desc", "dcba"),
        ("--sort hits --limit 1", "d"),
        ("--min-hits 1", "d"),
        ("--partial", "c"),
        ("--full", "abd"),
        ("--min-depth 1 --max-depth 1", "b"),
        ("--max-depth 0", "ad"),
        ("--state pinned", "d"),
        ("--parent {a}", "b"),
        ("--after {a} --limit 2", "bc"),
    ],
)
def test_blocks_are_filtered_and_sorted(cli, server, flags, letters):
    send(server, "a" * 16 + "b" * 16 + "c")
    server.post("/v1/cache/pins", prompt="d" * 16)
    send(server, "d" * 16)
    flags = flags.format(a=cli.rows("blocks")[0][0]).split()
    assert "".join(row[-1][1] for row in cli.rows("blocks", *flags)) == letters


def test_a_page_says_how_to_get_the_next(cli, server, salt):
    for prompt in "abc":
        send(server, prompt, cache_salt=salt)
    for command in ("blocks", "requests"):
        hint = cli.run(command, "--salt", salt, "--limit", 2).stderr.split()[-2:]
        (row,) = cli.rows(command, "--salt", salt, *hint)
        assert row[0] == cli.rows(command, "--salt", salt)[2][0]


def test_one_block_by_the_start_of_its_hash(cli, server, monkeypatch):
    id = send(server, "a" * 16 + "b" * 16 + "c")
    _, block, child = server.get("/v1/cache/blocks")["data"]
    monkeypatch.setattr(limits, "LISTED", 1)  # so that it is not on the first page
    shown = cli("blocks", block["hash"][:12].upper())
    for part in (block["hash"], block["parent_hash"], repr("b" * 16), child["hash"][:12], id):
        assert part in shown
    assert "No block of yours" in cli.error("blocks", "0" * 12)
    assert "not the hash of a block of yours" in cli.error("blocks", "0" * 64)


def test_a_divergence_is_a_diff_wherever_it_is_shown(cli, server, salt):
    send(server, f"It is 09:15 now. {RULES}", cache_salt=salt)
    looked_up = cli("lookup", f"It is 17:40 now. {RULES}", "--salt", salt)
    id = send(server, f"It is 17:40 now. {RULES}", cache_salt=salt)
    assert "6 of 100 tokens cached (6.0%).\n  cached    'It is '\n  computed  '17:40" in looked_up
    for shown in (looked_up, cli("requests", id, "--salt", salt), cli("misses", "--salt", salt)):
        assert "diverged: changed_value" in shown
        assert "Moving it to the end" in shown
        assert "\x1b[31m  - '09:15'\x1b[0m\n\x1b[32m  + '17:40'\x1b[0m" in shown
    assert cli.rows("misses", "--salt", salt)[0] == [
        "diverged: changed_value",
        "-",
        "1",
        "89",
        "94",
    ]


def test_requests_are_filtered(cli, server, salt):
    new = send(server, f"It is 09:15 now. {RULES}", cache_salt=salt, prompt_cache_key="é &")
    diverged, hit = (send(server, f"It is 17:40 now. {RULES}", cache_salt=salt) for _ in range(2))

    def listed(*flags):
        return [request["id"] for request in cli.json("requests", "--salt", salt, *flags)["data"]]

    assert listed("--since", "1d") == listed("--since", "2020-01-31") == [hit, diverged, new]
    assert listed("--until", "1d") == listed("--since", "2999-01-31T09:00Z") == []
    assert listed("--reason", "hit") == [hit]
    assert listed("--cause", "changed_value") == [diverged]
    assert listed("--prompt-cache-key", "é &") == [new]
    results = [row[5] for row in cli.rows("requests", "--salt", salt)]
    assert results == ["hit", "diverged: changed_value", "new"]
    assert "'evicted'" in cli.error("requests", "--reason", "bored")
    assert cli.json("misses", "--salt", salt, "--since", "2999-01-31")["data"] == []


@pytest.mark.parametrize("name", ["a/b?c#d %41", "..", "[red]x[/]"])
def test_a_batch_by_its_request_id(cli, server, name):
    id = send(server, ["one", "three"], {"X-Request-Id": name})
    shown = cli("requests", name)
    assert id in shown and name in shown
    assert "Prompt 1:" in shown and "of 5 tokens cached" in shown


def test_a_request_whose_text_was_cleared(cli, server):
    send(server, f"It is 09:15 now. {RULES}")
    id = send(server, f"It is 17:40 now. {RULES}")
    server.post("/reset_prefix_cache")
    shown = cli("requests", id)
    assert "changed_value" in shown and "17:40" not in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(cli, server, tmp_path, encoding, newline):
    text, file = "Café,\n\nthé", tmp_path / "file"
    messages = [{"role": "system", "content": text}]
    plain = server.post("/v1/cache/lookup", prompt=text)
    chat = server.post("/v1/cache/lookup", messages=messages)
    for flags, content, expected in [
        (["--file"], text, plain),
        (["--role", "system", "--file"], text, chat),
        (["--body"], json.dumps(messages, indent=1, ensure_ascii=False), chat),
        (["--body"], json.dumps({"messages": messages, "stream": True}), chat),
        (["--body"], json.dumps({"prompt": list(text.encode())}), plain),
    ]:
        file.write_text(content + "\n", encoding, newline=newline)
        assert cli.json("lookup", *flags, file) == expected
        assert cli.json("lookup", *flags, "-", input=file.read_bytes()) == expected


def test_a_prompt_as_an_argument_or_from_a_pipe(cli, server):
    send(server, "hello")
    for arguments in (["hello"], ["-"], []):
        assert cli("lookup", *arguments, input="hello\n").startswith("5 of 5 tokens cached")
    assert cli.json("lookup", "x" * 900 + "\n")["prompt_tokens"] == 901
    assert "use --file" in cli.run("lookup", __file__).stderr


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("--file", None, "No such file"),
        ("--file", b" \n", "is empty"),
        ("--file", "tea\ncafé".encode("cp1252"), "not UTF-8, at line 2"),
        ("--file", b'{"prompt": "a"}', "Give it as --body"),
        ("--body", b"Hello", "Text goes in --file"),
        ("--body", b'{"prompt": "a"}\n{"prompt": "b"}', "not one JSON value: Extra data: line 2"),
        ("--body", b'{"input": "a"}', "prompt or messages"),
        ("--body", b'[{"role": "robot", "content": "a"}]', "messages[0].role"),
        ("--body", b'{"prompt": "\\ud800"}', "valid Unicode"),
        ("--body", b'{"prompt": "a", "model": "other"}', "'other' does not exist"),
        ("--body", b'{"prompt": "a", "cache_salt": "other"}', "not --salt"),
    ],
)
def test_a_bad_file(cli, tmp_path, flag, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    assert cause in cli.error("lookup", flag, tmp_path / "file", "--salt", "s")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lookup a --file b", "Give one of"),
        ("lookup --body b --role user", "--role is for text"),
        ("blocks abc", "first 12 digits"),
        ("blocks 0123456789ab --sort hits", "'--sort' does not go with HASH"),
        ("requests x --limit 3", "'--limit' does not go with ID"),
        ("requests --since yesterday", "is not a time"),
        ("pin a --ttl soon", "is not a duration"),
        ("pin a --list", "does not go with --list"),
        ("pin --delete ..", "Give a pin's id"),
        ("clear --yes", "Give one of"),
        ("clear 0123456789ab --all --yes", "Give one of"),
        ("clear --all --salt s --yes", "'--salt' does not go with --all"),
    ],
)
def test_misuse(cli, arguments, cause):
    assert cause in cli.misuse(*arguments.split())


def test_a_pin_is_made_listed_and_ended(cli, server):
    start = time.time()
    id = cli("pin", "--role", "system", RULES, "--ttl", "3d").split()[-1]
    (pin,) = server.get("/v1/cache/pins")["data"]
    assert start <= pin["expires_at"] - 3 * 86400 <= time.time()
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Hi"}]
    assert server.post("/v1/cache/lookup", messages=messages)["cached_tokens"] == pin["tokens"]
    assert cli.rows("pin", "--list")[0][:4] == [id, str(pin["tokens"]), "6", "3d"]
    assert "58 of your 64 are left" in cli.error("pin", "x" * 1000)
    assert id in cli("pin", "--delete", id)
    assert cli("pin", "--list").startswith("No pins.\n0 of your quota of 64")
    assert "no such pin" in cli.error("pin", "--delete", id)


def test_clear_takes_only_what_it_is_told_to(cli, server):
    send(server, "a" * 16 + "b")
    send(server, "c")
    send(server, "d", cache_salt="s")
    top = cli.rows("blocks")[0][0]
    for target in (top, "--mine", "--all"):
        assert "Give --yes" in cli.error("clear", target, input="y\n")
    assert "admin" in cli.error("clear", "--all", "--yes", "--api-key", USER)
    assert "--salt" in cli.error("clear", "--mine", "--yes", "--salt", "")  # an unset variable
    assert cli("clear", top, "--yes") == "Forgot 2 blocks.\n"
    assert held(server) == ["c"]
    assert cli("clear", "--mine", "--yes") == "Forgot 1 block.\n"
    assert (held(server), held(server, **{"X-Cache-Salt": "s"})) == ([], ["d"])
    assert cli("clear", "--all", "--yes") == "Forgot 1 block.\n"


@pytest.mark.parametrize(("reply", "status", "left"), [(b"\n", 1, ["a"]), (b"y\n", 0, [])])
def test_clear_asks_at_a_terminal(cli, server, reply, status, left):
    send(server, "a")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, reply)
    result = subprocess.run(
        [*PROCESS, "cache", "clear", "--mine"],
        env=os.environ | cli.env,
        stdin=terminal,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    os.close(keyboard)
    os.close(terminal)
    assert f"Forget your 1 block at {server.url}? [y/N]" in result.stderr
    assert (result.returncode, held(server)) == (status, left)


def test_a_salt_goes_in_a_header_as_utf8(cli, server):
    send(server, "a", cache_salt="pepper é 塩")
    assert cli.json("blocks")["data"] == []
    assert cli.rows("blocks", "--salt", "pepper é 塩")[0][-1] == "'a'"
    assert "pepper" not in server.log


def test_text_stays_text(cli, server, salt):
    cli.env["NO_COLOR"] = "1"
    salted = ["--salt", salt]
    send(server, f"a {RULES}", cache_salt=salt)
    id = send(server, f"{HOSTILE} {RULES}", cache_salt=salt, prompt_cache_key=HOSTILE)
    first = cli.rows("blocks", "--max-depth", 0, *salted)[-1][0]
    cli("pin", HOSTILE, *salted)
    lists = [["blocks"], ["requests"], ["misses"], ["pin", "--list"]]
    for command in [*lists, ["blocks", first], ["requests", id], ["lookup", HOSTILE]]:
        for flags, escape in (([], r"\x1b["), (["--json"], r"\u001b[")):
            shown = cli(*command, *flags, *salted)
            assert shown.replace("\n", "").isprintable(), command
            assert escape in shown, command
    assert cli.rows("requests", *salted)[0][-1] == repr(HOSTILE)[1:-1]
    assert cli.json("requests", id, *salted)["prompt_cache_key"] == HOSTILE
    assert r"\x1b[" in cli.error("clear", first, *salted)
    assert cli.error("lookup", "--file", HOSTILE).isprintable()


def test_a_terminal_that_is_not_utf8(cli, server):
    send(server, "塩")
    assert r"'\u5869'" in cli("blocks", charset="cp1252")


@pytest.mark.parametrize("form", ["http://{}/", "http://{}/v1", " http://{}/v1/ ", "{}"])
def test_forms_of_a_url(cli, server, form):
    url = form.format(server.url.removeprefix("http://"))
    assert cli.json("stats", "--url", url)["block_size"] == 16


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://"])
def test_a_bad_url(cli, url):
    assert "--url must be" in cli.error("stats", "--url", url)


def test_keys(cli):
    assert "needs an API key" in cli.error("stats", "--api-key", "")
    assert "refused the API key" in cli.error("stats", "--api-key", f"{USER}-not")
    assert "--api-key goes in a header" in cli.error("stats", "--api-key", f"{USER}\nmore")
    assert "needs an admin's API key" in cli.error("capacity", "--api-key", USER)
    assert cli.json("stats", "--api-key", f"{USER}\r\n")["admin"] is False


def test_a_server_that_is_down(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        line = cli.error("stats", "--url", f"http://me:{USER}@{address}")
    assert f"No answer from http://{address}" in line and "Check --url" in line


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, "<html>", "not answer like a kvlens server"),
        (200, '{"success": true}', "not answer like a kvlens server"),
        (404, '{"detail": "Not Found"}', "gave 404"),
        (404, '{"error": {"message": "Not Found", "param": null}}', "Check --url"),
        (502, "Bad gateway", "is failing"),
        (403, json.dumps({"error": {"message": f"{ADMIN}\n\x1b!", "param": None}}), r"***\n\x1b!"),
    ],
)
def test_another_kind_of_server(cli, status, body, cause):
    with other_server(status, body) as (url, methods):
        assert cause in cli.error("stats", "--url", url)
        assert cause in cli.error("clear", "--all", "--yes", "--url", url)
    assert methods == ["GET", "GET"]


@pytest.mark.parametrize("arguments", ["cache stats", "serve --help"])
def test_nothing_heavy_is_imported(cli, arguments):
    result = subprocess.run(
        [*PROCESS, *arguments.split()],
        env=os.environ | cli.env | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=True,
    )
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "click" in imported
    assert not imported & {"torch", "transformers", "fastapi", "numpy", "numba", "huggingface_hub"}
