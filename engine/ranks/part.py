"""What all ranks do alike at start: load their parts of a model, and measure what is left."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvlens.engine.config import EngineConfig
from kvlens.engine.identity import code_identity, model_identity
from kvlens.engine.loading import loader, new_batch, open_checkpoint, step_rows
from kvlens.engine.ranks.world import World
from kvlens.engine.sizing import Room
from kvlens.errors import ConfigError
from kvlens.model import host
from kvlens.model.architectures import read_spec
from kvlens.model.batch import Batch
from kvlens.model.checkpoint import Checkpoint
from kvlens.model.decoder import Weights
from kvlens.model.ops.interface import Ops
from kvlens.model.parallel.group import Group
from kvlens.model.parallel.loading import CutCheckpoint, ShardLoader
from kvlens.model.parallel.ops import ShardOps
from kvlens.model.parallel.shard import Sharder
from kvlens.model.spec import ModelSpec

NewOps = Callable[[EngineConfig, int, int], Ops]  # as `loading.new_ops`


class Part(NamedTuple):
    checkpoint: Checkpoint  # the whole model's
    ops: Ops  # the device's own
    group: Group
    weights: Weights
    batch: Batch


def shard(config: EngineConfig, spec: ModelSpec, rank: int) -> Sharder:
    """It refuses a layout that cannot work."""
    ranks, context_ranks = config.tensor_parallel_size, config.decode_context_parallel_size
    for flag, size in (("--tensor-parallel-size", ranks), ("--block-size", config.block_size)):
        if size % context_ranks:
            raise ConfigError(
                f"--decode-context-parallel-size {context_ranks} must divide {flag}, "
                f"which is {size}."
            )
    return Sharder(spec, rank, ranks, context_ranks)


def require_same_code(world: World) -> None:
    """Before any call, which another version might not understand."""
    _require_same(world, code_identity(), "version of kvlens, torch or transformers")


def load_part(
    world: World, config: EngineConfig, new_ops: NewOps, find_model: Callable[[], Path]
) -> Part:
    weights_identity = None
    with world.all_or_none():
        ops, folder = new_ops(config, world.local_rank, world.host_ranks), find_model()
        config = replace(config, model_folder=str(folder))
        spec, checkpoint = read_spec(folder), open_checkpoint(config, ops)
        if world.several_nodes and world.local_rank == 0:  # a node's ranks read the same files
            weights_identity = model_identity(folder, config.load_format == "dummy")
    _require_same(world, ops.identity.encode(), "kind of device, instruction set or compiler")
    _require_same(world, weights_identity, "config.json or other weights")
    sizes = world.size, config.decode_context_parallel_size
    group, context = (world.groups(ops.device.place, size) for size in sizes)
    with world.all_or_none():
        own = shard(config, spec, world.rank)
        own_ops = ShardOps(ops, group, context, step_rows(config, ops))
        batch, cut = new_batch(config, own.spec, own_ops), CutCheckpoint(checkpoint, own.cuts)
        weights = Weights(own.spec, cut, own_ops, batch.max_tokens, loader(config, ShardLoader))
    return Part(checkpoint, ops, group, weights, batch)


def measure_room(world: World, ops: Ops) -> Room:
    """The least that any rank has. Under GPUs, only rank 0 keeps anything on its host."""
    gpu = ops.device.memory()
    own = Room(host.available_bytes(ranks=world.host_ranks), gpu, 1 if gpu else world.host_ranks)
    rooms = world.share(own, Room)
    if gpus := [room.gpu for room in rooms if room.gpu]:
        return rooms[0]._replace(gpu=min(gpus))
    return Room(min(room.host_bytes for room in rooms), None, max(room.ranks for room in rooms))


def _require_same(world: World, own: bytes | None, what: str) -> None:
    first, *others = world.share(own, bytes | None)
    for rank, theirs in enumerate(others, 1):
        if theirs not in (first, None):
            raise ConfigError(f"Rank {rank} has another {what} than rank 0. All must be alike.")
