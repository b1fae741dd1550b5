"""Drafts from the cache: the path that a sequence is on. Its hidden states are there already."""

from collections.abc import Iterator
from itertools import islice, takewhile

from kvlens.cache.prefix_cache import PrefixCache
from kvlens.cache.tree import Block, Tokens, index_of
from kvlens.engine.sequence import Draft, Sequence
from kvlens.engine.speculation.proposer import Offer, Order, Proposer
from kvlens.model.storage import HiddenPages, indices

BRANCHES = 8  # that are compared at a fork


class CachedPath(Proposer):
    has_states = True

    def __init__(self, cache: PrefixCache, hidden: HiddenPages) -> None:
        self._cache, self._hidden = cache, hidden

    def offer(self, sequence: Sequence, limit: int) -> Offer | None:
        position = len(sequence.tokens)
        if sequence.taps or not (sequence.following or sequence.lease.computed == position):
            return None  # the decoder must run
        tokens = [token for token, _ in islice(self._path(sequence), limit)]
        followed = position - len(sequence.request.prompt)
        return Offer(self, position, len(tokens), 2 + followed, tokens) if tokens else None

    def draft(self, orders: list[Order]) -> list[Draft]:
        # The states are copied out, since the sequence does not hold their blocks yet.
        drafts = []
        for sequence, _, length, _ in orders:
            path = list(islice(self._path(sequence), length))
            states = self._hidden.final.index_select(0, indices([slot for _, slot in path]))
            drafts.append(Draft([token for token, _ in path], states))
        return drafts

    def _path(self, sequence: Sequence) -> Iterator[tuple[int, int]]:
        """The cached tokens that follow the sequence's, each with its slot."""
        lease, size = sequence.lease, self._cache.block_size
        block = self._cache.settled_block(lease)
        known = tuple(sequence.tokens[lease.settled * size :])
        while block and (block := self._likeliest_child(block, known)):
            for offset in range(len(known), len(block.tokens)):
                yield block.tokens[offset], block.page * size + offset
            known = ()

    def _likeliest_child(self, parent: Block, start: Tokens) -> Block | None:
        first, last_used = index_of(parent.children, start), self._cache.tree.columns.last_used
        near = parent.children[first : first + BRANCHES]
        children = takewhile(lambda child: child.tokens[: len(start)] == start, near)
        return max(children, key=lambda child: last_used[child.page], default=None)
