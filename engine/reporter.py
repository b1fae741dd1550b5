"""Tells the server what is new, and lets quick steps share one report.

A report wakes the server, which writes to every stream, which wakes every client. On a CPU all of
that takes cores from the model. The cost grows with the number of streams, and so does the wait.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from kvlens.engine import messages
from kvlens.engine.request import Update

if TYPE_CHECKING:
    from kvlens.engine.engine import Engine

CROWD = 16  # streams that wait for the whole interval


class Reporter:
    def __init__(
        self, engine: "Engine", send: Callable[[messages.Report], None], interval: float
    ) -> None:
        """`interval`, in seconds, is the longest wait for a report of nothing but more tokens."""
        self._engine, self._send, self._interval = engine, send, interval
        self._held: dict[int, Update] = {}
        self._reported_at = 0.0

    def note_step(self, updates: list[Update]) -> None:
        """A reply's start and its end never wait."""
        for update in updates:
            update.merge_into(self._held)
        urgent = any(update.prefill or update.finish_reason for update in updates)
        wait = self._interval * min(len(self._held) / CROWD, 1)
        if urgent or not updates or time.monotonic() >= self._reported_at + wait:
            self.report()

    def flush(self) -> None:
        """Before a step that may be long."""
        if self._held:
            self.report()

    def report(self, *answers: Any) -> None:
        updates, self._held = list(self._held.values()), {}
        self._reported_at, events = time.monotonic(), self._engine.cache.events
        encoded = [msgspec.Raw(msgspec.msgpack.encode(answer)) for answer in answers]
        counters = self._engine.counters()
        self._send(
            messages.Report(counters, updates, encoded, events.take(), events.take_journal())
        )
