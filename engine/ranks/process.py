"""A follower's process: rank 0's child, or `kvlens serve` under torchrun.

A child is `python -m kvlens.engine.ranks.process RANK SIZE STORE_PORT LIFELINE_FD`. Slow imports
come after the lifeline, so that a rank ends with the others even while it starts.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kvlens.engine.config import EngineConfig
from kvlens.engine.ranks.lifelines import Lifelines, end_process
from kvlens.engine.ranks.torchrun import Launch
from kvlens.errors import ConfigError
from kvlens.logs import configure_logging

if TYPE_CHECKING:
    from kvlens.engine.ranks.world import World

log = logging.getLogger(__name__)

STOPS = signal.SIGINT, signal.SIGTERM
LINGER_SECONDS = 25  # after a signal, for rank 0 to finish its work. torchrun allows 30


def follow_torchrun(launch: Launch, find_model: Callable[[EngineConfig], Path]) -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    _linger_after_signal()
    from kvlens.engine.ranks.meeting import join_torchrun

    world = join_torchrun(launch)
    from kvlens.engine.ranks.follower import Follower

    try:
        Follower(world, find_model).run()
    except ConfigError as error:
        log.error("%s", error)
    world.lifelines.await_loss()  # so that rank 0 has the time to report it


def join_parent() -> "World":
    for number in STOPS:  # as in the engine's process
        signal.signal(number, signal.SIG_IGN)
    configure_logging()
    rank, size, port, line = map(int, sys.argv[1:])
    # Silently, since the log is rank 0's too, and this is also how a good run ends.
    lifelines = Lifelines({0: socket.socket(fileno=line)}, lambda reason: os._exit(1))
    from kvlens.engine.ranks import meeting

    return meeting.join_parent(rank, size, port, lifelines)


def _linger_after_signal() -> None:
    """On a thread, since no handler runs while the main one is in a collective."""
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    for number in STOPS:
        signal.signal(number, lambda *_: None)

    def linger() -> None:
        os.read(woken, 1)
        time.sleep(LINGER_SECONDS)
        end_process("This rank was told to stop.")

    threading.Thread(target=linger, daemon=True).start()


def main() -> None:
    world = join_parent()
    from kvlens.engine.ranks.follower import Follower

    with contextlib.suppress(ConfigError):
        Follower(world).run()
    world.lifelines.await_loss()


if __name__ == "__main__":
    main()
