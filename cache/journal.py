"""The full blocks that come and go, as vLLM's KV events. Order matters to whoever applies them."""

from collections.abc import Iterable
from typing import Any

from kvlens.cache.geometry import Geometry
from kvlens.cache.hashing import Namespace
from kvlens.cache.tree import Block

KvEvent = dict[str, Any]
PUBLIC = Namespace()  # a subscriber gives no key and no salt, so it hears of no other


class Journal:
    def __init__(self, geometry: Geometry) -> None:
        self._events: list[KvEvent] = []
        self._block_size = geometry.block_size
        # "GPU" is vLLM's name for the pool, on any device. A hybrid's blocks are its first group.
        self._place: KvEvent = {"medium": "GPU"}
        if geometry.checkpointed_groups:
            self._place["group_idx"] = 0

    def note(self, kind: str, blocks: Iterable[Block]) -> None:
        """As `Events.note`: a block is in the tree when it is noted."""
        if kind == "stored":
            for block in self._full(blocks):
                self._store(block)
        elif kind == "evicted":
            self._remove(blocks)
        elif kind == "cleared":
            if gone := [block for top in blocks for block in top.subtree()]:
                self._remove(reversed(gone))
            else:
                self._events.append({"type": "AllBlocksCleared"})

    def take(self) -> list[KvEvent]:
        events, self._events = self._events, []
        return events

    def _store(self, block: Block) -> None:
        """One event lists a chain: each of its blocks is the child of the one before."""
        parent = _short_hash(block.parent) if block.parent and block.depth else None
        if not (self._last_is("BlockStored") and self._events[-1]["block_hashes"][-1] == parent):
            self._begin(
                "BlockStored",
                parent_block_hash=parent,
                token_ids=[],
                block_size=self._block_size,
                lora_id=None,
                lora_name=None,
            )
        self._events[-1]["block_hashes"].append(_short_hash(block))
        self._events[-1]["token_ids"] += block.tokens

    def _remove(self, blocks: Iterable[Block]) -> None:
        for block in self._full(blocks):
            if not self._last_is("BlockRemoved"):
                self._begin("BlockRemoved")
            self._events[-1]["block_hashes"].append(_short_hash(block))

    def _begin(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "block_hashes": [], **fields, **self._place})

    def _last_is(self, kind: str) -> bool:
        return bool(self._events) and self._events[-1]["type"] == kind

    def _full(self, blocks: Iterable[Block]) -> list[Block]:
        return [block for block in blocks if len(block.tokens) == self._block_size]


def _short_hash(block: Block) -> int:
    return int.from_bytes(block.hash[-8:], "big")
