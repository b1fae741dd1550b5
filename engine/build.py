"""Builds an engine from its config: loads the model, sizes the pool, compiles the kernels."""

import logging
import timeit
from pathlib import Path

import numpy as np
import torch

from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import Group, StateGroup, TokenGroup, WindowGroup
from kvlens.cache.prefix_cache import PrefixCache, Reuse
from kvlens.engine.config import SPECULATORS, EngineConfig, EngineInfo, layer_number
from kvlens.engine.engine import Engine
from kvlens.engine.identity import fingerprint
from kvlens.engine.runner import Runner
from kvlens.engine.sampling import NO_EDITS
from kvlens.engine.scheduler import Scheduler
from kvlens.engine.sizing import GIB, LIGHTER, size_pool
from kvlens.engine.speculation.cached import CachedPath
from kvlens.engine.speculation.costs import Costs
from kvlens.engine.speculation.eagle import Eagle
from kvlens.engine.speculation.forced import Forced
from kvlens.engine.speculation.ngram import Ngrams
from kvlens.engine.speculation.proposer import Proposer
from kvlens.engine.speculation.speculator import Speculator
from kvlens.errors import ConfigError
from kvlens.model import host, storage
from kvlens.model.architectures import read_spec
from kvlens.model.batch import Batch, Chunk, Pages, States
from kvlens.model.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from kvlens.model.decoder import Decoder, Weights
from kvlens.model.eagle import Head
from kvlens.model.layout import Layout
from kvlens.model.ops.interface import Draw, Ops
from kvlens.model.self_check import check_exactness
from kvlens.model.spec import ModelSpec

log = logging.getLogger(__name__)

# The first write to a page of memory is slow, most of all in a virtual machine. This much of the
# pool is written at start; the rest is taken from the system only as the cache grows.
TOUCHED_BYTES = 2 * GIB
SURE_MATCH = 8  # tokens: an n-gram this long drafts better than a head


def build_engine(config: EngineConfig, ops: Ops | None = None) -> Engine:
    """`ops` takes the place of the config's device and dtype."""
    try:
        return _build(config, ops or _ops(config))
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"The GPU ran out of memory. {LIGHTER} If the model fits: lower "
            "--gpu-memory-utilization, --cache-memory or --cache-tokens."
        ) from None


def _build(config: EngineConfig, ops: Ops) -> Engine:
    folder, size = Path(config.model_folder), config.block_size
    spec = read_spec(folder)
    max_tokens, layers = _context_length(config, spec), _cached_layers(config, spec)
    checkpoint = _checkpoint(config, ops)
    max_rows = config.max_num_batched_tokens or ops.step_rows
    max_sequences = min(config.max_num_seqs, max_rows)  # so that each gets a row in each step
    layout = Layout(spec, ops, size, max_tokens)
    weights = Weights(spec, checkpoint, ops, max_tokens)
    decoder, head = Decoder(weights, Batch(layout, max_rows, max_sequences)), None
    if config.speculator not in SPECULATORS:
        # It takes each row of a step, and each token drawn.
        head = Head(Path(config.speculator), weights, max_rows + max_sequences, max_sequences, size)
        layers = layers.union(head.layers)
    # A trial on one page takes all the memory that steps need, so the pool can have the rest.
    if head:
        head.attach(1)
    decoder.attach(storage.Frames(layout, 1).tensor, layers)
    compile_kernels(decoder, layers)

    groups = _groups(layout, storage.hidden_token_bytes(spec, ops, sorted(layers)), head)
    shape = Geometry(size, groups, 0, lead_tokens=max_rows * (1 + ops.device.asynchronous))
    geometry = size_pool(config, shape, host.available_bytes(), ops.device.memory())
    blocks = geometry.total_blocks
    log.info("Cache: %d tokens in %.2f GiB", blocks * size, geometry.budget_bytes / GIB)
    if geometry.max_tokens < max_tokens:
        max_tokens = geometry.max_tokens
        log.warning("The cache's size limits a sequence to %d tokens", max_tokens)
    frames = storage.Frames(layout, geometry.total_frames)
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
        fingerprint=fingerprint(config, checkpoint, ops),
    )
    cache = PrefixCache(geometry, _reuse(config))
    scheduler = Scheduler(cache, max_sequences, max_rows)
    runner = Runner(decoder, cache, frames, hidden, Eagle(head, ops, hidden) if head else None)
    return Engine(
        scheduler, runner, _speculator(config, scheduler, runner, Costs(row_seconds)), info
    )


def _groups(layout: Layout, hidden_token_bytes: int, head: Head | None) -> tuple[Group, ...]:
    groups: list[Group] = []
    for name, window, frames in layout.attention:
        page = name, frames * layout.frame_bytes, frames
        groups.append(WindowGroup(*page, window) if window else TokenGroup(*page))
    if frames := layout.state_frames:
        groups.append(StateGroup("recurrent", frames * layout.frame_bytes, frames))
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


def _ops(config: EngineConfig) -> Ops:
    """A device's libraries load only if it is used."""
    dtype = getattr(torch, config.dtype)
    if config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available()):
        from kvlens.model.ops.cuda.card import CudaCard

        card = CudaCard()
        log.info("Running on %s", card.name)
        from kvlens.model.ops.cuda.ops import CudaOps

        return CudaOps(dtype, card)
    from kvlens.model.ops.cpu.ops import CpuOps

    return CpuOps(dtype, config.threads or host.usable_cores())


def compile_kernels(decoder: Decoder, layers: frozenset[int]) -> None:
    """Run every op, so that no request waits for a compiler."""
    ops, final = decoder.ops, _lone_row(decoder, layers | {0})
    draw = Draw(0.0, 0, 1.0, 0.0, 0, 0, 0, NO_EDITS)
    for rows in {1, *ops.batch_sizes(ops.logit_rows)}:
        logits = decoder.logits(final.expand(rows, -1))[:1]
    ops.score(logits, ops.sample(logits, [draw]).clamp(min=0))


def _checkpoint(config: EngineConfig, ops: Ops) -> Checkpoint:
    if config.load_format == "dummy":
        return DummyCheckpoint(ops.device.place)
    return SafetensorsCheckpoint(Path(config.model_folder))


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
