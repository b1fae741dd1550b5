"""Follows each request through the engine, and keeps every account of it."""

import operator
import time
from collections.abc import Callable, Sequence

import numpy as np

from kvlens.app.conversation import Message, Tool
from kvlens.app.insight.advice import advised
from kvlens.app.insight.diagnosis import Diagnosis
from kvlens.app.insight.history import History, Record, Status
from kvlens.app.insight.series import Label, Timeline
from kvlens.app.insight.totals import Ledger, MissCount
from kvlens.app.vocabulary import Vocabulary
from kvlens.cache.alignment import TokenArray
from kvlens.cache.capacity import SCALES, Capacity, Prompt
from kvlens.cache.hashing import Namespace
from kvlens.cache.misses import Miss
from kvlens.cache.trail import NO_TOKENS, Trail
from kvlens.engine.config import EngineConfig, EngineInfo
from kvlens.engine.request import Prefill, Request, Update

TRAIL_TOKENS = 1 << 21, 1 << 23  # the least and the most; about 12 bytes each


class Traffic:
    def __init__(self, vocabulary: Vocabulary, config: EngineConfig, info: EngineInfo) -> None:
        self._vocabulary, size = vocabulary, config.block_size
        self.history, self.ledger, self.timeline = History(), Ledger(), Timeline()
        largest = int(info.total_blocks * size * max(SCALES))
        self.trail = Trail(min(max(2 * largest, TRAIL_TOKENS[0]), TRAIL_TOKENS[1]), size)
        self.capacity = Capacity(
            info.total_blocks, size, info.block_bytes, config.partial_reuse, config.eviction
        )

    def explain(
        self,
        namespace: Namespace,
        prompt: TokenArray,
        messages: Sequence[Message],
        miss: Miss,
        tools: Sequence[Tool] = (),
    ) -> Miss:
        """Complete the engine's account of a miss. Changes nothing."""
        diagnosis = Diagnosis(self._vocabulary, prompt, messages, tools, miss)
        miss = diagnosis.refined(self.trail, namespace)
        return advised(miss, messages, diagnosis.in_tools)

    def forget(self, namespace: Namespace | None, prefix: TokenArray = NO_TOKENS) -> None:
        """Text that is deleted from the cache leaves the history too. The counts stay."""
        for space in [namespace] if namespace else list(self.trail.spaces):
            self.trail.forget(space, prefix)
        if namespace:
            self.capacity.note_clear()
        else:
            self.capacity.restart()
        self.history.forget_quotes(lambda space: namespace in (None, space))


