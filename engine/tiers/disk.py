"""A store on disk: a file for each entry, and an index of them in SQLite.

Files come and go only within a transaction on the index, which is so the lock between servers
that share the folder. A crash can leave a file with no row or a row with no file: the first is
never read, the second is a miss, and `open` clears both away.
"""

import errno
import json
import os
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from kvlens.engine.tiers.entries import FORMAT, Bytes
from kvlens.engine.tiers.store import Fill
from kvlens.errors import ConfigError

SCHEMA = [
    "CREATE TABLE entries (file INTEGER PRIMARY KEY, key TEXT UNIQUE, bytes INTEGER, used INTEGER)",
    "CREATE INDEX by_use ON entries (used)",
    "CREATE TABLE totals (entries INTEGER, bytes INTEGER)",
    "CREATE TRIGGER added AFTER INSERT ON entries BEGIN "
    "UPDATE totals SET entries = entries + 1, bytes = bytes + new.bytes; END",
    "CREATE TRIGGER removed AFTER DELETE ON entries BEGIN "
    "UPDATE totals SET entries = entries - 1, bytes = bytes - old.bytes; END",
]
# Lists go in and out as JSON, so that a whole batch runs with the GIL released once.
KEYS = "(SELECT value FROM json_each(?))"
NEIGHBOURS = """SELECT json_group_array(json_array(
    (SELECT max(key) FROM entries WHERE key < value),
    (SELECT min(key) FROM entries WHERE key >= value))) FROM json_each(?)"""
PASSING_TROUBLE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOMEM,
}
NO_ROOM = errno.ENOSPC, errno.EDQUOT
SECTOR_BYTES = 4096
EMPTY_BYTES = 64 << 10  # of the folders, the index and its journal
KEY_COPIES = 8  # in the index and its journal, in pages that are half full
WRITER_PATIENCE = 10.0  # seconds, for another server's transaction
SCANNED_KEYS = 1000


