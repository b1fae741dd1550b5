"""Decides which sequences advance in a step, and by how many tokens.

There are no prefill and decode phases: a sequence has known tokens and computed tokens.
One step may be planned while the step before is still in flight, and not yet committed.
"""

import time
from typing import NamedTuple

from kvlens.cache.lease import Lease
from kvlens.cache.misses import explain
from kvlens.cache.prefix_cache import PrefixCache, Reuse, Transition
from kvlens.cache.tree import common_length
from kvlens.engine.admission import Queue
from kvlens.engine.checkpoints import branch_marks, prompt_marks
from kvlens.engine.request import Counters, Prefill
from kvlens.engine.sequence import Sequence
from kvlens.model.batch import MAX_SAVES


class Span(NamedTuple):
    """Work on some positions of a sequence. It is void if the lease is released meanwhile."""

    sequence: Sequence
    lease: Lease
    start: int
    end: int
    drafts: int = 0  # the last of those positions
    transitions: tuple[Transition, ...] = ()

    @property
    def kept(self) -> int:
        """Its end, less the drafts that were rejected. Valid once its draws are accepted."""
        return len(self.sequence.tokens) - 1 if self.drafts else self.end


class Scheduler:
    def __init__(self, cache: PrefixCache, max_sequences: int, max_rows: int) -> None:
        self.cache, self.max_rows, self.counters = cache, max_rows, Counters()
        self.max_sequences = max_sequences
        self.waiting = Queue(cache)
        self.running: list[Sequence] = []  # oldest first

    def plan(self) -> list[Span]:
        for sequence in self.running:
            if sequence.following and sequence.unplanned:
                self._stop_following(sequence)
        preempted = self._reserve()
        if not preempted:
            self._admit()
        # Streams go first; prompts share what is left, oldest first.
        spans, rows = [], self.max_rows
        for sequence in sorted(self.running, key=lambda sequence: sequence.unplanned > 1):
            if count := min(sequence.unplanned, rows):
                start, sequence.planned = sequence.planned, sequence.planned + count
                spans.append(Span(sequence, sequence.lease, start, sequence.planned))
                rows -= count
        return spans

    def complete(self, span: Span) -> Span:
        """Add the rows of its draft, and the recurrent states to read and write."""
        sequence, lease, start, sure = span[:4]
        drafts = len(sequence.drafted)
        if not (drafts or lease.holds):
            return span
        # If only some drafts are accepted, the next step replays them from the first state.
        lengths = [sure, sure + drafts, *self.cache.checkpoints(lease, start, sure + drafts)]
        transitions = self.cache.transitions(lease, start, [*dict.fromkeys(lengths)][:MAX_SAVES])
        return Span(sequence, lease, start, sure + drafts, drafts, tuple(transitions))

    def commit(self, spans: list[Span]) -> None:
        """Publish what was computed and accepted. Its hidden states must be in their pages."""
        for span in spans:
            sequence, lease = span.sequence, span.lease
            self.counters.computed_tokens += span.end - span.start
            self.cache.advance(lease, sequence.tokens, span.kept, drafted=span.drafts > 0)
            if span.drafts:
                sequence.planned = lease.computed
            if span.end <= len(sequence.request.prompt):  # others may be waiting for these tokens
                self.cache.publish_tail(lease, sequence.tokens)

    def follow(self, sequence: Sequence) -> None:
        """If its new tokens continue a cached path, they need no decoder layer."""
        lease, before = sequence.lease, sequence.lease.served
        if sequence.taps or not (sequence.following or sequence.planned == lease.computed):
            return  # the decoder must run, or is running
        self.cache.follow(lease, sequence.tokens, sequence.length)
        if lease.served > before:
            self.counters.followed_tokens += lease.served - before
            sequence.planned, sequence.following = lease.served, lease.computed < lease.served
        if sequence.following and sequence.finish_reason:
            self._stop_following(sequence)

    def release(self, sequence: Sequence) -> None:
        """The one way out, for a finish, an abort, an error or a preemption."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence.lease, sequence.tokens)
            sequence.drawing, sequence.draft, sequence.following = None, None, False
        else:
            self.waiting.remove(sequence)

    def _stop_following(self, sequence: Sequence) -> None:
        self.cache.resume(sequence.lease, sequence.tokens)
        sequence.planned, sequence.following = sequence.lease.computed, False

    def _reserve(self) -> bool:
        """Find room for every running sequence's tokens. True if the youngest had to give way."""
        index, before = 0, len(self.running)
        while index < len(self.running):
            sequence = self.running[index]
            if not sequence.unplanned or self.cache.reserve(sequence.lease, sequence.length):
                index += 1
            elif len(self.running) > 1 or not self._displace_a_pin(sequence):
                youngest = self.running[-1]
                self.release(youngest)
                self.waiting.put_back(youngest)
                self.counters.preemptions += 1
        return len(self.running) < before

    def _admit(self) -> None:
        """Start waiting sequences, in order, while there are rows and room to spare."""
        rows = self.max_rows - sum(sequence.unplanned for sequence in self.running)
        computing = [sequence for sequence in self.running if _is_publishing_prompt(sequence)]
        queue = self.waiting.in_order()
        while rows > 0 and len(self.running) < self.max_sequences:
            if (sequence := next(queue, None)) is None:
                return
            if ahead := next((s for s in computing if self._will_serve(s, sequence)), None):
                self._mark_branch(ahead, sequence)
                continue
            while not self._start(sequence):
                if self.running or not self._displace_a_pin(sequence):
                    return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            rows -= sequence.unplanned
            if _is_publishing_prompt(sequence):
                computing.append(sequence)

    def _will_serve(self, running: Sequence, waiting: Sequence) -> bool:
        """Whether the next thing that `running` publishes lengthens the hit of `waiting`."""
        unit = 1 if self.cache.reuse is Reuse.TOKENS else self.cache.block_size
        length = min([(running.lease.served // unit + 1) * unit, *running.lease.marks])
        return (
            running.request.namespace == waiting.request.namespace
            and length <= len(running.request.prompt)
            and running.tokens[:length] == waiting.tokens[:length]
        )

    def _mark_branch(self, running: Sequence, waiting: Sequence) -> None:
        """So that `waiting` can resume where the two part."""
        if running.lease.holds and waiting.awaited != running.request.id:
            waiting.awaited = running.request.id
            shared = common_length(running.request.prompt, waiting.tokens)
            for length in branch_marks(running.tokens, shared, running.tokenizer):
                self.cache.mark(running.lease, length)

    def _start(self, sequence: Sequence) -> bool:
        request = sequence.request
        limit = sequence.tapped if sequence.taps else None
        cache, namespace, tokens = self.cache, request.namespace, sequence.tokens
        match = cache.match(namespace, tokens, limit, request.goes_on)
        lease = cache.acquire(namespace, tokens, request.cache_write, match)
        if lease is None:
            return False
        sequence.lease, sequence.planned = lease, lease.computed
        marks = prompt_marks(request)
        if lease.computed < lease.served:
            marks += branch_marks(tokens, lease.served, sequence.tokenizer)
        for length in marks:
            cache.mark(lease, length)
        if sequence.prefill is None:
            queued = time.monotonic() - sequence.arrived_at
            miss = explain(cache, namespace, tokens, limit, match) if request.choice == 0 else None
            sequence.prefill = Prefill(lease.computed, queued, miss, sequence.prompt_scores)
        return True

    def _displace_a_pin(self, sequence: Sequence) -> bool:
        """For a sequence that cannot fit even alone: a pin must never starve a request."""
        if not (pins := self.cache.pins):
            return False
        # The oldest goes, but those on the sequence's own prefix last: they free next to nothing.
        own = set(self.cache.match(sequence.request.namespace, sequence.tokens).path)
        self.cache.unpin(min(pins, key=lambda name: pins[name].blocks[-1] in own))
        return True


def _is_publishing_prompt(sequence: Sequence) -> bool:
    lease = sequence.lease
    return lease.publishes and (lease.served < len(sequence.request.prompt) or bool(lease.marks))
