"""How long a tier takes, by its recent calls."""

from collections import deque

# Until a few megabytes have been read, it is taken to be as fast as a plain SSD.
PRIOR_BYTES, PRIOR_SECONDS = 8e6, 0.008
DECAY = 0.9  # with each read
RECENT_CALLS = 8


class Speed:
    def __init__(self) -> None:
        self._calls = deque([0.0] * RECENT_CALLS, RECENT_CALLS)
        self._bytes = self._seconds = 0.0
        self.latency = 0.0  # of the quickest recent call

    def note(self, seconds: float, size: int = 0) -> None:
        self._calls.append(seconds)
        self.latency = min(self._calls.copy())  # another thread may append
        if size:
            self._bytes = self._bytes * DECAY + size
            self._seconds = self._seconds * DECAY + seconds - self.latency

    def doubt(self) -> None:
        """A tier that is passed over is not measured, so its bad name must fade."""
        self._bytes *= DECAY
        self._seconds *= DECAY

    def seconds(self, calls: int, size: int) -> float:
        rate = (self._seconds + PRIOR_SECONDS) / (self._bytes + PRIOR_BYTES)
        return calls * self.latency + size * rate
