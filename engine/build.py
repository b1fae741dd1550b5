"""Builds an engine from its config: loads the model, sizes the pool, compiles the kernels."""

import logging
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import Group, StateGroup, TokenGroup, WindowGroup
from kvlens.cache.prefix_cache import PrefixCache, Reuse
from kvlens.engine.config import SPECULATORS, EngineConfig, EngineInfo, layer_number
from kvlens.engine.engine import Engine
from kvlens.engine.identity import file_stamps, fingerprint
from kvlens.engine.loading import Model, load_whole, new_ops
from kvlens.engine.runner import Runner
from kvlens.engine.sampling import NO_EDITS
from kvlens.engine.scheduler import Scheduler
from kvlens.engine.sizing import GIB, NO_GPU_MEMORY, size_pool
from kvlens.engine.speculation.cached import CachedPath
from kvlens.engine.speculation.costs import Costs
from kvlens.engine.speculation.eagle import Eagle
from kvlens.engine.speculation.forced import Forced
from kvlens.engine.speculation.ngram import Ngrams
from kvlens.engine.speculation.proposer import Proposer
from kvlens.engine.speculation.speculator import Speculator
from kvlens.errors import ConfigError
from kvlens.model import storage
from kvlens.model.architectures import read_spec
from kvlens.model.batch import Chunk, Pages, States
from kvlens.model.decoder import Decoder
from kvlens.model.eagle import Head
from kvlens.model.layout import Layout
from kvlens.model.ops.interface import Draw, Ops
from kvlens.model.self_check import check_exactness
from kvlens.model.spec import ModelSpec

if TYPE_CHECKING:
    from kvlens.engine.ranks.world import World

log = logging.getLogger(__name__)

# The first write to a page of memory is slow, most of all in a virtual machine. This much of the
# pool is written at start; the rest is taken from the system only as the cache grows.
TOUCHED_BYTES = 2 * GIB
SURE_MATCH = 8  # tokens: an n-gram this long drafts better than a head


def build_engine(
    config: EngineConfig, ops: Ops | None = None, world: "World | None" = None
) -> Engine:
    """`ops` takes the place of the config's device and dtype, and `world` of starting ranks."""
    try:
        return _build(config, ops, world)
    except torch.OutOfMemoryError:
        raise ConfigError(NO_GPU_MEMORY) from None


