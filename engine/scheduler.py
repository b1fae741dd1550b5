"""Decides which sequences advance in a step, and by how many tokens.

There are no prefill and decode phases: a sequence has known tokens and computed tokens.
One step may be planned while the step before is still in flight, and not yet committed.
"""

import time
from typing import TYPE_CHECKING, NamedTuple

from kvlens.cache.lease import Lease
from kvlens.cache.misses import explain_with_tiers
from kvlens.cache.prefix_cache import Match, PrefixCache, Reuse, Transition
from kvlens.cache.tree import common_length
from kvlens.engine.admission import Queue
from kvlens.engine.checkpoints import branch_marks, prompt_marks
from kvlens.engine.request import Counters, Prefill
from kvlens.engine.sequence import Sequence
from kvlens.model.batch import MAX_SAVES

if TYPE_CHECKING:
    from kvlens.engine.tiers.tiers import Tiers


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
        self.tiers: Tiers | None = None
        # Those that have a lease, which a tier is filling; each with what the pool had for it.
        self.loading: dict[Sequence, Match] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if self.tiers:
            self.tiers.is_searching(sequence)

    def take_loads(self, step_seconds: float | None) -> None:
        """As `Tiers.move`."""
        for sequence, loaded in self.tiers.move(step_seconds) if self.tiers else ():
            self._run(sequence, self.loading.pop(sequence), loaded)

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
            if self.tiers:
                self.tiers.note_commit(sequence)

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
        if ran := sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence.lease, sequence.tokens)
            sequence.drawing, sequence.draft, sequence.following = None, None, False
        elif self.loading.pop(sequence, None):
            self.cache.release(sequence.lease, sequence.tokens)
        else:
            self.waiting.remove(sequence)
        if self.tiers:
            self.tiers.note_release(sequence, ran)

    def _stop_following(self, sequence: Sequence) -> None:
        self.cache.resume(sequence.lease, sequence.tokens)
        sequence.planned, sequence.following = sequence.lease.computed, False

    def _reserve(self) -> bool:
        """Find room for every running sequence's tokens. True if the youngest had to give way."""
        index, before = 0, self.counters.preemptions
        while index < len(self.running):
            sequence = self.running[index]
            if not sequence.unplanned or self.cache.reserve(sequence.lease, sequence.length):
                index += 1
            elif len(self.running) > 1 or self.loading or not self._displace_a_pin(sequence):
                youngest = next(reversed(self.loading), self.running[-1])
                self.release(youngest)
                self.waiting.put_back(youngest)
                self.counters.preemptions += 1
        return self.counters.preemptions > before

    def _admit(self) -> None:
        """Start waiting sequences, in order, while there are rows and room to spare."""
        rows = self.max_rows - sum(sequence.unplanned for sequence in self.running)
        computing = [sequence for sequence in self.running if _is_publishing_prompt(sequence)]
        computing += filter(self._is_publishing_load, self.loading)
        queue = self.waiting.in_order()
        while rows > 0 and len(self.running) + len(self.loading) < self.max_sequences:
            if (sequence := next(queue, None)) is None:
                return
            if self.tiers and self.tiers.is_searching(sequence):
                continue
            if ahead := next((s for s in computing if self._will_serve(s, sequence)), None):
                self._mark_branch(ahead, sequence)
                continue
            while not self._start(sequence):
                if self.running or self.loading or not self._displace_a_pin(sequence):
                    return
            self.waiting.remove(sequence)
            rows -= 0 if sequence in self.loading else sequence.unplanned
            if _is_publishing_prompt(sequence) or self._is_publishing_load(sequence):
                computing.append(sequence)

    def _is_publishing_load(self, sequence: Sequence) -> bool:
        return sequence in self.loading and sequence.lease.publishes

    def _will_serve(self, running: Sequence, waiting: Sequence) -> bool:
        """Whether the next thing that `running` publishes lengthens the hit of `waiting`."""
        load = self.tiers.loads.get(running) if self.tiers else None
        # A load may hang, so a few tokens in common are no reason to wait for one.
        unit = 1 if self.cache.reuse is Reuse.TOKENS and not load else self.cache.block_size
        length = min([(running.lease.served // unit + 1) * unit, *running.lease.marks])
        if load:  # its checkpoint comes after its blocks
            length = min(length, load.length)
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
        request, tokens = sequence.request, sequence.tokens
        match = self.cache.match(request.namespace, tokens, sequence.limit, request.goes_on)
        lease = self.cache.acquire(request.namespace, tokens, request.cache_write, match)
        if lease is None:
            return False
        sequence.lease = lease
        if self.tiers and self.tiers.start_load(sequence):
            self.loading[sequence] = match
        else:
            self._run(sequence, match, {})
        return True

    def _run(self, sequence: Sequence, match: Match, loaded: dict[str, int]) -> None:
        """`match` is what the pool had for it, and `loaded` the tokens that tiers have added."""
        cache, request = self.cache, sequence.request
        lease, tokens = sequence.lease, sequence.tokens
        self.running.append(sequence)
        stored = self.tiers.note_start(sequence) if self.tiers else None
        sequence.planned, marks = lease.computed, prompt_marks(request)
        if lease.computed < (shared := max(lease.served, stored.match.served if stored else 0)):
            marks += branch_marks(tokens, shared, sequence.tokenizer)
        for length in marks:
            cache.mark(lease, length)
        if sequence.prefill is None:
            queued, miss = time.monotonic() - sequence.arrived_at, None
            if request.choice == 0:
                miss = explain_with_tiers(
                    cache, request.namespace, tokens, sequence.limit, match, stored, lease.computed
                )
            sequence.prefill = Prefill(lease.computed, queued, miss, sequence.prompt_scores, loaded)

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
