"""A store made safe to lean on: it never raises, it is left alone after a fault, and one thread
makes its changes, in order."""

import logging
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from kvlens.engine.tiers.deletion import Deletion, Subtree
from kvlens.engine.tiers.entries import Bytes, Name, Space, unseal
from kvlens.engine.tiers.speed import Speed
from kvlens.engine.tiers.status import Fault, TierStatus
from kvlens.engine.tiers.store import Store

log = logging.getLogger(__name__)

Result = TypeVar("Result")
READERS = 2  # that search, and as many that fetch: a store that hangs must not hold every thread
KEYS_PER_CALL = 512
SHORTEST_REST, LONGEST_REST = 0.25, 8.0  # seconds; it doubles while faults go on
CHECK_SECONDS = 2.0  # between looks at how full it is, which also show that it is alive
LOG_SECONDS = 60.0  # between two lines on one kind of fault
WAITING_NAMES, WAITING_DELETIONS = 1 << 16, 1024
JOB_BYTES = NAME_BYTES = 1024  # about what each takes while it waits
QUOTED = re.compile(r"kvlens:\S+|with args.*", re.DOTALL)  # a server's error may echo a command


class Job(NamedTuple):
    run: Callable[[], None]
    entries: int
    size: int  # bytes


class Tier:
    def __init__(self, name: str, store: Store, ring: Callable[[], None]) -> None:
        """`ring` wakes the engine."""
        self.name, self.speed, self._store, self._ring = name, Speed(), store, ring
        self.counts = TierStatus(name)
        self.lacking: deque[tuple[Space, Name]] = deque(maxlen=WAITING_NAMES)  # by `touch`
        self.deletions: list[Deletion] = []  # not yet made
        self._due: list[Deletion] = []  # of those: the ones that no write is ahead of
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.queued_bytes, self._counting = 0, threading.Lock()
        self._searchers, self._fetchers = (threading.Semaphore(READERS) for _ in range(2))
        self._reading: set[int] = set()  # threads
        self._rest, self._rest_until, self._checked_at = SHORTEST_REST, 0.0, 0.0
        self._logged_at: dict[Fault, float] = {}
        self._open()
        self._check()
        threading.Thread(target=self._work, name=f"{name} tier", daemon=True).start()

    @property
    def idle(self) -> bool:
        return not (self.counts.pending_writes or self.lacking)

    @property
    def writable(self) -> bool:
        return self.counts.state == "ok"

    def readable(self, space: Space) -> bool:
        deleting = any(space.prefix.startswith(each.prefix) for each in self.deletions.copy())
        return self.counts.state != "down" and not deleting

    def status(self, uncopied: int = 0) -> TierStatus:
        """`uncopied` entries are still in the pool, and will come to it."""
        pending = self.counts.pending_writes + len(self.lacking) + uncopied
        return replace(self.counts, pending_writes=pending)

    # These three block, and are never called on the engine's thread.

    def holding(self, space: Space, names: list[Name]) -> list[Name]:
        held = self._read(self._store.has, space, names)
        return [name for name, stored in zip(names, held, strict=False) if stored]

    def neighbours(self, space: Space, names: list[Name]) -> list[Name]:
        families = {name[:2] for name in names}
        found = map(space.name, self._read(self._store.near, space, names))
        return [name for name in found if name and name[:2] in families]

    def fetch(self, space: Space, names: list[Name], size: int) -> dict[Name, Bytes]:
        """The payloads that it has, and that are sound. Each has `size` bytes."""
        payloads, entries = {}, self._read(self._store.get, space, names, size)
        for name, entry in zip(names, entries, strict=False):
            if entry is None:
                continue
            self.counts.read_bytes += len(entry)
            if (payload := unseal(key := space.key(name), entry, size)) is not None:
                payloads[name] = payload
            else:
                self._note("damaged", "an entry failed its checksum, and is dropped")
                self._change(partial(self._store.delete, [key]))
        return payloads

    # These return at once.

    def put(self, entries: Callable[[], dict[str, Bytes]], count: int, size: int) -> None:
        def write() -> None:
            written = False
            try:
                if self.writable:
                    self._store.put(entries())
                    written = True
            finally:
                self.counts.written_bytes += size * written
                self.counts.dropped_writes += count * (not written)

        self._change(write, count, size)

    def touch(self, space: Space, names: list[Name]) -> None:
        """`names` are a path, from the root. The root is stored last, so that it goes last."""

        def touch() -> None:
            for part in reversed(_parts(names) if self.writable else []):
                held = zip(part, self._store.touch(list(map(space.key, part))), strict=True)
                self.lacking += reversed([(space, name) for name, stored in held if not stored])

        self._change(touch, size=NAME_BYTES * len(names))

    def delete(self, prefix: str, subtree: Subtree | None) -> Deletion:
        """It follows every write so far. Until it is made, what it covers is not read."""
        room = len(self.deletions) < WAITING_DELETIONS
        deletion = Deletion(prefix, subtree, failed=not room or self.counts.state == "down")
        if room:
            self.deletions.append(deletion)
            self._change(partial(self._due.append, deletion))
        return deletion

    def time_out(self) -> None:
        """Somebody has given up waiting, perhaps for this tier."""
        if self._reading and self.counts.state != "down":
            self._fail("timed_out", "it did not answer in time")

    def close(self) -> None:
        self._jobs.put(None)

    def _read(
        self,
        read: Callable[[list[str]], list[Result]],
        space: Space,
        names: list[Name],
        size: int = 0,
    ) -> list[Result]:
        """After a fault, the results so far."""
        results: list[Result] = []
        readers = self._fetchers if size else self._searchers
        for part in _parts(names):
            while not readers.acquire(timeout=SHORTEST_REST):
                if not self.readable(space):
                    return results
            self._reading.add(threading.get_ident())
            try:
                if not self.readable(space):
                    break
                keys, start = list(map(space.key, part)), time.perf_counter()
                results += (found := read(keys))
                count = sum(result is not None for result in found)
                self.speed.note(time.perf_counter() - start, size * count)
            except Exception as error:
                self._fail("read_failed", error)
                break
            finally:
                self._reading.remove(threading.get_ident())
                readers.release()
        return results

    def _change(self, run: Callable[[], None], entries: int = 1, size: int = 0) -> None:
        self._count(job := Job(run, entries, size + JOB_BYTES), 1)
        self._jobs.put(job)

    def _count(self, job: Job, sign: int) -> None:
        with self._counting:
            self.counts.pending_writes += sign * job.entries
            self.queued_bytes += sign * job.size

    def _work(self) -> None:
        while True:
            job, before = None, (self.counts.state, self.counts.used_bytes, len(self.deletions))
            with suppress(queue.Empty):
                if (job := self._jobs.get(timeout=SHORTEST_REST)) is None:
                    return
            if not self.writable and time.monotonic() > self._rest_until:
                self._open()
            try:
                if job:
                    job.run()
            except Exception as error:
                self._fail("write_failed", error)
            if self.writable or (self._due and not self._due[-1].failed):
                self._make_deletions()  # a store that is full can still delete
            if self._jobs.empty() if job else time.monotonic() > self._checked_at + CHECK_SECONDS:
                self._check()
            if job:
                self._count(job, -1)
            if job or before != (self.counts.state, self.counts.used_bytes, len(self.deletions)):
                self._ring()

    def _open(self) -> None:
        try:
            damage = self._store.open()
        except Exception as error:
            self._fail("unavailable", error)
            return
        if damage:
            self._note("damaged", damage)
        if self.counts.state == "down":
            log.info("The %s tier answers again", self.name)
        self.counts.state = "ok"

    def _make_deletions(self) -> None:
        try:
            while self._due and self.counts.state != "down":
                self._due[0].make(self._store)
                self.deletions.remove(self._due.pop(0))
        except Exception as error:
            self._fail("write_failed", error)
        for deletion in self._due:
            deletion.failed = True

    def _check(self) -> None:
        counts, self._checked_at = self.counts, time.monotonic()
        try:
            if counts.state != "down":
                counts.entries, counts.used_bytes, counts.total_bytes = self._store.fill()
                self.speed.note(time.monotonic() - self._checked_at)
        except Exception as error:
            self._fail("unavailable", error)

    def _fail(self, fault: Fault, cause: Exception | str) -> None:
        now = time.monotonic()
        if now > self._rest_until:
            goes_on = now < self._rest_until + LONGEST_REST
            self._rest = min(2 * self._rest, LONGEST_REST) if goes_on else SHORTEST_REST
            self._rest_until = now + self._rest
        reads_work = fault == "write_failed" and self.counts.state != "down"
        self.counts.state = "read_only" if reads_work else "down"
        if isinstance(cause, Exception):
            cause = QUOTED.sub("...", f"{type(cause).__name__}: {cause}")[:200]
        self._note(fault, cause)

    def _note(self, fault: Fault, cause: str) -> None:
        self.counts.faults[fault] += 1
        self.counts.last_fault, now = cause, time.monotonic()
        if fault not in self._logged_at or now > self._logged_at[fault] + LOG_SECONDS:
            self._logged_at[fault] = now
            log.warning("The %s tier has a fault (%s): %s", self.name, fault, cause)
        self._ring()


def _parts(names: list[Name]) -> list[list[Name]]:
    return [names[at : at + KEYS_PER_CALL] for at in range(0, len(names), KEYS_PER_CALL)]
