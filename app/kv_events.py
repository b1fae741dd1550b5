"""Publishes the cache's journal over ZeroMQ, and replays it, by vLLM's protocol.

This is in the server's process, so that no subscriber can take time from a step.
"""

import asyncio
import errno
import itertools
import logging
import re
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from socket import AF_UNIX
from socket import socket as Socket
from typing import Annotated, Any, Literal

import msgspec
import psutil
import zmq
import zmq.asyncio

from kvlens.app.engine_client import EngineClient
from kvlens.app.settings import is_loopback
from kvlens.engine.messages import Report
from kvlens.errors import ConfigError

log = logging.getLogger(__name__)

FLAG = "--kv-events-config"
ENDPOINT = re.compile(
    r"tcp://(?P<host>\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(\*|(?P<port>[0-9]{1,5}))"
    r"|ipc://(?P<path>[\w./][\w ./-]*)"
)
EVERY_ADDRESS = ("*", "0.0.0.0", "::")
END_OF_REPLAY = [b"", b"\xff" * 8, b""]  # its sequence number is -1
INCOMING_BYTES = 1024  # peers send only a topic or a sequence number
REPLAYED_AT_ONCE = 32  # batches; then requests get a turn

Count = Annotated[int, msgspec.Meta(ge=1, le=10**8)]


class KvEventsConfig(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's fields. `endpoint` and `hwm` have safer defaults."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str = "tcp://127.0.0.1:5557"
    replay_endpoint: str | None = None
    buffer_steps: Count = 10_000  # batches kept for replay
    hwm: Count = 10_000  # batches that wait for one subscriber; later ones are dropped
    max_queue_size: Count = 100_000  # unused: a batch is sent at once
    topic: Annotated[str, msgspec.Meta(max_length=INCOMING_BYTES // 8)] = ""


def open_publisher(text: str | None) -> "Publisher | None":
    if not text:
        return None
    try:
        config = msgspec.json.decode(text, type=KvEventsConfig)
    except (msgspec.DecodeError, UnicodeError) as error:
        example = '{"enable_kv_cache_events": true, "endpoint": "tcp://127.0.0.1:5557"}'
        raise ConfigError(f"{FLAG}: {error}. It takes JSON, such as '{example}'.") from None
    if config.enable_kv_cache_events and config.publisher != "null":
        return Publisher(config)
    log.warning('KV events are off: they need "enable_kv_cache_events": true, and a publisher')
    return None


class Publisher:
    def __init__(self, config: KvEventsConfig) -> None:
        self.config, self._numbers = config, itertools.count()  # its ports become the real ones
        kept = config.buffer_steps if config.replay_endpoint else 0
        self._batches: deque[list[bytes]] = deque(maxlen=kept)  # [topic, number, payload]
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.MAXMSGSIZE, INCOMING_BYTES)
        self._live = self._context.socket(zmq.PUB)
        self._replays = self._context.socket(zmq.ROUTER)
        self._live.sndhwm = config.hwm
        self._replays.sndhwm = 2 * (kept + 1)  # ZeroMQ learns of room only by halves
        try:
            config.endpoint = _attach(self._live, "endpoint", config.endpoint)
            if config.replay_endpoint:
                config.replay_endpoint = _attach(
                    self._replays, "replay_endpoint", config.replay_endpoint
                )
        except ConfigError:
            self._context.destroy()
            raise
        config.publisher = "zmq"

    @asynccontextmanager
    async def following(self, engine: EngineClient) -> AsyncIterator[None]:
        engine.on_report = self._publish
        replaying = asyncio.create_task(self._replay())
        try:
            yield
        finally:
            engine.on_report = lambda report: None
            replaying.cancel()
            await asyncio.wait([replaying])
            self._context.destroy()

    def _publish(self, report: Report) -> None:
        """It never waits: a subscriber that is too far behind misses the batch."""
        if report.kv_events:
            payload = msgspec.msgpack.encode([time.time(), report.kv_events, 0])
            batch = [self.config.topic.encode(), next(self._numbers).to_bytes(8, "big"), payload]
            self._batches.append(batch)
            self._live.send_multipart(batch)

    async def _replay(self) -> None:
        """Answers [empty, first number] with each batch kept from there on, and an end mark."""
        replays = zmq.asyncio.Socket.from_socket(self._replays)
        while True:
            match await replays.recv_multipart():
                case [peer, b"", first] if len(first) == 8:
                    missed = [batch for batch in self._batches if batch[1] >= first]
                    for index, batch in enumerate([*missed, END_OF_REPLAY], 1):
                        await replays.send_multipart([peer, b"", *batch])
                        if index % REPLAYED_AT_ONCE == 0:
                            await asyncio.sleep(0)
            await asyncio.sleep(0)  # the awaits above do not yield when they are ready


def _attach(socket: zmq.Socket[Any], field: str, endpoint: str) -> str:
    """Binds an address of this machine, and connects to any other. Returns it, with its port."""
    parts = ENDPOINT.fullmatch(endpoint)
    if not parts or int(parts["port"] or 0) >= 2**16:
        forms = "tcp://HOST:PORT or ipc://PATH"
        raise ConfigError(f"{FLAG}: {field} must be {forms}, not {endpoint!r}.")
    host = (parts["host"] or "").strip("[]")
    binds = field == "replay_endpoint" or not host or _is_own_address(host)
    socket.ipv6 = ":" in host
    try:
        if parts["path"]:
            _check_free(Path(parts["path"]))
        (socket.bind if binds else socket.connect)(endpoint)
    except (zmq.ZMQError, OSError) as error:
        cause = zmq.strerror(error.errno or errno.EINVAL)
        raise ConfigError(f"{FLAG}: cannot use the {field} {endpoint}: {cause}.") from None
    if binds and host:
        port = socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        endpoint = f"tcp://{parts['host']}:{port}"
    log.info("KV events: the %s %s %s", field, "listens at" if binds else "connects to", endpoint)
    if binds and host and not is_loopback(host):
        log.warning("Whoever reaches %s can read prompts from it, with no key", endpoint)
    return endpoint


def _is_own_address(host: str) -> bool:
    """A name never is, not even localhost: vLLM's users give one to reach their subscriber."""
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    return host in (*EVERY_ADDRESS, *own) or (is_loopback(host) and host.lower() != "localhost")


def _check_free(path: Path) -> None:
    """ZeroMQ would delete whatever is there. Only a socket that nobody listens at may go."""
    with Socket(AF_UNIX) as probe:
        if path.exists() and not (path.is_socket() and probe.connect_ex(str(path))):
            raise OSError(errno.EADDRINUSE, None)
