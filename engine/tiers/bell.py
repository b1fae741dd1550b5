"""How other threads wake the engine's, which may be waiting for a socket too."""

import socket
from contextlib import suppress


class Bell:
    def __init__(self) -> None:
        self._ear, self._clapper = socket.socketpair()
        for end in (self._ear, self._clapper):
            end.setblocking(False)

    def fileno(self) -> int:
        return self._ear.fileno()

    def ring(self, _: object = None) -> None:
        """It can be a future's callback."""
        with suppress(OSError):  # it is ringing already, or closed
            self._clapper.send(b"!")

    def hush(self) -> None:
        with suppress(BlockingIOError):
            self._ear.recv(1 << 16)

    def close(self) -> None:
        self._clapper.close()
        self._ear.close()
