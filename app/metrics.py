"""Prometheus metrics, under vLLM's names and labels wherever the meaning is the same."""

import time
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvlens.app.engine_client import EngineClient
from kvlens.app.insight.totals import MissCount, Totals
from kvlens.cache.misses import Reason
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import Update

LABELS = ["model_name", "engine"]
SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
# name: (field of the engine's Counters or of the server's Totals, help)
GAUGES = {
    "vllm:num_requests_running": ("running", "Sequences that hold cache blocks."),
    "vllm:num_requests_waiting": ("waiting", "Sequences in the queue."),
    "vllm:kv_cache_usage_perc": ("held_fraction", "Share of the pool that cannot be evicted."),
    "kvlens_pins": ("pins", "Pins that hold blocks."),
}
COUNTERS = {
    "vllm:prefix_cache_queries": ("queried_tokens", "Prompt tokens looked up in the cache."),
    "vllm:prefix_cache_hits": ("resident_tokens", "Prompt tokens served from the pool."),
    "vllm:prompt_tokens": ("queried_tokens", "Prompt tokens, cached or not."),
    "vllm:generation_tokens": ("generated_tokens", "Tokens generated."),
    "vllm:num_preemptions": ("preemptions", "Sequences sent back to the queue for lack of room."),
    "vllm:spec_decode_num_drafts": ("drafts", "Drafts verified."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens accepted."),
    "kvlens_followed_tokens": ("followed_tokens", "Generated tokens that were already cached."),
    "kvlens_computed_tokens": ("computed_tokens", "Tokens run through the decoder's layers."),
    "kvlens_scored_tokens": ("scored_tokens", "Prompt logprobs that were not in the cache."),
    "kvlens_hidden_state_rows": ("hidden_rows", "Hidden-state rows returned."),
    "kvlens_evictions": ("evicted_blocks", "Blocks evicted."),
}
BY_REASON = {
    "kvlens_misses": ("prompts", "Prompts that were not served whole from the cache."),
    "kvlens_lost_tokens": ("tokens_lost", "Tokens that would have hit without the cause."),
}

# The same, with a field of TierStatus
TIER_GAUGES = {
    "kvlens_tier_used_bytes": ("used_bytes", "What a lower tier holds."),
    "kvlens_tier_size_bytes": ("total_bytes", "The most that it may hold."),
    "kvlens_tier_pending_writes": ("pending_writes", "Entries on their way to it."),
}
TIER_COUNTERS = {
    "kvlens_tier_read_bytes": ("read_bytes", "Read from a lower tier."),
    "kvlens_tier_written_bytes": ("written_bytes", "Written to it."),
    "kvlens_tier_dropped_writes": ("dropped_writes", "Entries that it could not be given."),
    "kvlens_tier_declined_loads": ("declined_loads", "Loads that would not have beaten computing."),
}


class EngineCollector(Collector):
    def __init__(self, engine: EngineClient, totals: Totals, labels: list[str]) -> None:
        self._engine, self._totals, self._labels = engine, totals, labels

    def collect(self) -> Iterator[Metric]:
        counters, totals, labels = self._engine.counters, self._totals, self._labels
        for family, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, (field, description) in table.items():
                metric = family(name, description, labels=LABELS)
                metric.add_metric(
                    labels, getattr(totals if hasattr(totals, field) else counters, field)
                )
                yield metric
        for name, (field, description) in BY_REASON.items():
            metric = CounterMetricFamily(name, description, labels=[*LABELS, "reason"])
            for reason in get_args(Reason):
                metric.add_metric(
                    [*labels, reason], getattr(totals.misses.get(reason, MissCount()), field)
                )
            yield metric
        metric = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens accepted, by place in the draft.",
            labels=[*LABELS, "position"],
        )
        for position, count in enumerate(counters.accepted_by_position):
            metric.add_metric([*labels, str(position)], count)
        yield metric
        yield from self._by_tier()

    def _by_tier(self) -> Iterator[Metric]:
        tiers, totals, labels = self._engine.counters.tiers, self._totals, self._labels
        names, loaded = [*LABELS, "tier"], totals.loaded_tokens
        not_resident = totals.queried_tokens - totals.resident_tokens if tiers else 0
        for name, description, count in (
            ("queries", "Prompt tokens that the pool lacked, with a lower tier on.", not_resident),
            ("hits", "Prompt tokens served from lower tiers.", sum(loaded.values())),
        ):
            name = f"vllm:external_prefix_cache_{name}"
            outside = CounterMetricFamily(name, description, labels=LABELS)
            outside.add_metric(labels, count)
            yield outside
        hits = CounterMetricFamily("kvlens_hit_tokens", "Hits by tier.", labels=names)
        up = GaugeMetricFamily("kvlens_tier_up", "1 if it can be read.", labels=names)
        faults = CounterMetricFamily("kvlens_tier_faults", "By kind.", labels=[*names, "fault"])
        hits.add_metric([*labels, "device"], totals.resident_tokens)
        for tier in tiers:
            hits.add_metric([*labels, tier.name], loaded.get(tier.name, 0))
            up.add_metric([*labels, tier.name], tier.state != "down")
            for fault, count in tier.faults.items():
                faults.add_metric([*labels, tier.name, fault], count)
        yield from (hits, up, faults)
        for family, table in (
            (GaugeMetricFamily, TIER_GAUGES),
            (CounterMetricFamily, TIER_COUNTERS),
        ):
            for name, (field, description) in table.items():
                metric = family(name, description, labels=names)
                for tier in tiers:
                    if (value := getattr(tier, field)) is not None:
                        metric.add_metric([*labels, tier.name], value)
                yield metric


