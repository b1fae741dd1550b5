"""One tree of blocks for each namespace, searchable to the token."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kvlens.cache.columns import NO_NAMESPACE, NO_PAGE, Columns
from kvlens.cache.hashing import NO_PARENT, Namespace, block_hash

Tokens = tuple[int, ...]
Frames = NDArray[np.int32]
by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    """Up to a block's worth of tokens, and the pages that hold what was computed for them.

    Outside the tree it has no parent, and belongs to the sequences that hold it.
    """

    page: int = NO_PAGE  # its number in the pool, and in each token group
    tokens: Tokens = ()
    hash: bytes = NO_PARENT
    parent: "Block | None" = None
    depth: int = -1
    children: list["Block"] = field(default_factory=list)  # sorted; none is a prefix of another
    saved: dict[str, list["Page"]] = field(default_factory=dict)  # by group; sorted, never empty
    namespace: Namespace = Namespace()  # noqa: RUF009 (frozen)
    ref_count: int = 0
    pins: int = 0  # of those references

    def prefix(self) -> list[int]:
        """Every token up to its last."""
        path = [self]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        return list(itertools.chain.from_iterable(block.tokens for block in reversed(path)))

    def subtree(self) -> list["Block"]:
        """Itself and all under it, each before its children."""
        blocks = [self]
        for block in blocks:
            blocks += block.children
        return blocks

    def closest_child(self, tokens: Tokens) -> tuple["Block | None", int]:
        return closest(self.children, tokens)


@dataclass(eq=False, slots=True)
class Page:
    """A window's entries for some of a block's tokens, or the state after them.

    Once saved it lies beside the block, under the same parent, where it also serves every other
    block that starts with those tokens.
    """

    group: str
    frames: Frames
    tokens: Tokens = ()
    parent: Block | None = None
    ref_count: int = 0


Node = TypeVar("Node", Block, Page)


def index_of(nodes: Sequence[Node], tokens: Tokens) -> int:
    return bisect_left(nodes, tokens, key=by_tokens)


def find(nodes: Sequence[Node], tokens: Tokens) -> Node | None:
    at = index_of(nodes, tokens)
    return nodes[at] if at < len(nodes) and nodes[at].tokens == tokens else None


def closest(nodes: Sequence[Node], tokens: Tokens) -> tuple[Node | None, int]:
    """The one that shares most tokens, and how many. It is a neighbour in sorted order."""
    at = bisect_left(nodes, tokens, key=by_tokens)
    if at < len(nodes) and nodes[at].tokens[: len(tokens)] == tokens:
        return nodes[at], len(tokens)
    best, most = None, 0
    for node in nodes[max(at - 1, 0) : at + 1]:
        if (shared := common_length(node.tokens, tokens)) > most:
            best, most = node, shared
    return best, most


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    for at, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return at
    return min(len(a), len(b))


class Tree:
    def __init__(self, block_size: int, blocks: int) -> None:
        self.block_size, self.columns = block_size, Columns(blocks)
        self.roots: dict[Namespace, Block] = {}  # only those with children: salts are unbounded
        self.by_hash: dict[bytes, Block] = {}
        self.by_page: dict[int, Block] = {}
        self.tenant_totals: dict[str | None, list[int]] = {}  # [blocks, tokens]
        self._numbers: dict[Namespace, int] = {}
        self._unused_numbers = itertools.count(NO_NAMESPACE + 1)

    def longest_prefix(
        self, namespace: Namespace, tokens: Sequence[int]
    ) -> tuple[list[Block], int]:
        """The blocks that hold it, of which the last may match only in part, and its length."""
        path: list[Block] = []
        block, length, size = self.roots.get(namespace), 0, self.block_size
        while block is not None and length < len(tokens):
            part, children = tuple(tokens[length : length + size]), block.children
            if len(children) == 1 and children[0].tokens == part:  # most blocks, and much quicker
                block, shared = children[0], len(part)
            else:
                block, shared = closest(children, part)
            if block is not None:
                path.append(block)
            length += shared
            if shared < size:
                break
        return path, length

    def root(self, namespace: Namespace) -> Block:
        """The parent of first blocks. The caller must leave it with a child."""
        if namespace not in self.roots:
            self.roots[namespace] = Block(namespace=namespace)
            self._numbers[namespace] = next(self._unused_numbers)
        return self.roots[namespace]

    def attach(self, parent: Block, blocks: Sequence[Block], tokens: Sequence[int]) -> None:
        """Hang a chain under `parent`, and deal out the tokens. Its blocks are of one length."""
        namespace, size, pages = parent.namespace, len(tokens) // len(blocks), []
        top, depth, digest = parent, parent.depth, parent.hash
        by_hash, by_page, start = self.by_hash, self.by_page, 0
        for block in blocks:
            block.tokens = part = tuple(tokens[start : (start := start + size)])
            block.hash = digest = block_hash(namespace, digest, part)
            block.namespace, block.parent, block.depth = namespace, parent, (depth := depth + 1)
            by_hash[digest] = by_page[block.page] = block
            pages.append(block.page)
            if parent.children:
                insort(parent.children, block, key=by_tokens)
            else:
                parent.children.append(block)
            parent = block
        self.columns.create(pages, self._numbers[namespace], top.page, top.depth + 1, size)
        self._count(namespace, len(blocks), len(tokens))

    def detach(self, blocks: Sequence[Block], prune: bool = True) -> list[Block]:
        """They are of one namespace, and each comes after its children.

        Returns the parents that are left with saved pages and no child.
        """
        by_hash, by_page, numbers = self.by_hash, self.by_page, self.columns.namespace.data
        namespace, tokens, bereft = blocks[0].namespace, 0, []
        for block in blocks:
            parent = block.parent
            assert parent is not None and not block.children
            siblings = parent.children
            del siblings[index_of(siblings, block.tokens) if len(siblings) > 1 else 0]
            del by_hash[block.hash], by_page[block.page]
            block.parent, numbers[block.page] = None, NO_NAMESPACE
            tokens += len(block.tokens)
            if parent.saved and not siblings:
                bereft.append(parent)
            if parent.depth < 0 and not siblings and prune:
                del self.roots[namespace], self._numbers[namespace]
        self._count(namespace, -len(blocks), -tokens)
        return bereft

    def find(self, namespace: Namespace, digest: bytes) -> Block | None:
        block = self.by_hash.get(digest)
        return block if block and block.namespace == namespace else None

    def mask(self, namespace: Namespace) -> NDArray[np.bool_]:
        """Which pages are those of the namespace's blocks."""
        own: NDArray[np.bool_] = self.columns.namespace == self._numbers.get(namespace, -1)
        return own

    def _count(self, namespace: Namespace, blocks: int, tokens: int) -> None:
        totals = self.tenant_totals.setdefault(namespace.tenant, [0, 0])
        totals[0] += blocks
        totals[1] += tokens
