"""Starts the two processes. What can fail quickly goes first, and slow imports go last."""

import gc
import os
import signal
import socket
import subprocess
import sys

import msgspec
import uvloop

from kvlens.app.settings import Settings
from kvlens.engine.config import EngineConfig
from kvlens.engine.ranks import torchrun
from kvlens.engine.ranks.process import follow_torchrun
from kvlens.errors import ConfigError


def follow(model: str) -> bool:
    """Under torchrun, all ranks but the first do this in place of serving. False for that one."""
    from kvlens.app.hub import model_folder

    if not (launched := torchrun.launched()) or launched.rank == 0:
        return False
    follow_torchrun(launched, lambda config: model_folder(model, config.load_format != "dummy"))
    return True


def bind(settings: Settings) -> socket.socket:
    """Take the port, but refuse connections until the model is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        port = socket.socket(family, kind, protocol)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(address)
    except (OSError, UnicodeError) as error:
        raise settings.unusable(error) from None
    return port


def launch(name: str, settings: Settings, config: EngineConfig, port: socket.socket) -> bool:
    """Serve until stopped. False if the engine died."""
    if (launched := torchrun.launched()) and launched.ranks != config.tensor_parallel_size:
        raise ConfigError(
            f"torchrun started {launched.ranks} ranks, "
            f"but --tensor-parallel-size is {config.tensor_parallel_size}."
        )
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    # uvicorn raises the signal again once it has drained. Exit by way of the `finally` below.
    for number in (signal.SIGTERM, signal.SIGINT):  # a shell's `&` leaves SIGINT ignored
        signal.signal(number, lambda *_: sys.exit(0))
    process, connection = _start_engine(config)
    # transformers would load torch, which takes seconds and 225 MiB. Only the engine needs it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        gc.disable()  # until it is serving
        from kvlens.app.engine_client import EngineClient
        from kvlens.app.server import serve  # takes seconds, which the engine spends loading

        return uvloop.run(serve(name, settings, config, EngineClient(process, connection), port))
    finally:
        process.kill()
        process.wait()


def _start_engine(config: EngineConfig) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvlens.engine.process", str(theirs.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
        )
    assert process.stdin is not None
    with process.stdin as pipe:  # any user can read arguments, and it may hold a password
        pipe.write(msgspec.json.encode(config))
    return process, ours
