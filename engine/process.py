"""The engine's process: `python -m kvlens.engine.process SOCKET_FD < CONFIG_JSON`.

It ends when the server's end of the socket closes, however that comes about.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
from typing import TYPE_CHECKING

import msgspec
from tokenizers import Tokenizer

from kvlens.engine import messages
from kvlens.engine.config import EngineConfig
from kvlens.engine.queries import Answerer
from kvlens.engine.reporter import Reporter
from kvlens.errors import ConfigError
from kvlens.logs import configure_logging

if TYPE_CHECKING:
    from kvlens.engine.engine import Engine

ANSWER_SECONDS = 0.003  # between two steps; one query is answered however long it takes


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_message(self) -> bool:
        return bool(self._poll.poll(0))

    def receive(self) -> bytearray:
        (size,) = messages.HEADER.unpack(self._read(messages.HEADER.size))
        return self._read(size)

    def send(self, message: messages.Message) -> None:
        self._socket.sendall(messages.frame(message))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += part
        return data


def serve(engine: "Engine", channel: Channel, reporter: Reporter) -> None:
    decoder, answer = msgspec.msgpack.Decoder(messages.Command), Answerer(engine).answer
    stop_answering_at = 0.0
    while True:
        while channel.has_message() or not (engine.busy or engine.tiers):
            match decoder.decode(channel.receive()):
                case messages.Submit() as submit:
                    reporter.flush()
                    for request in submit.unpacked():
                        engine.submit(request)
                case messages.Abort(ids):
                    for request_id in ids:
                        engine.abort(request_id)
                    reporter.report()
                case messages.Unpin(name):
                    engine.cache.unpin(name)
                    reporter.report()
                case messages.Watch(namespaces):
                    engine.cache.events.watched = set(namespaces)
                case query:
                    reporter.report(answer(query))
                    if (engine.busy or engine.tiers) and time.monotonic() > stop_answering_at:
                        break  # a flood of queries must not keep steps from running
        reporter.note_step(updates := engine.step())
        if engine.tiers and not (updates or engine.scheduler.running):
            engine.tiers.rest([channel])  # whoever waits is waiting for a tier
        stop_answering_at = time.monotonic() + ANSWER_SECONDS


def run(channel: Channel, config: EngineConfig) -> None:
    # Idle threads must sleep, not spin: between steps, the HTTP process needs a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.disable()  # imports make many objects, and next to no garbage
    import torch

    from kvlens.engine.build import build_engine

    gc.freeze()
    gc.enable()
    torch.set_num_threads(1)
    try:
        engine = build_engine(config)
    except ConfigError as error:
        channel.receive()
        channel.send(messages.Refused(str(error)))
        return
    start = msgspec.msgpack.decode(channel.receive(), type=messages.Start)
    engine.tokenizer = Tokenizer.from_str(start.tokenizer)
    if config.kv_events_config:
        engine.cache.events.keep_journal(engine.cache.geometry)
    # A full collection would walk every block in the middle of a step, for a second in a large
    # pool. Steps make no cycles, so none is needed.
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 2**31 - 1)
    channel.send(messages.Ready(engine.info))
    try:
        serve(engine, channel, Reporter(engine, channel.send, config.stream_interval_ms / 1e3))
    except ConnectionError:
        engine.flush()


def main() -> None:
    # A terminal or a supervisor signals the whole group; the server decides when the engine stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    configure_logging()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    with contextlib.suppress(ConnectionError):
        run(channel, msgspec.json.decode(sys.stdin.buffer.read(), type=EngineConfig))


if __name__ == "__main__":
    main()
