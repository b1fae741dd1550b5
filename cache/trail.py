"""A bounded memory of recent sequences, cached or not: a radix tree of tokens for each namespace.

Each run of tokens belongs to the latest *visit* that went through it, so a visit keeps a suffix of
its sequence, and the oldest visit's is a leaf.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvlens.cache.alignment import GRAM, TokenArray, gram_hashes, shared_length
from kvlens.cache.hashing import Namespace

MAX_VISITS = 1 << 16
CANDIDATES = 4
NO_TOKENS = np.zeros(0, np.int32)


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"  # None at a root, and once forgotten
    start: int  # the position of its first token
    tokens: TokenArray
    visit: "Visit"
    # Hashes of the grams that end in it, at multiples of GRAM.
    anchors: TokenArray = field(default_factory=lambda: NO_TOKENS)
    children: dict[int, "Node"] = field(default_factory=dict)  # by first token
    last_ender: int = -1  # the number of the latest visit that ended here

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def detach(self) -> None:
        """A request's record may still point here, so it must keep nothing alive."""
        self.parent, self.tokens, self.anchors, self.children = None, NO_TOKENS, NO_TOKENS, {}

    def read(self, start: int = 0, end: int | None = None) -> TokenArray:
        """Part of the sequence that ends with this node. Empty once that is forgotten."""
        parts, node, end = [NO_TOKENS], self, self.end if end is None else end
        while node.parent is not None and node.end > start:
            if node.start < end:
                parts.append(node.tokens[max(start - node.start, 0) : end - node.start])
            node = node.parent
        return np.concatenate(parts[::-1])


@dataclass(eq=False, slots=True)
class Visit:
    number: int
    namespace: Namespace
    prompt_length: int  # the rest was generated
    leaf: Node = field(init=False)


class Space(NamedTuple):
    root: Node
    anchors: dict[int, Node]  # the latest node that holds each


class Known(NamedTuple):
    """How much of a prompt was seen before."""

    length: int
    forks: list[int]  # the lengths after which known sequences part from it; the last is `length`
    block: TokenArray  # if it ends inside a block: that block, as it was last seen


