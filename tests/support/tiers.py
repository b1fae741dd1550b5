"""A real Valkey server, and engines with lower tiers."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest

from support.checkpoints import tiny
from support.engines import drain, new_engine
from support.server import wait_for

PASSWORD = "correct-horse-battery"


class Valkey:
    """On a socket in a folder of its own. It saves only when told to."""

    def __init__(self, folder):
        self._folder, self._socket = folder, str(Path(folder, "socket"))
        self.url = f"unix://:{PASSWORD}@{self._socket}"
        self.start()

    def start(self):
        import valkey

        flags = ["--port", "0", "--unixsocket", self._socket, "--requirepass", PASSWORD]
        command = ["valkey-server", *flags, "--save", "", "--dir", self._folder]
        self.process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(self._listens)
        self.client = valkey.Valkey.from_url(self.url)

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def hanging(self):
        self.process.suspend()
        try:
            yield
        finally:
            self.process.resume()

    def _listens(self):
        assert self.process.poll() is None
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self._socket) == 0


@contextlib.contextmanager
def valkey_server():
    if shutil.which("valkey-server") is None:
        pytest.skip("valkey-server is not on the PATH")
    with tempfile.TemporaryDirectory(prefix="kvlens-") as folder:  # a socket's path must be short
        server = Valkey(folder)
        try:
            yield server
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()


@contextlib.contextmanager
def tiered(model, **settings):
    """An engine whose loads do not depend on timing. `model` is a folder, or a tiny one's name."""
    folder = tiny(model) if isinstance(model, str) else model
    engine = new_engine(folder, **{"always_load": True} | settings)
    try:
        yield engine
        flush(engine)
    finally:
        engine.tiers.close()


@contextlib.contextmanager
def hanging(store, call):
    """Calls of a store's method wait until this ends. Gives an event that the first one sets."""
    entered, gate, real = threading.Event(), threading.Event(), getattr(store, call)

    def held(*arguments):
        entered.set()
        gate.wait()
        return real(*arguments)

    with mock.patch.object(store, call, held):
        try:
            yield entered
        finally:
            gate.set()


def flush(engine):
    assert engine.tiers.flush(300)


def through(engine, *requests):
    """As `run`, and what they leave has reached the tiers."""
    whole = {}
    for request in requests:
        engine.submit(request)
    while engine.busy:
        for update in (updates := engine.step()):
            update.merge_into(whole)
        if engine.busy and not (updates or engine.scheduler.running):
            engine.tiers.rest()
    drain(engine)
    flush(engine)
    assert [u.stop_reason for u in whole.values() if u.finish_reason == "error"] == []
    return [whole[request.id] for request in requests]


def lose_pool(engine):
    """As if everything had been evicted from the pool, unremembered."""
    engine.clear_pool()
    engine.cache.history.departures.clear()


def loads(updates):
    return [update.prefill.loaded for update in updates]


def faults(engine):
    return {kind: n for tier in engine.tiers.all for kind, n in tier.status().faults.items() if n}
