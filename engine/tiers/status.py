"""What the engine reports of a lower tier."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from kvlens.cache.shapes import Shape

Fault = Literal["damaged", "read_failed", "write_failed", "timed_out", "unavailable"]


@dataclass
class TierStatus(Shape):
    name: str
    state: Literal["ok", "read_only", "down"] = "ok"
    """After a fault it is left alone for a while, and then tried again."""
    entries: int | None = None
    """Blocks, and pages of windows and states. Null for `remote`."""
    used_bytes: int | None = None
    """For `remote` it is the whole server's, as is `total_bytes`."""
    total_bytes: int | None = None
    read_bytes: int = 0
    written_bytes: int = 0
    pending_writes: int = 0
    """Entries on their way to it, and checks of what it lacks."""
    dropped_writes: int = 0
    """Entries that it was too slow for, or in no state for."""
    declined_loads: int = 0
    """Times that computing was expected to be quicker."""
    faults: dict[Fault, int] = field(default_factory=lambda: dict.fromkeys(get_args(Fault), 0))
    last_fault: str | None = None