class Trail:
    def __init__(self, max_tokens: int, block_size: int) -> None:
        self.max_tokens, self.tokens, self._block_size = max_tokens, 0, block_size
        self.spaces: dict[Namespace, Space] = {}
        self._visits: deque[Visit] = deque()
        self._numbers = itertools.count()

    def add(self, namespace: Namespace, tokens: TokenArray, prompt_length: int) -> Node:
        """Note a visit, and return the node that ends its sequence."""
        self._visits.append(visit := Visit(next(self._numbers), namespace, prompt_length))
        if namespace not in self.spaces:
            self.spaces[namespace] = Space(Node(None, 0, NO_TOKENS, visit), {})
        space = self.spaces[namespace]
        leaf = space.root
        for node, end in self._walk(namespace, tokens):
            leaf = self._split(space, node, end)
            leaf.visit = visit
            self._absorb_parent(space, leaf)
        if leaf.end < len(tokens):
            first = (leaf.end // GRAM) * GRAM
            anchors = gram_hashes(tokens[first:], GRAM)
            child = Node(leaf, leaf.end, tokens[leaf.end :].copy(), visit, anchors)
            leaf.children[child.tokens.item(0)] = child
            leaf = child
            space.anchors.update(dict.fromkeys(anchors.tolist(), child))
            self.tokens += len(child.tokens)
        visit.leaf, leaf.last_ender = leaf, visit.number
        while self.tokens > self.max_tokens or len(self._visits) > MAX_VISITS:
            self._expire(self._visits.popleft())
        return leaf

    def known(self, namespace: Namespace, tokens: TokenArray) -> Known:
        walk = list(self._walk(namespace, tokens))
        length, block = walk[-1][1] if walk else 0, NO_TOKENS
        if inside := length % self._block_size:
            block = walk[-1][0].visit.leaf.read(length - inside, length - inside + self._block_size)
        forks = [end for node, end in walk[:-1] if len(node.children) > 1]
        return Known(length, [*forks, length], block)

    def similar(self, namespace: Namespace, tokens: TokenArray, position: int) -> list[Visit]:
        """Visits that have much of what follows `position`, and the one with the longest prefix."""
        if namespace not in self.spaces:
            return []
        anchors = self.spaces[namespace].anchors
        nodes = filter(None, map(anchors.get, gram_hashes(tokens[position:], 1).tolist()))
        votes = Counter(node.visit for node in nodes)
        nearest = [node.visit for node, _ in list(self._walk(namespace, tokens))[-1:]]
        return list(dict.fromkeys(nearest + [visit for visit, _ in votes.most_common(CANDIDATES)]))

    def node_of(self, namespace: Namespace, prefix: TokenArray) -> Node | None:
        """The node that holds the prefix's last token."""
        walk = self._walk(namespace, prefix)
        return next((node for node, end in walk if end == len(prefix)), None)

    def forget(self, namespace: Namespace, prefix: TokenArray = NO_TOKENS) -> None:
        """Forget the sequences that start with `prefix`."""
        if namespace not in self.spaces:
            return
        space = self.spaces[namespace]
        if len(prefix) and (top := self.node_of(namespace, prefix)):
            self._split(space, top, max(len(prefix) - 1, top.start))
            nodes = [top]
        else:
            nodes = [] if len(prefix) else list(space.root.children.values())
        for node in nodes:
            nodes += node.children.values()
        for node in reversed(nodes):
            self._remove(node)

    def _walk(self, namespace: Namespace, tokens: TokenArray) -> Iterator[tuple[Node, int]]:
        """The nodes that match, each with where it stops matching."""
        node = self.spaces[namespace].root if namespace in self.spaces else None
        end = 0
        while node and end == node.end < len(tokens):
            if node := node.children.get(tokens.item(end)):
                end += shared_length(node.tokens, tokens[end:])
                whole = end == node.end  # the caller may split it
                yield node, end
                if not whole:
                    return

    def _split(self, space: Space, node: Node, end: int) -> Node:
        """The node that ends at `end`. The rest stays `node`, so that leaves keep their meaning."""
        assert node.parent is not None
        if end in (node.start, node.end):
            return node if end == node.end else node.parent
        cut, anchors = end - node.start, end // GRAM - node.start // GRAM
        head = node.tokens[:cut].copy()
        upper = Node(node.parent, node.start, head, node.visit, node.anchors[:anchors].copy())
        node.parent.children[head.item(0)] = upper
        node.parent, node.start = upper, end
        node.tokens, node.anchors = node.tokens[cut:].copy(), node.anchors[anchors:].copy()
        upper.children[node.tokens.item(0)] = node
        space.anchors.update(dict.fromkeys(upper.anchors.tolist(), upper))
        return upper

    def _absorb_parent(self, space: Space, node: Node) -> None:
        """Undo a split that no visit needs any more, or a popular prefix would crumble."""
        upper = node.parent
        assert upper is not None
        if upper.parent and len(upper.children) == 1 and upper.last_ender < self._visits[0].number:
            node.parent, node.start = upper.parent, upper.start
            node.tokens = np.concatenate([upper.tokens, node.tokens])
            node.anchors = np.concatenate([upper.anchors, node.anchors])
            upper.parent.children[node.tokens.item(0)] = node
            space.anchors.update(dict.fromkeys(upper.anchors.tolist(), node))
            upper.detach()

    def _expire(self, visit: Visit) -> None:
        while visit.leaf.visit is visit and visit.leaf.parent is not None:
            self._remove(visit.leaf)

    def _remove(self, node: Node) -> None:
        """It must have no children."""
        visit, parent = node.visit, node.parent
        assert parent is not None
        space = self.spaces[visit.namespace]
        for anchor in node.anchors.tolist():
            if space.anchors.get(anchor) is node:
                del space.anchors[anchor]
        del parent.children[node.tokens.item(0)]
        self.tokens -= len(node.tokens)
        node.detach()
        visit.leaf = parent
        if not space.root.children:
            del self.spaces[visit.namespace]
