"""Decides which sequences get drafts, and how long, from measured acceptance and load.

A drafted token is worth its row if it raises the expected tokens a second.
"""

import heapq
from itertools import groupby

from kvlens.cache.hashing import Namespace
from kvlens.engine.config import MAX_DRAFT_TOKENS
from kvlens.engine.scheduler import Scheduler
from kvlens.engine.sequence import Sequence
from kvlens.engine.speculation.acceptance import Acceptance
from kvlens.engine.speculation.costs import Costs
from kvlens.engine.speculation.proposer import Offer, Order, Proposer

LEAST_CHANCE = 0.12  # however cheap a row is on the device, it costs Python's time
CROWDED_CHANCE = 0.9  # beside a prompt, a row costs in full, and saves only a row
OFFERS_PER_STEP = 16  # in a larger batch, sequences take turns to look for one
WAITING_COST = 0.15  # of a step, if the one before must land first


class Speculator:
    def __init__(
        self, scheduler: Scheduler, proposers: list[Proposer], costs: Costs, length: int | None
    ) -> None:
        """The first of `proposers` to make an offer is used. `length` fixes that of drafts."""
        self._scheduler, self.proposers, self._length = scheduler, proposers, length
        self.follows = any(proposer.has_states for proposer in proposers)
        self.costs, self._acceptance = costs, Acceptance()
        self._offers: dict[Sequence, Offer] = {}  # for the tokens that land next
        self._drafted: set[Sequence] = set()  # in the last step
        self._turn = 0

    def must_wait(self) -> bool:
        """Whether the step in flight should land before the next is planned."""
        streams = self._streams()
        if self._drafted or any(s.generated and s.lease.served == len(s.tokens) for s in streams):
            return True  # the second is on a cached path, which it would leave for no reason
        self._offers = self._gather(streams)
        if any(offer.proposer.has_states for offer in self._offers.values()):
            return True  # its first token may continue a cached path, whatever a draft would cost
        orders, later_tokens = self._choose(len(streams), self._scheduler.max_rows)
        return bool(orders) and bool(self._length or later_tokens > WAITING_COST * len(streams))

    def draft(self, spare_rows: int) -> None:
        """Give the planned sequences their drafts. No step may be in flight."""
        streams, reserve = self._streams(), self._scheduler.cache.reserve
        self._offers = self._gather([s for s in streams if s.generated and not s.unplanned])
        orders, _ = self._choose(len(streams), spare_rows)
        orders = [
            order
            for order in orders
            if order.offer.proposer.has_states
            or reserve(order.sequence.lease, order.offer.position + order.length)
        ]
        self._drafted = {order.sequence for order in orders}
        orders.sort(key=lambda order: self.proposers.index(order.offer.proposer))
        for proposer, group in groupby(orders, lambda order: order.offer.proposer):
            own = list(group)
            for order, draft in zip(own, proposer.draft(own), strict=True):
                order.sequence.draft = draft if draft.tokens else None

    def note_tokens(self, sequence: Sequence) -> None:
        if offer := self._offers.pop(sequence, None):
            self._acceptance.score(sequence, offer)

    def note_reply(self, sequence: Sequence) -> None:
        for proposer in self.proposers:
            proposer.note_reply(sequence)

    def forget(self, namespace: Namespace | None) -> None:
        for proposer in self.proposers:
            proposer.forget(namespace)

    def _streams(self) -> list[Sequence]:
        return [
            sequence
            for sequence in self._scheduler.running
            if sequence.lease.served + 1 >= len(sequence.tokens) and not sequence.finish_reason
        ]

    def _gather(self, streams: list[Sequence]) -> dict[Sequence, Offer]:
        offers, turns = {}, 1 if self._length else -(-len(streams) // OFFERS_PER_STEP)
        self._turn += 1
        for index, sequence in enumerate(streams):
            room = sequence.request.stops.max_tokens - sequence.generated - 1
            if room > 0 and ((index + self._turn) % turns == 0 or sequence in self._drafted):
                limit = min(room, self._length or MAX_DRAFT_TOKENS)
                # Where its last token is cached, only the cache's own path needs no layer.
                served = sequence.lease.served == len(sequence.tokens)
                for proposer in self.proposers:
                    if proposer.has_states == served and (offer := proposer.offer(sequence, limit)):
                        offers[sequence] = offer
                        break
        return offers

    def _choose(self, streams: int, spare_rows: int) -> tuple[list[Order], float]:
        """The likeliest tokens first, while they pay. Also how many past the first of each draft
        are expected to be accepted."""
        offers, chance = list(self._offers.items()), self._acceptance.chance
        lengths, later_tokens = [0] * len(offers), 0.0
        tokens, rows, least = float(streams), streams, [0.0] * len(offers)
        crowded = any(s.lease.served + 1 < len(s.tokens) for s in self._scheduler.running)
        floor = CROWDED_CHANCE if crowded else LEAST_CHANCE
        heap = sorted((-chance(*pair, 0), index) for index, pair in enumerate(offers))
        while heap and spare_rows:
            priority, index = heapq.heappop(heap)
            (sequence, offer), likelihood = offers[index], -priority
            if not self._length:
                slowdown = self.costs.slowdown(streams, rows) + offer.proposer.step_share / streams
                least[index] = max(tokens * slowdown, floor)
            if likelihood >= least[index]:
                later_tokens += likelihood * (lengths[index] > 0)
                lengths[index] += 1
                tokens, rows, spare_rows = tokens + likelihood, rows + 1, spare_rows - 1
                if lengths[index] < offer.length:
                    likelihood *= chance(sequence, offer, lengths[index])
                    heapq.heappush(heap, (-likelihood, index))
        orders = []
        for (sequence, offer), length, least_chance in zip(offers, lengths, least, strict=True):
            if length:
                more = min(offer.proposer.reach, offer.length - length, spare_rows)
                orders.append(Order(sequence, offer, length + more, least_chance))
                spare_rows -= more
        return orders, later_tokens
