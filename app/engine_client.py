"""The server's end of the engine process."""

import asyncio
import itertools
import logging
import socket
import subprocess
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec

from kvlens.app import limits
from kvlens.app.errors import ApiError
from kvlens.app.progress import Progress
from kvlens.cache.events import Event
from kvlens.cache.hashing import Namespace
from kvlens.engine import messages
from kvlens.engine.config import EngineInfo
from kvlens.engine.request import Counters, Request, Update
from kvlens.errors import ConfigError

log = logging.getLogger(__name__)


class Inbox:
    """The updates of one call. Those of a request that wait here are merged into one."""

    def __init__(self, observe: Callable[[Update], None]) -> None:
        self.updates: dict[int, Update] = {}
        self.arrived = asyncio.Event()
        self._observe = observe

    def put(self, update: Update) -> None:
        self.arrived.set()  # first, so that the caller is served before work that is put off
        try:
            self._observe(update)
        except Exception:  # bookkeeping must not stop the reports of every request
            log.exception("Could not record a request")
        update.merge_into(self.updates)


class EngineClient:
    info: EngineInfo  # once connected

    def __init__(self, process: subprocess.Popen[bytes], connection: socket.socket) -> None:
        self.process, self._socket = process, connection
        self.counters = Counters()
        self.alive = False
        self.on_event: Callable[[Namespace, Event], None] = lambda namespace, event: None
        self.on_report: Callable[[messages.Report], None] = lambda report: None
        self.ids = itertools.count()
        self._inboxes: dict[int, Inbox] = {}  # by unfinished request
        self._answers: deque[asyncio.Future[msgspec.Raw | None]] = deque()

    async def connect(self, tokenizer_json: str, stall_timeout: float | None) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(messages.frame(messages.Start(tokenizer_json)))
        try:
            reply = msgspec.msgpack.decode(
                await self._receive(), type=messages.Ready | messages.Refused
            )
        except (asyncio.IncompleteReadError, ConnectionError):
            raise ConfigError(f"The engine exited with status {self.process.wait()}.") from None
        if isinstance(reply, messages.Refused):
            raise ConfigError(reply.reason)
        self.info, self.alive = reply.info, True
        self._progress = Progress(self.info.step_seconds, stall_timeout)

    async def listen(self) -> None:
        """Deliver reports until the engine is gone, then fail whoever is still waiting."""
        decoder = msgspec.msgpack.Decoder(messages.Report)
        try:
            while True:
                self._deliver(decoder.decode(await self._receive()))
        except (asyncio.IncompleteReadError, ConnectionError):
            log.error("The engine exited")
        finally:
            self.alive = False
            reason = "the engine has stopped"
            errors = [Update(id, finish_reason="error", stop_reason=reason) for id in self._inboxes]
            self._deliver(messages.Report(self.counters, errors))
            for future in self._answers:
                if not future.done():
                    future.set_result(None)

    def stop(self) -> None:
        self.process.kill()  # it ignores SIGTERM; tiers must have been flushed by now
        self.process.wait()

    def check_room(self, sequences: int = 0) -> None:
        if not self.alive:
            raise ApiError("The engine has stopped.", status=503)
        if sequences and len(self._inboxes) + sequences > limits.SEQUENCES_IN_FLIGHT:
            raise ApiError("The queue is full.", status=429, headers={"Retry-After": "1"})

    def check_progress(self) -> None:
        """It never waits. An idle engine is sent a ping, so that a later check can tell."""
        self.check_room()
        if seconds := self._progress.stalled_seconds:
            raise ApiError(f"The engine has made no progress for {seconds:.0f} s.", status=503)
        if not (self._inboxes or self._answers):
            self._send_query(messages.Ping())

    async def generate(
        self, requests: list[Request], observe: Callable[[Update], None]
    ) -> AsyncGenerator[list[Update], None]:
        """Batches of updates, until all the requests finish. Closing it aborts the rest."""
        self.check_room(len(requests))
        inbox, unfinished = Inbox(observe), len(requests)
        try:
            self._inboxes.update((request.id, inbox) for request in requests)
            self.tell(messages.Submit.packed(requests))
            self._progress.expect()
            while unfinished:
                await inbox.arrived.wait()
                updates, inbox.updates = list(inbox.updates.values()), {}
                inbox.arrived.clear()
                for update in updates:
                    if update.refused:
                        raise ApiError(f"The format cannot be enforced: {update.stop_reason}.")
                    if update.finish_reason == "error":
                        status = 500 if self.alive else 503
                        raise ApiError(f"Generation failed: {update.stop_reason}.", status=status)
                    unfinished -= update.finish_reason is not None
                yield updates
        finally:
            abandoned = [r.id for r in requests if self._inboxes.pop(r.id, None)]
            if abandoned:
                self.tell(messages.Abort(abandoned))

    def tell(self, command: messages.Command) -> None:
        if self.alive:
            self._writer.write(messages.frame(command))

    async def ask(self, query: messages.Query, answer_type: Any) -> Any:
        self.check_room()
        answer = await self._send_query(query)
        if answer is None:
            raise ApiError("The engine has stopped.", status=503)
        return msgspec.msgpack.decode(answer, type=answer_type)

    def _send_query(self, query: messages.Query) -> asyncio.Future[msgspec.Raw | None]:
        self.tell(query)
        self._progress.expect()
        self._answers.append(asyncio.get_running_loop().create_future())
        return self._answers[-1]

    def _deliver(self, report: messages.Report) -> None:
        self.counters = report.counters
        self.on_report(report)
        for update in report.updates:
            if update.id in self._inboxes:  # or it was aborted meanwhile
                self._inboxes[update.id].put(update)
                if update.finish_reason:
                    del self._inboxes[update.id]
        for namespace, event in report.events:
            self.on_event(namespace, event)
        for answer in report.answers:
            if not (future := self._answers.popleft()).done():
                future.set_result(answer)
        self._progress.note_report(more_due=bool(self._inboxes or self._answers))

    async def _receive(self) -> bytes:
        (size,) = messages.HEADER.unpack(await self._reader.readexactly(messages.HEADER.size))
        return await self._reader.readexactly(size)
