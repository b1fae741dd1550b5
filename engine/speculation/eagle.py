"""Drafts from an EAGLE-3 head, and the upkeep of its pages.

The head's entry at position p is made of token p and the target's hidden states at p - 1. It is so
a function of the prefix, and lives in the block like any other page. Entries for drafts are made
of the head's own guesses, and are rebuilt before their tokens are published.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kvlens.engine.sequence import Draft, Sequence
from kvlens.engine.speculation.proposer import Offer, Order, Proposer
from kvlens.model.batch import Chunk, Pages
from kvlens.model.eagle import Head
from kvlens.model.ops.interface import Ops
from kvlens.model.storage import HiddenPages, indices

DEPTH = 8  # no head is trained for more


class Eagle(Proposer):
    row_cost = 1.3

    def __init__(self, head: Head, ops: Ops, hidden: HiddenPages) -> None:
        self.head, self._ops, self._hidden = head, ops, hidden

    def offer(self, sequence: Sequence, limit: int) -> Offer | None:
        return Offer(self, len(sequence.tokens), min(limit, DEPTH), 1, [])

    def prior(self, evidence: int) -> float:
        return 0.7

    def draft(self, orders: list[Order]) -> list[Draft]:
        deepest_first = sorted(orders, key=lambda order: -order.length)
        for at in range(0, len(orders), self._ops.logit_rows):
            self._guess(deepest_first[at : at + self._ops.logit_rows])
        return [Draft(order.offer.tokens) for order in orders]

    def rebuild(self, spans: Iterable[tuple[Sequence, int, int]]) -> Tensor | None:
        """Write the entries of each (sequence, start, end), and return the head's output for them.

        The hidden states before `end - 1` must be in their pages.
        """
        chunks, slots = [], []
        for sequence, start, end in spans:
            if (start := max(start, 1)) < end:
                chunks.append(_chunk(sequence, sequence.tokens[start:end], start))
                slots += self._hidden.slots(sequence.lease.pages, start - 1, end - 1)
        if not chunks:
            return None
        rows = indices(slots)
        states = [self._hidden.rows[layer].index_select(0, rows) for layer in self.head.layers]
        return self.head.forward(chunks, self._ops.device.upload(torch.cat(states, 1)))

    def _guess(self, orders: list[Order]) -> None:
        """Fill in each offer's tokens. `orders` are longest first."""
        output = self.rebuild((s, offer.position - 1, offer.position) for s, offer, _ in orders)
        assert output is not None
        while True:
            # The target's own noise makes a sampled draft agree with it wherever they are alike.
            draws = [
                sequence.sampler.draw()._replace(position=offer.position + len(offer.tokens))
                for sequence, offer, _ in orders
            ]
            tokens = self._ops.device.download(self._ops.sample(self.head.logits(output), draws))
            self._ops.device.fence()()
            for order, token in zip(orders, tokens.tolist(), strict=True):
                order.offer.tokens.append(max(token, 0))
            if not (orders := [o for o in orders if len(o.offer.tokens) < o.length]):
                return
            chunks = [
                _chunk(sequence, offer.tokens[-1:], offer.position + len(offer.tokens) - 1)
                for sequence, offer, _ in orders
            ]
            output = self.head.forward(chunks, output[: len(orders)].clone())


def _chunk(sequence: Sequence, tokens: list[int], start: int) -> Chunk:
    return Chunk(tokens, start, [Pages(np.array(sequence.lease.pages, np.int32)[:, None])])