class Metrics:
    def __init__(
        self, engine: EngineClient, totals: Totals, model_name: str, config: EngineConfig
    ) -> None:
        self.registry = registry = CollectorRegistry()
        labels = [model_name, "0"]
        registry.register(EngineCollector(engine, totals, labels))

        def histogram(name: str, description: str) -> Histogram:
            family = Histogram(
                f"vllm:{name}", description, LABELS, registry=registry, buckets=SECONDS
            )
            return family.labels(*labels)

        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first output.")
        self._between_tokens = histogram("inter_token_latency_seconds", "One token to the next.")
        self._whole = histogram("e2e_request_latency_seconds", "Arrival to finish.")
        self._queue = histogram("request_queue_time_seconds", "Time waiting to start.")
        self._prefill = histogram("request_prefill_time_seconds", "Start to first output.")
        self._decode = histogram("request_decode_time_seconds", "First output to finish.")
        finished = Counter(
            "vllm:request_success",
            "Sequences finished.",
            [*LABELS, "finished_reason"],
            registry=registry,
        )
        self._finished = {why: finished.labels(*labels, why) for why in ("stop", "length", "error")}
        settings = {
            "block_size": config.block_size,
            "num_gpu_blocks": engine.info.total_blocks,  # the inference gateway reads this name
            "enable_prefix_caching": config.enable_prefix_caching,
            "cache_dtype": config.dtype,
            "engine": labels[1],
        }
        info = Gauge("vllm:cache_config_info", "The cache's settings.", settings, registry=registry)
        info.labels(**settings).set(1)

    def observer(self, arrived_at: float) -> Callable[[Update], None]:
        """Times the updates of one call, which arrived at that `time.monotonic()`."""
        first: dict[int, float] = {}
        latest: dict[int, float] = {}

        def observe(update: Update) -> None:
            now = time.monotonic()
            if update.prefill:
                first[update.id] = now
                self._first_token.observe(now - arrived_at)
                self._queue.observe(update.prefill.queued_seconds)
                self._prefill.observe(now - arrived_at - update.prefill.queued_seconds)
            elif update.tokens:
                for _ in update.tokens:  # several may come at once
                    self._between_tokens.observe((now - latest[update.id]) / len(update.tokens))
            latest[update.id] = now
            if update.finish_reason:
                self._finished[update.finish_reason].inc()
                self._whole.observe(now - arrived_at)
                self._decode.observe(now - first.get(update.id, now))

        return observe