class DiskStore:
    def __init__(self, folder: Path, size: int, timeout: float) -> None:
        self._top, self._size, self._timeout = folder, size, timeout
        self._folder = folder / f"kvlens-{FORMAT}"  # nothing outside it is touched
        self._index, self._files = self._folder / "index.sqlite", self._folder / "entries"
        self._was_full = False
        try:
            self._make_folders()
        except OSError as error:
            if error.errno not in NO_ROOM:  # a full disk is only a fault
                raise ConfigError(f"Cannot use --disk-cache {folder}: {error.strerror}.") from None

    def open(self) -> str | None:
        if self._was_full:  # nothing is damaged, and a check of a large index is slow
            self._was_full = False
            return None
        self._make_folders()
        try:
            return self._mend()
        except (sqlite3.DatabaseError, TypeError, ValueError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in PASSING_TROUBLE:
                raise
        for path in self._folder.glob(f"{self._index.name}*"):
            path.unlink(missing_ok=True)
        self._mend()
        return "its index was damaged, so it starts empty"

    def has(self, keys: list[str]) -> list[bool]:
        files = self._find(keys)
        return [key in files for key in keys]

    def near(self, keys: list[str]) -> list[str]:
        return [key for pair in self._ask(NEIGHBOURS, json.dumps(keys)) for key in pair if key]

    def get(self, keys: list[str]) -> list[Bytes | None]:
        files = self._find(keys)
        return [self._read(files[key]) if key in files else None for key in keys]

    def put(self, entries: dict[str, Bytes]) -> None:
        rows: list[tuple[int, str, int, int]] = []
        room, now = self._size - EMPTY_BYTES, time.time_ns()
        for key, entry in reversed(entries.items()):
            size = -(-len(entry) // SECTOR_BYTES) * SECTOR_BYTES + KEY_COPIES * len(key)
            if size <= room:
                rows.append((secrets.randbits(63), key, size, now - len(rows)))
                room -= size
        try:
            with self._transaction() as index:
                self._delete(index, list(entries))
                self._shrink(index, room)
                index.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)
                for file, key, *_ in rows:
                    with open(self._path(file), "xb", opener=_private) as stream:
                        stream.write(entries[key].data)
        except Exception as error:
            self._was_full = getattr(error, "errno", None) in NO_ROOM
            self._unlink(file for file, *_ in rows)
            raise

    def touch(self, keys: list[str]) -> list[bool]:
        with self._transaction() as index:
            index.execute(
                "UPDATE entries SET used = ? - listed.key FROM json_each(?) AS listed "
                "WHERE entries.key = listed.value",
                (time.time_ns(), json.dumps(keys)),
            )
        return self.has(keys)

    def scan(self, prefix: str) -> Iterator[list[str]]:
        query = (
            "SELECT json_group_array(key) FROM "
            "(SELECT key FROM entries WHERE key > ? AND key < ? ORDER BY key LIMIT ?)"
        )
        last = prefix
        while keys := self._ask(query, last, prefix + "~", SCANNED_KEYS):
            yield keys
            last = max(keys)

    def delete(self, keys: list[str]) -> None:
        with self._transaction() as index:
            self._delete(index, keys)

    def fill(self) -> Fill:
        entries, used = self._ask("SELECT json_array(entries, bytes) FROM totals")
        return Fill(entries, used, self._size)

    def _make_folders(self) -> None:
        for folder in (self._top, self._folder, self._files):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if self._folder.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{self._folder.name} is another user's")
        self._folder.chmod(0o700)

    def _mend(self) -> str | None:
        """Make the index agree with the files. Raises if it is damaged."""
        # Never opened if it exists: closing it would drop this process's locks on it.
        with suppress(FileExistsError):
            self._index.touch(0o600, exist_ok=False)
        with self._transaction() as index:
            schema = [sql for (sql,) in index.execute("SELECT sql FROM sqlite_master") if sql]
            if not schema:
                for statement in (*SCHEMA, "INSERT INTO totals VALUES (0, 0)"):
                    index.execute(statement)
            elif sorted(schema) != sorted(SCHEMA) or not _is_sound(index):
                raise sqlite3.DatabaseError
            listed = {
                _file_name(file): file for (file,) in index.execute("SELECT file FROM entries")
            }
            present = {path.name for path in self._files.iterdir()}
            for name in present - listed.keys():
                (self._files / name).unlink(missing_ok=True)
            self._remove(index, [listed[name] for name in listed.keys() - present])
            self._shrink(index, self._size - EMPTY_BYTES)
        return "its index was lost, so it starts empty" if present and not schema else None

    def _connect(self, timeout: float) -> closing[sqlite3.Connection]:
        """One for each call, so that an index that another server has replaced is noticed."""
        address = f"{self._index.as_uri()}?mode=rw"
        return closing(sqlite3.connect(address, timeout, uri=True, isolation_level=None))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # No WAL: it maps a file into memory, and truncating that would kill the process.
        with self._connect(max(self._timeout, WRITER_PATIENCE)) as index:
            index.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
            if not self._index.stat().st_size:
                index.execute("PRAGMA auto_vacuum = FULL")
            index.execute("BEGIN IMMEDIATE")
            yield index
            index.execute("COMMIT")

    def _ask(self, query: str, *values: object) -> Any:
        with self._connect(self._timeout) as index:
            return json.loads(index.execute(query, values).fetchone()[0])

    def _find(self, keys: list[str]) -> dict[str, int]:
        query = f"SELECT json_group_object(key, file) FROM entries WHERE key IN {KEYS}"
        files: dict[str, int] = self._ask(query, json.dumps(keys))
        return files

    def _read(self, file: int) -> Bytes | None:
        try:
            return np.frombuffer(self._path(file).read_bytes(), np.uint8)
        except FileNotFoundError:  # evicted since
            return None

    def _shrink(self, index: sqlite3.Connection, size: int) -> None:
        excess, files = index.execute("SELECT bytes FROM totals").fetchone()[0] - size, []
        with closing(index.execute("SELECT file, bytes FROM entries ORDER BY used")) as oldest:
            while excess > 0 and (row := oldest.fetchone()):
                files.append(row[0])
                excess -= row[1]
        self._remove(index, files)

    def _delete(self, index: sqlite3.Connection, keys: list[str]) -> None:
        rows = index.execute(f"SELECT file FROM entries WHERE key IN {KEYS}", [json.dumps(keys)])
        self._remove(index, [file for (file,) in rows])

    def _remove(self, index: sqlite3.Connection, files: list[int]) -> None:
        self._unlink(files)  # first, or a full disk would have no room for the journal
        index.execute(f"DELETE FROM entries WHERE file IN {KEYS}", [json.dumps(files)])

    def _unlink(self, files: Iterable[int]) -> None:
        for file in files:
            self._path(file).unlink(missing_ok=True)

    def _path(self, file: int) -> Path:
        return self._files / _file_name(file)


def _file_name(file: int) -> str:
    return f"{file:016x}"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_sound(index: sqlite3.Connection) -> bool:
    counted = index.execute("SELECT count(*), coalesce(sum(bytes), 0) FROM entries").fetchall()
    whole = index.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return whole and index.execute("SELECT * FROM totals").fetchall() == counted