class Tracker:
    """Of one HTTP request. Its engine requests are in order: each prompt's choices, in turn.

    Counts are kept at once. The work on tokens goes to `soon`, which must run it in order.
    """

    def __init__(
        self,
        traffic: Traffic,
        record: Record,
        requests: list[Request],
        messages: Sequence[Message],
        arrived_at: float,
        tools: Sequence[Tool] = (),
        soon: Callable[..., object] = operator.call,
    ) -> None:
        self._soon = soon
        self._traffic, self._record, self._messages, self._tools = traffic, record, messages, tools
        self._arrived_at, choices = arrived_at, len(requests) // len(record.prompts)
        self._unfinished = {r.id: (index // choices, r) for index, r in enumerate(requests)}
        self._replies: dict[int, list[int]] = {request.id: [] for request in requests}
        self._started: dict[int, tuple[TokenArray, Prompt]] = {}  # by the id of a first choice
        self._counted = 0, 0, 0  # requests, queried tokens, hit tokens
        traffic.history.add(record)

    def observe(self, update: Update) -> None:
        record, (index, request) = self._record, self._unfinished[update.id]
        record.completion_tokens += len(update.tokens)
        self._replies[update.id] += update.tokens
        if update.prefill and record.timings.first_token is None:
            record.timings.queued = update.prefill.queued_seconds
            record.timings.first_token = time.monotonic() - self._arrived_at
        if update.prefill and request.choice == 0:
            prompt, prefill = record.prompts[index], update.prefill
            prompt.cached_tokens, prompt.loaded = prefill.cached_tokens, prefill.loaded
            record.uncounted += prefill.loaded.items()
            self._soon(self._remember_prompt, index, request, prefill)
        if update.finish_reason == "error":
            self.close("failed")
        elif update.finish_reason:
            self._soon(self._remember_reply, *self._unfinished.pop(update.id))
            if not self._unfinished and record.status == "running":
                self.count(sum(prompt.cached_tokens or 0 for prompt in record.prompts))
                self.close("finished")

    def count(self, cached_tokens: int) -> None:
        """Bring the totals up to a `usage` that the caller gets."""
        record = self._record
        if self._counted[0] and cached_tokens <= self._counted[2]:
            return
        now = 1, sum(prompt.tokens for prompt in record.prompts), cached_tokens
        requests, queried, hit = (new - old for new, old in zip(now, self._counted, strict=True))
        self._counted = now
        for totals in self._traffic.ledger.to_update(record.namespace):
            totals.requests += requests
            totals.queried_tokens += queried
            totals.hit_tokens += hit
            totals.add_loaded(record.uncounted)
        record.uncounted.clear()
        label = Label(record.namespace.salt, record.route, record.prompt_cache_key)
        self._traffic.timeline.add(
            time.time(), record.namespace.tenant, label, (requests, queried, hit)
        )

    def close(self, status: Status) -> None:
        """The first status given stands. What was generated before an abort is cached too."""
        record = self._record
        if record.status == "running":
            record.status, record.timings.total = status, time.monotonic() - self._arrived_at
            for index, request in self._unfinished.values() if status == "aborted" else ():
                self._soon(self._remember_reply, index, request)

    def _remember_prompt(self, index: int, request: Request, prefill: Prefill) -> None:
        traffic, record, miss = self._traffic, self._record, prefill.miss
        prompt, tokens = record.prompts[index], np.array(request.prompt, np.int32)
        if miss is not None:
            prompt.miss = miss = traffic.explain(
                record.namespace, tokens, self._messages, miss, self._tools
            )
            if miss.message_index is not None:
                prompt.role = self._messages[miss.message_index].role
            worst = record.prompts[record.worst].miss
            if worst is None or miss.recoverable_tokens > worst.recoverable_tokens:
                record.worst = index
            for totals in traffic.ledger.to_update(record.namespace):
                count = totals.misses.setdefault(miss.reason, MissCount())
                count.prompts += 1
                count.tokens_lost += miss.recoverable_tokens
        hopeless = miss is not None and miss.reason in ("disabled", "layer_not_cached")
        usable = miss.position if miss and hopeless else len(tokens)
        known = traffic.trail.known(record.namespace, tokens)
        self._started[request.id] = (
            tokens,
            Prompt(len(tokens), prefill.resident_tokens, known, usable),
        )
        if request.cache_write:
            prompt.leaf = traffic.trail.add(record.namespace, tokens, len(tokens))
        elif miss is not None:
            prompt.miss = miss.without_quotes()

    def _remember_reply(self, index: int, request: Request) -> None:
        # As in the cache, the last token is left out unless its hidden state was computed.
        reply = self._replies.pop(request.id)[: None if request.hidden else -1]
        prompt = self._record.prompts[index]
        if request.id in self._started:
            tokens, start = self._started.pop(request.id)
            tokens = np.concatenate([tokens, np.array(reply, np.int32)])
            self._traffic.capacity.note(request.namespace, tokens, start, request.cache_write)
        if reply and prompt.leaf is not None and prompt.leaf.parent is not None:
            tokens = np.concatenate([prompt.leaf.read(0, prompt.tokens), np.array(reply, np.int32)])
            leaf = self._traffic.trail.add(request.namespace, tokens, prompt.tokens)
            prompt.leaf = prompt.leaf if request.choice else leaf
