"""Forgetting, in one store: all that starts with a prefix, or a block and all under it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kvlens.cache.hashing import NO_PARENT, block_hash
from kvlens.cache.tree import common_length
from kvlens.engine.tiers.entries import BLOCK, Name, Space
from kvlens.engine.tiers.store import Store

DELETED_KEYS = 1000  # in one call


class Subtree(NamedTuple):
    space: Space
    top: bytes
    name: Name | None  # if the pool has the block


@dataclass(eq=False)
class Deletion:
    prefix: str
    subtree: Subtree | None = None
    made: bool = False
    failed: bool = False  # at least once; it is tried again
    blocks: int = 0
    tokens: list[int] = field(default_factory=list)  # up to the top's last, if they are all there

    @property
    def under_way(self) -> bool:
        return not (self.made or self.failed)

    def make(self, store: Store) -> None:
        batches = store.scan(self.prefix)
        if self.subtree:
            keys = self._under(self.subtree, {key for batch in batches for key in batch})
            batches = (keys[at : at + DELETED_KEYS] for at in range(0, len(keys), DELETED_KEYS))
        blocks = set()  # a scan may repeat itself
        for batch in filter(None, batches):
            store.delete(batch)
            blocks |= {hash(key) for key in batch if f":{BLOCK}:" in key}
        self.blocks, self.made = len(blocks), True

    def _under(self, subtree: Subtree, keys: set[str]) -> list[str]:
        """All but those that the root leads to without passing the top. An entry whose parent was
        evicted may lie under the top too, and would come back with it."""
        space, top, top_name = subtree
        children: defaultdict[bytes, list[tuple[str, Name, bytes | None]]] = defaultdict(list)
        blocks: dict[bytes, Name] = {}
        for key in keys:
            if name := space.name(key):
                digest = None
                if name.group == BLOCK:
                    blocks[digest := block_hash(space.namespace, name.parent, name.tokens)] = name
                children[name.parent].append((key, name, digest))
        if not (top_name := top_name or blocks.get(top)) and top not in children:
            return []
        path = []
        while top in blocks:
            path.append(blocks[top].tokens)
            top = blocks[top].parent
        if top == NO_PARENT:
            self.tokens = [token for tokens in reversed(path) for token in tokens]
        kept, parents = set(), [NO_PARENT]
        for parent in parents:
            for key, name, digest in children[parent]:
                if not (top_name and _overlap(name, top_name)):
                    kept.add(key)
                    parents += [digest] if digest else []
        return list(keys - kept)


def _overlap(one: Name, other: Name) -> bool:
    """Whether they are copies of one block, of any lengths."""
    shorter = min(len(one.tokens), len(other.tokens))
    return one.parent == other.parent and common_length(one.tokens, other.tokens) == shorter