def _build(config: EngineConfig, ops: Ops | None, world: "World | None") -> Engine:
    stamps = file_stamps(config)
    spec, size = read_spec(Path(config.model_folder)), config.block_size
    max_tokens, layers = _context_length(config, spec), _cached_layers(config, spec)
    if config.quantization:
        log.info("Quantising the weights to %s", config.quantization)
    model = _load(config, spec, ops, world)
    decoder, ops, head = model.decoder, model.target.ops, None
    max_rows, max_sequences = decoder.batch.max_rows, decoder.batch.max_chunks
    if config.speculator not in SPECULATORS:
        # It takes each row of a step, and each token drawn.
        head = Head(
            Path(config.speculator), model.target, max_rows + max_sequences, max_sequences, size
        )
        layers = layers.union(head.layers)
    # A trial on one page takes all the memory that steps need, so the pool can have the rest.
    if head:
        head.attach(1)
    decoder.attach(model.new_frames(1).tensor, layers)
    compile_kernels(decoder, layers)

    hidden_bytes, room = storage.hidden_token_bytes(spec, ops, sorted(layers)), model.room()
    groups = partial(_groups, decoder.batch.layout, hidden_bytes, head)
    lead_tokens = max_rows * (1 + ops.device.asynchronous)
    # The pool must fit in the fullest GPU or host, but its bytes are counted over all ranks.
    shape = Geometry(size, groups(room.ranks), 0, lead_tokens=lead_tokens)
    geometry = size_pool(config, shape, room.host_bytes, room.gpu)
    geometry = replace(geometry, groups=groups(config.tensor_parallel_size))
    blocks = geometry.total_blocks
    log.info("Cache: %d tokens in %.2f GiB", blocks * size, geometry.budget_bytes / GIB)
    if geometry.max_tokens < max_tokens:
        max_tokens = geometry.max_tokens
        log.warning("The cache's size limits a sequence to %d tokens", max_tokens)
    frames = model.new_frames(geometry.total_frames)
    hidden = storage.HiddenPages(spec, ops, blocks, size, sorted(layers))
    for pages, count in ((frames, geometry.total_frames), (hidden, blocks)):
        pages.fill(slice(count * TOUCHED_BYTES // geometry.budget_bytes), 0.0)
    decoder.attach(frames.tensor, layers)
    if decoder.sizes:  # then the kernels vary with the size, and a compiler decides how
        check_exactness(decoder, max_tokens, layers)
    if head:
        head.attach(blocks)

    row_seconds = _lone_row_seconds(decoder, layers)
    info = EngineInfo(
        dtype=config.dtype,
        vocab_size=spec.vocab_size,
        width=spec.width,
        layers=len(spec.layers),
        max_tokens=max_tokens,
        total_blocks=blocks,
        block_bytes=geometry.budget_bytes // blocks,
        checkpoint_blocks=-(-geometry.checkpoint_frames * blocks // geometry.total_frames),
        step_seconds=max_rows * row_seconds,
        fingerprint=fingerprint(config, model.checkpoint, ops),
    )
    cache = PrefixCache(geometry, _reuse(config), config.eviction)
    scheduler = Scheduler(cache, max_sequences, max_rows)
    runner = Runner(decoder, cache, frames, hidden, Eagle(head, ops, hidden) if head else None)
    speculator = _speculator(config, scheduler, runner, Costs(row_seconds))
    engine = Engine(scheduler, runner, speculator, info)
    if config.host_cache_memory or config.disk_cache or config.remote_cache:
        from kvlens.engine.tiers.setup import attach_tiers  # storage libraries load only if used

        attach_tiers(engine, config)
        if file_stamps(config) != stamps:  # entries would be stored as other weights'
            raise ConfigError("The model's files changed while it was loading. Start again.")
    return engine


def _load(config: EngineConfig, spec: ModelSpec, ops: Ops | None, world: "World | None") -> Model:
    if config.tensor_parallel_size == config.decode_context_parallel_size == 1:
        return load_whole(config, spec, ops or new_ops(config))
    from kvlens.engine.ranks.leader import load_parts  # the GPU's tests run without msgspec

    return load_parts(config, spec, ops, world)


def _groups(
    layout: Layout, hidden_token_bytes: int, head: Head | None, ranks: int
) -> tuple[Group, ...]:
    groups: list[Group] = []
    frame_bytes = ranks * layout.frame_bytes
    for name, window, frames in layout.attention:
        page = name, frames * frame_bytes, frames
        groups.append(WindowGroup(*page, window) if window else TokenGroup(*page))
    if frames := layout.state_frames:
        groups.append(StateGroup("recurrent", frames * frame_bytes, frames))
    groups.append(TokenGroup("hidden", layout.block_size * hidden_token_bytes))
    return (*groups, TokenGroup("draft", head.page_bytes)) if head else tuple(groups)


def _speculator(
    config: EngineConfig, scheduler: Scheduler, runner: Runner, costs: Costs
) -> Speculator | None:
    if config.speculator == "off":
        return None
    proposers: list[Proposer] = [Ngrams(SURE_MATCH), runner.eagle] if runner.eagle else [Ngrams()]
    if config.speculator != "ngram":
        proposers.insert(0, Forced())
        if scheduler.cache.reuse is Reuse.TOKENS:
            proposers.append(CachedPath(scheduler.cache, runner.hidden))
    return Speculator(scheduler, proposers, costs, config.num_speculative_tokens)


def _lone_row_seconds(decoder: Decoder, layers: frozenset[int]) -> float:
    device = decoder.ops.device

    def step() -> None:
        device.download(decoder.logits(_lone_row(decoder, layers))[:, :1])
        device.fence()()

    return min(timeit.repeat(step, number=1, repeat=3))


def _lone_row(decoder: Decoder, layers: frozenset[int]) -> torch.Tensor:
    """Runs a first token, and returns its final state. It overwrites the first frame."""
    groups = decoder.batch.layout.attention
    pages = [Pages(np.zeros((1, group.frames), np.int32)) for group in groups]
    return decoder.forward([Chunk([0], 0, pages, States(None, {}))], layers)[max(layers)]


def compile_kernels(decoder: Decoder, layers: frozenset[int]) -> None:
    """Run every op, so that no request waits for a compiler."""
    ops, final = decoder.ops, _lone_row(decoder, layers | {0})
    draw = Draw(0.0, 0, 1.0, 0.0, 0, 0, 0, NO_EDITS)
    for rows in {1, *ops.batch_sizes(ops.logit_rows)}:
        logits = decoder.logits(final.expand(rows, -1))[:1]
    ops.score(logits, ops.sample(logits, [draw]).clamp(min=0))


def _context_length(config: EngineConfig, spec: ModelSpec) -> int:
    wanted = config.max_model_len or spec.max_tokens
    if wanted > spec.max_tokens:
        raise ConfigError(
            f"--max-model-len {wanted} is more than {spec.max_tokens}, "
            "the model's max_position_embeddings."
        )
    return wanted


def _cached_layers(config: EngineConfig, spec: ModelSpec) -> frozenset[int]:
    final = len(spec.layers)
    layers = {final}
    for layer in config.hidden_layers:
        if (number := layer_number(layer, final)) is None:
            raise ConfigError(f"--hidden-layers has {layer}; this model's are 0 to {final}.")
        layers.add(number)
    return frozenset(layers)


def _reuse(config: EngineConfig) -> Reuse:
    if not config.enable_prefix_caching:
        return Reuse.NONE
    return Reuse.TOKENS if config.partial_reuse else Reuse.WHOLE_BLOCKS
