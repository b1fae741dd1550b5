"""A sequence's hold on its blocks, windows and states."""

from dataclasses import dataclass, field

from kvlens.cache.hashing import Namespace
from kvlens.cache.holds import Hold, StateHold, WindowHold
from kvlens.cache.tree import Block


@dataclass(eq=False, slots=True)
class Lease:
    """Positions from `computed` up to `served` are replayed: run again, but not written."""

    namespace: Namespace
    publishes: bool
    holds: tuple[Hold, ...]  # one for each checkpointed group
    pinned: bool = False  # it belongs to a pin, not to a sequence
    served: int = 0
    computed: int = 0
    settled: int = 0  # leading blocks that are full and in the tree
    borrowed: bool = False  # the last block is another's, and is copied before it is written
    blocks: list[Block] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # of those blocks
    marks: set[int] = field(default_factory=set)  # lengths still to come that get a checkpoint
    replaced: bytes | None = None  # the hash of a partial block that it made longer
    released: bool = False

    @property
    def windows(self) -> list[WindowHold]:
        return [hold for hold in self.holds if isinstance(hold, WindowHold)]

    @property
    def states(self) -> list[StateHold]:
        return [hold for hold in self.holds if isinstance(hold, StateHold)]
