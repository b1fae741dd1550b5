"""Drafts from an EAGLE-3 head, and the upkeep of its pages.

The head's entry at position p is made of token p and the target's hidden states at p - 1. It is so
a function of the prefix, and lives in the block like any other page. Entries for drafts are made
of the head's own guesses, and are rebuilt before their tokens are published.
"""

import numpy as np
import torch
from torch import Tensor

from kvlens.cache.lease import Lease
from kvlens.engine.sequence import Draft, Sequence
from kvlens.engine.speculation.proposer import Offer, Order, Proposer
from kvlens.model.batch import Chunk, Pages
from kvlens.model.eagle import Head
from kvlens.model.ops.interface import Ops
from kvlens.model.storage import HiddenPages, indices

DEPTH = 8  # no head is trained for more
NEXT_CHANCE = 0.6  # of a token after some that the head is sure of
Span = tuple[Sequence, int, int]  # from one position up to another


class Eagle(Proposer):
    step_share, reach = 0.08, 3

    def __init__(self, head: Head, ops: Ops, hidden: HiddenPages) -> None:
        self.head, self._ops, self._hidden = head, ops, hidden
        # From the last `rebuild`: the head's output for each (lease, position of the next token).
        self._outputs: dict[tuple[Lease, int], Tensor] = {}

    def offer(self, sequence: Sequence, limit: int) -> Offer | None:
        return Offer(self, len(sequence.tokens), min(limit, DEPTH), 1, [])

    def prior(self, evidence: int) -> float:
        return 0.7

    def draft(self, orders: list[Order]) -> list[Draft]:
        outputs = self._outputs
        missing = (o for o in orders if (o.sequence.lease, o.offer.position) not in outputs)
        outputs |= self._run([(s, offer.position - 1, offer.position) for s, offer, *_ in missing])
        for at in range(0, len(orders), self._ops.logit_rows):
            part = orders[at : at + self._ops.logit_rows]
            self._guess(
                part, torch.stack([outputs[o.sequence.lease, o.offer.position] for o in part])
            )
        return [Draft(order.offer.tokens) for order in orders]

    def rebuild(self, spans: list[Span]) -> None:
        """Write the entries of tokens whose hidden states have just been stored.

        The token drawn after them goes in the same pass if it has a slot, for the next draft.
        """
        for index, (sequence, start, end) in enumerate(spans):
            if start < end == len(sequence.tokens) - 1 and end % self._hidden.block_size:
                spans[index] = sequence, start, end + 1
        self._outputs = self._run(spans)

    def _run(self, spans: list[Span]) -> dict[tuple[Lease, int], Tensor]:
        """Write these entries. Returns the output of each span's last."""
        chunks, slots, last_rows = [], [], {}
        for sequence, start, end in spans:
            if (start := max(start, 1)) < end:
                chunks.append(_chunk(sequence, sequence.tokens[start:end], start))
                slots += self._hidden.slots(sequence.lease.pages, start - 1, end - 1)
                last_rows[sequence.lease, end] = len(slots) - 1
        if not chunks:
            return {}
        rows = indices(slots)
        states = [self._hidden.rows[layer].index_select(0, rows) for layer in self.head.layers]
        output = self.head.forward(chunks, self._ops.device.upload(torch.cat(states, 1)))
        return dict(zip(last_rows, self._rows(output, list(last_rows.values())), strict=True))

    def _guess(self, orders: list[Order], output: Tensor) -> None:
        """Fill in each offer's tokens, for as long as the head is sure enough of those so far."""
        device, chances = self._ops.device, [1.0] * len(orders)
        while True:
            # The target's own noise makes a sampled draft agree with it wherever they are alike.
            draws = [
                sequence.sampler.draw()._replace(position=offer.position + len(offer.tokens))
                for sequence, offer, *_ in orders
            ]
            tokens = device.download(self._ops.sample(self.head.logits(output), draws))
            confidences = device.download(self.head.confidence(len(orders)))
            device.fence()()
            chances = [old * new for old, new in zip(chances, confidences.tolist(), strict=True)]
            going_on = []
            for row, (order, token) in enumerate(zip(orders, tokens.tolist(), strict=True)):
                order.offer.tokens.append(max(token, 0))
                likely = chances[row] * NEXT_CHANCE >= order.least_chance
                if likely and len(order.offer.tokens) < order.length:
                    going_on.append(row)
            if not going_on:
                return
            orders, chances = [orders[row] for row in going_on], [chances[row] for row in going_on]
            chunks = [
                _chunk(sequence, offer.tokens[-1:], offer.position + len(offer.tokens) - 1)
                for sequence, offer, *_ in orders
            ]
            output = self.head.forward(chunks, self._rows(output, going_on))

    def _rows(self, output: Tensor, rows: list[int]) -> Tensor:
        return output.index_select(0, self._ops.device.upload(indices(rows)))


def _chunk(sequence: Sequence, tokens: list[int], start: int) -> Chunk:
    return Chunk(tokens, start, [Pages(np.array(sequence.lease.pages, np.int32)[:, None])])
