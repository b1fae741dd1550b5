"""How ranks learn that one of them is gone.

Rank 0 holds a socket to each of the others, and nothing is sent on it but a failing rank's last
words. A thread sleeps until one closes, and ends the process whatever its main thread is waiting
for: a request, a rendezvous, or a GPU in a collective. So no collective needs a time limit.
"""

import contextlib
import logging
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

NOTICE_SECONDS = 2.0  # a collective may fail a little before the lifeline of its dead rank closes
# A host that loses power closes nothing. The kernel gives up on it after a minute.
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 5}


def end_process(reason: str) -> None:
    log.error("%s", reason)
    os._exit(1)


class Lifelines:
    def __init__(
        self, sockets: dict[int, socket.socket], on_loss: Callable[[str], None] = end_process
    ) -> None:
        """`sockets` are by the rank at the other end."""
        self._sockets, self._on_loss = sockets, on_loss
        self._own_end: str | None = None
        for line in sockets.values():
            line.settimeout(None)
            if line.family != socket.AF_UNIX:
                line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name in KEEPALIVE.keys() & vars(socket).keys():
                    line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), KEEPALIVE[name])
        self._watcher = threading.Thread(target=self._watch, name="lifelines", daemon=True)
        self._watcher.start()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Around work that all ranks do together. An error in it would put them out of step."""
        try:
            yield
        except Exception as error:
            self._watcher.join(NOTICE_SECONDS)
            log.exception("A rank failed")
            self.cut(f"{type(error).__name__}: {error}".partition("\n")[0])
            self.await_loss()
            raise

    def await_loss(self) -> None:
        self._watcher.join()

    def cut(self, last_words: str) -> None:
        """Ends every rank, this one too."""
        self._own_end = f"This rank has stopped. {last_words}"
        for line in self._sockets.values():
            with contextlib.suppress(OSError):
                line.sendall(last_words.encode())
                line.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        ranks = {line.fileno(): rank for rank, line in self._sockets.items()}
        poll = select.poll()
        for line in ranks:
            poll.register(line, select.POLLIN)
        rank = ranks[poll.poll()[0][0]]
        try:
            words = self._sockets[rank].recv(1000).decode(errors="replace")
        except OSError as error:
            words = error.strerror or ""
        self._on_loss(self._own_end or f"Rank {rank} has stopped. {words}".strip())
