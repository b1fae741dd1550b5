"""How large the pool is: from the flags, or from the memory that is free once the model has run."""

import logging
from dataclasses import replace
from typing import NamedTuple

from kvlens.cache.geometry import WINDOWS_PER_INTERVAL, Geometry
from kvlens.cache.groups import StateGroup, WindowGroup
from kvlens.engine.config import EngineConfig
from kvlens.errors import ConfigError
from kvlens.model.device import Memory

log = logging.getLogger(__name__)

HOST_SHARE = 0.4  # of the host's free memory, by default
SPARE_STATES = 8  # with --cache-tokens: for running sequences, and the ends of prompts and replies
GIB = 1 << 30
SMALLER = "Lower --cache-memory or --cache-tokens."
LIGHTER = (
    "Lower --max-num-batched-tokens, --max-num-seqs or --max-model-len, "
    "free the GPU of other programs, or serve a smaller model."
)
NO_GPU_MEMORY = (
    f"The GPU ran out of memory. {LIGHTER} If the model fits: lower "
    "--gpu-memory-utilization, --cache-memory or --cache-tokens."
)


class Room(NamedTuple):
    """What is free for the pool."""

    host_bytes: int
    gpu: Memory | None
    ranks: int = 1  # whose frames go in that one memory


def size_pool(
    config: EngineConfig, shape: Geometry, host_bytes: int, gpu: Memory | None
) -> Geometry:
    """`shape` with its blocks and frames. `host_bytes` are free.

    With a GPU, hidden states are on the host and all other groups are on the GPU.
    """
    hidden_bytes = next(group.page_bytes for group in shape.groups if group.name == "hidden")
    elsewhere = hidden_bytes if gpu else 0
    budget = config.cache_memory
    if budget is None:
        budget = _gpu_bytes(config, gpu) if gpu else int(host_bytes * HOST_SHARE)
    if config.cache_tokens:
        pool = _for_tokens(shape, config.cache_tokens)
    else:
        pool = _for_bytes(shape, budget, elsewhere)
    needed = pool.budget_bytes - pool.total_blocks * elsewhere
    free, where = (gpu.free_bytes, "GPU memory") if gpu else (host_bytes, "memory")
    if needed > free:
        raise ConfigError(
            f"The cache needs {_gib(needed)}; free {where} is {_gib(free)}. {SMALLER}"
        )
    if not pool.max_tokens:
        remedy = "Raise --cache-memory." if config.cache_memory is not None else LIGHTER
        raise ConfigError(f"A cache of {budget} bytes cannot hold one sequence. {remedy}")
    if gpu:
        blocks = _blocks_beside_host(config, hidden_bytes, host_bytes, pool.total_blocks)
        frames = pool.total_frames if shape.checkpointed_groups else blocks * shape.block_frames
        pool = replace(pool, total_blocks=blocks, total_frames=frames)
    return pool


def _for_tokens(shape: Geometry, tokens: int) -> Geometry:
    """Room for these tokens in every attention group, and for the states that go with them."""
    blocks = shape.blocks_for(tokens)
    frames = blocks * shape.block_frames
    for group in shape.checkpointed_groups:
        states = SPARE_STATES + tokens // shape.interval_tokens
        frames += group.frames * (states if isinstance(group, StateGroup) else blocks + 1)
    return replace(shape, total_blocks=blocks, total_frames=frames)


def _for_bytes(shape: Geometry, budget: int, elsewhere: int) -> Geometry:
    """As many blocks as can fill the frames. `elsewhere` bytes of each are outside the budget."""
    windows = sum(group.frames for group in shape.groups if isinstance(group, WindowGroup))
    frames = shape.block_frames or windows / WINDOWS_PER_INTERVAL  # that a block comes with
    own_bytes = shape.bytes_of(1, 0) - elsewhere
    blocks = int(budget // (own_bytes + frames * shape.frame_bytes))
    return replace(shape, total_blocks=blocks, total_frames=int(blocks * frames))


def _gpu_bytes(config: EngineConfig, gpu: Memory) -> int:
    spare = int(gpu.total_bytes * (1 - config.gpu_memory_utilization))
    if gpu.free_bytes <= spare and not config.cache_tokens:
        raise ConfigError(
            f"With the model loaded, {_gib(gpu.free_bytes)} of the GPU is free, and "
            f"--gpu-memory-utilization {config.gpu_memory_utilization} keeps {_gib(spare)} spare, "
            f"which leaves no cache. Raise it. Or else: {LIGHTER}"
        )
    return gpu.free_bytes - spare


def _blocks_beside_host(config: EngineConfig, page_bytes: int, free: int, blocks: int) -> int:
    """As many of `blocks` as have room on the host for their hidden states."""
    budget = config.hidden_cache_memory
    if budget is None:
        budget = int(free * HOST_SHARE)
    if not page_bytes <= budget <= free:
        raise ConfigError(
            f"--hidden-cache-memory must be from {page_bytes} bytes, for one block, "
            f"to the {_gib(free)} that is free."
        )
    if (needed := blocks * page_bytes) > budget:
        log.warning(
            "Hidden states limit the cache; --hidden-cache-memory %s would not", _gib(needed)
        )
    return min(blocks, budget // page_bytes)


def _gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"
