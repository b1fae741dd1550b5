"""The engine: requests in, one step at a time, updates out."""

import logging
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer

from kvlens.cache.hashing import Namespace
from kvlens.cache.tree import Block
from kvlens.engine.config import EngineInfo
from kvlens.engine.readout import Reader, Readout, Run
from kvlens.engine.request import Counters, Request, Update
from kvlens.engine.runner import Forward, Runner
from kvlens.engine.scheduler import Scheduler
from kvlens.engine.sequence import Sequence
from kvlens.engine.speculation.speculator import Speculator
from kvlens.errors import GrammarError
from kvlens.model.ops.interface import NO_TOKEN

if TYPE_CHECKING:
    from kvlens.engine.grammar import Grammars
    from kvlens.engine.tiers.tiers import Tiers

log = logging.getLogger(__name__)


class Flight(NamedTuple):
    """A step that the device has been given. Its results can be read once `wait` returns."""

    forward: Forward
    readout: Readout
    wait: Callable[[], None]
    launched_at: float


class Engine:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, speculator: Speculator | None, info: EngineInfo
    ) -> None:
        self.scheduler, self.runner, self.info = scheduler, runner, info
        self.speculator = speculator
        self.cache, self._device = scheduler.cache, runner.decoder.ops.device
        self.reader = Reader(runner.decoder, runner.hidden)
        self._in_flight: Flight | None = None
        self._landed_at = self._step_seconds = 0.0
        self.tokenizer: Tokenizer | None = None  # without one, updates have tokens but no text
        self._sequences: dict[int, Sequence] = {}

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    @property
    def tiers(self) -> "Tiers | None":
        return self.scheduler.tiers

    def submit(self, request: Request) -> None:
        sequence = Sequence(request, self.tokenizer, self.runner.cached_layers)
        if request.grammar is not None:
            sequence.constraint = self._grammars.constraint(request.grammar, request.stops.tokens)
        self._sequences[request.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        if request_id in self._sequences:
            self.scheduler.release(self._sequences.pop(request_id))

    def clear(self, namespace: Namespace | None = None, top: Block | None = None) -> int:
        """In every tier. Returns how many blocks the pool had."""
        if self.tiers:
            self.tiers.delete(namespace, top.hash if top else None, top)
        return self.clear_pool(namespace, top)

    def flush(self) -> None:
        """Before an exit: give the tiers a few seconds to take what is on its way to them."""
        if self.tiers and not self.tiers.flush():
            log.warning("A tier has not taken all that was on its way to it")

    def clear_pool(self, namespace: Namespace | None = None, top: Block | None = None) -> int:
        """As `PrefixCache.clear`. The replies that are kept for drafts go too."""
        if self.speculator:
            self.speculator.forget(namespace)
        return self.cache.clear(namespace, top)

    def step(self) -> list[Update]:
        """Plan, run, commit. An asynchronous device's step is committed during the next one."""
        earlier, self._in_flight = self._in_flight, None
        updates: list[Update] = []
        if earlier and self.speculator and self.speculator.must_wait():
            with self._failing_all(updates):
                updates += self._land(earlier)
            earlier = None
        if self.tiers:
            with self._failing_all(updates):
                self.scheduler.take_loads(self._step_seconds if self.scheduler.running else None)
        spans, now = self.scheduler.plan(), time.perf_counter()
        with self._failing_all(updates):
            self.runner.copy_pages()
            if self.speculator and not earlier:
                rows = sum(span.end - span.start for span in spans)
                self.speculator.draft(self.scheduler.max_rows - rows)
            spans = list(map(self.scheduler.complete, spans))
            forward = self.runner.launch(spans, earlier.readout.drawn if earlier else None)
            if earlier:
                updates += self._land(earlier)
            # Only now, since penalties depend on the tokens that have just landed.
            readout = self.reader.launch(self.scheduler.running, forward)
            flight = Flight(forward, readout, self._device.fence(), now)
            if self._device.asynchronous:
                self._in_flight = flight
            else:
                updates += self._land(flight)
        return updates

    def counters(self) -> Counters:
        scheduler, cache = self.scheduler, self.cache
        totals = cache.geometry.total_blocks, cache.geometry.total_frames
        return replace(
            scheduler.counters,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.loading),
            held_fraction=1 - min(map(operator.truediv, cache.available, totals)),
            evicted_blocks=cache.evicted_blocks,
            pins=len(cache.pins),
            tiers=self.tiers.status() if self.tiers else (),
        )

    @cached_property
    def _grammars(self) -> "Grammars":
        from kvlens.engine.grammar import Grammars  # the GPU's tests run without llguidance

        assert self.tokenizer is not None
        return Grammars(self.tokenizer.to_str(), self.info.vocab_size)

    @contextmanager
    def _failing_all(self, updates: list[Update]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.exception("A step failed")
            self._device.fence()()  # a broken device raises again, which ends the process
            leased = [*self.scheduler.running, *self.scheduler.loading]
            updates += [self._fail(sequence, error) for sequence in leased]

    def _land(self, flight: Flight) -> list[Update]:
        flight.wait()
        self._time(flight)
        runs, updates = self.reader.land(flight.readout), []
        for sequence, run in runs.items():
            try:
                self._accept(sequence, run)
            except Exception as error:
                updates.append(self._fail_alone(sequence, error))
        self.scheduler.commit(self.runner.land(flight.forward))
        self.scheduler.counters.scored_tokens += flight.readout.scored_rows
        for span, _, missing in flight.readout.scorings:
            if len(missing):  # the tiers' copies lack these scores
                span.sequence.saved = min(span.sequence.saved, span.start + missing.item(0))
        for sequence in list(self.scheduler.running):
            if sequence in runs and self.speculator and self.speculator.follows:
                self.scheduler.follow(sequence)
            if sequence in runs or sequence.done:
                try:
                    updates.append(self._report(sequence))
                except Exception as error:
                    updates.append(self._fail_alone(sequence, error))
        return updates

    def _time(self, flight: Flight) -> None:
        counters, now = self.scheduler.counters, time.perf_counter()
        seconds, self._landed_at = now - max(flight.launched_at, self._landed_at), now
        # If Python was late for the step before, this one only seems quick.
        seconds = max(seconds, (now - flight.launched_at) / 2)
        spans, self._step_seconds = flight.forward.spans, seconds
        if rows := sum(span.end - span.start for span in spans):
            counters.token_seconds = min(counters.token_seconds or seconds, seconds / rows)
            if self.speculator and all(span.sequence.generated for span in spans):
                self.speculator.costs.note_step(rows, seconds, counters.token_seconds)

    def _accept(self, sequence: Sequence, run: Run) -> None:
        """Append tokens one by one, so that the reply ends where it would without drafts."""
        counters, before = self.scheduler.counters, sequence.generated
        for token, score in run:
            if token == NO_TOKEN:
                if sequence.constraint:
                    sequence.constraint.check()
                raise ArithmeticError("no token that is allowed has a finite logit")
            sequence.append(token, score)
            if sequence.finish_reason:
                break
        counters.generated_tokens += sequence.generated - before
        if sequence.draft:
            counters.drafts += 1
            counters.draft_tokens += len(sequence.draft.tokens)
            for position in range(sequence.generated - before - 1):
                counters.accepted_by_position[position] += 1
            sequence.draft = None
        if self.speculator:
            self.speculator.note_tokens(sequence)

    def _report(self, sequence: Sequence) -> Update:
        update, request = sequence.take_update(), sequence.request
        if sequence.done:
            update.hidden = self.runner.hidden_states(sequence)
            sizes = (rows.shape[0] if rows.shape[1:] else 1 for rows in update.hidden.values())
            self.scheduler.counters.hidden_rows += sum(sizes)
            if request.pin:
                self.cache.pin(request.pin, request.namespace, request.prompt)
            if self.speculator and sequence.lease.publishes and sequence.generated > 1:
                self.speculator.note_reply(sequence)
            self.abort(request.id)
        return update

    def _fail_alone(self, sequence: Sequence, error: Exception) -> Update:
        if isinstance(error, GrammarError):
            return replace(self._fail(sequence, error), stop_reason=str(error), refused=True)
        log.exception("A request failed")
        return self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> Update:
        sequence.lease.publishes = False  # its last page may be half written
        self.abort(sequence.request.id)
        reason = f"{type(error).__name__}: {error}"
        return Update(sequence.request.id, finish_reason="error", stop_reason=reason)
