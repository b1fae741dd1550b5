"""Whether the engine is getting on with its work."""

import time

LEAST_PATIENCE = 30.0  # seconds
SLOWEST_STEPS = 5  # of those seen


class Progress:
    def __init__(self, step_seconds: float, patience: float | None) -> None:
        """`step_seconds` is a guess at a full step's time. `patience` overrides it."""
        self._fixed, self._patience = bool(patience), patience or max(LEAST_PATIENCE, step_seconds)
        self._since: float | None = None  # when a report became due

    def expect(self) -> None:
        """The engine has been given something to report on."""
        self._since = self._since or time.monotonic()

    def note_report(self, more_due: bool) -> None:
        now = time.monotonic()
        if self._since and not self._fixed:  # one long pause at most doubles it
            wanted = min(SLOWEST_STEPS * (now - self._since), 2 * self._patience)
            self._patience = max(self._patience, wanted)
        self._since = now if more_due else None

    @property
    def stalled_seconds(self) -> float:
        """How long a report has been due, if that is too long; or else 0."""
        waited = time.monotonic() - self._since if self._since else 0
        return waited if waited > self._patience else 0
