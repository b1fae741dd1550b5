"""Rank 0. It alone schedules, caches, samples and drafts, and the others mirror its decoder."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvlens.engine import loading
from kvlens.engine.config import EngineConfig
from kvlens.engine.ranks import calls, meeting, torchrun
from kvlens.engine.ranks.part import Part, load_part, measure_room, require_same_code, shard
from kvlens.engine.ranks.world import World
from kvlens.engine.sizing import Room
from kvlens.model.batch import Chunk
from kvlens.model.decoder import Decoder
from kvlens.model.ops.interface import Ops
from kvlens.model.parallel.group import by_rank
from kvlens.model.parallel.loading import WholeEnds
from kvlens.model.spec import ModelSpec
from kvlens.model.storage import Frames

log = logging.getLogger(__name__)

# What the others are told of the config. The rest may hold a password.
TOLD = (
    "model_folder",
    "device",
    "dtype",
    "quantization",
    "load_format",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "tensor_parallel_size",
    "decode_context_parallel_size",
    "threads",
)


class Followers:
    def __init__(self, world: World) -> None:
        self._world = world
        self._unsent: list[calls.Call] = []

    def later(self, call: calls.Call) -> None:
        """For a call with no collective in it, which can wait for the next message."""
        self._unsent.append(call)

    def now(self, call: calls.Call) -> None:
        with self._world.lifelines.in_step():
            self._world.announce(calls.encode([*self._unsent, call]))
        self._unsent = []

    @contextmanager
    def doing(self, call: calls.Call) -> Iterator[None]:
        self.now(call)
        with self._world.lifelines.in_step():
            yield


class LeadDecoder(Decoder):
    def __init__(self, part: Part, followers: Followers) -> None:
        super().__init__(part.weights, part.batch)
        self._group, self._followers = part.group, followers

    def attach(self, frames: Tensor, taps: frozenset[int]) -> None:
        with self._followers.doing(calls.Attach(taps)):
            super().attach(frames, taps)

    def forward(
        self, chunks: Sequence[Chunk], taps: frozenset[int], drawn: Tensor | None = None
    ) -> dict[int, Tensor]:
        count = 0 if drawn is None else len(drawn)
        with self._followers.doing(calls.Forward(list(chunks), taps, count)):
            if drawn is not None:
                self._group.broadcast(drawn)
            return super().forward(chunks, taps, drawn)

    def logits(self, hidden: Tensor) -> Tensor:
        # They may come from the cache, so the others need not have them.
        hidden = hidden.to(self.ops.device.place, self.ops.dtype).contiguous()
        with self._followers.doing(calls.Logits(len(hidden))):
            return super().logits(self._group.broadcast(hidden))


class LeadFrames(Frames):
    """A frame is every rank's, side by side."""

    def __init__(self, part: Part, followers: Followers, count: int) -> None:
        super().__init__(part.batch.layout, count)
        self._group, self._followers = part.group, followers
        self.stored_bytes *= part.group.size
        followers.later(calls.NewFrames(count))

    def copy(self, source: NDArray[np.int32], target: NDArray[np.int32]) -> None:
        super().copy(source, target)
        self._followers.later(calls.Copy(source.copy(), target.copy()))

    def fill(self, frames: slice, value: float) -> None:
        super().fill(frames, value)
        self._followers.later(calls.Fill(frames.start, frames.stop, value))

    def take(self, frames: NDArray[np.int32]) -> Tensor:
        own = super().take(frames)
        with self._followers.doing(calls.Take(frames)):
            parts = self._group.gather(own)
        assert parts is not None
        return parts.transpose(0, 1).flatten(1)

    def put(self, frames: NDArray[np.int32], data: Tensor) -> None:
        parts = by_rank(data, self._group.size)
        with self._followers.doing(calls.Put(frames)):
            super().put(frames, self._group.scatter(parts, parts.new_empty(parts.shape[1:])))


def load_parts(
    config: EngineConfig, spec: ModelSpec, ops: Ops | None, world: World | None
) -> loading.Model:
    shard(config, spec, 0)  # so that a bad layout starts no process
    world = world or _new_world(config.tensor_parallel_size)
    followers = Followers(world)
    followers.now(calls.Load(EngineConfig(**{name: getattr(config, name) for name in TOLD})))
    new_ops = (lambda *_: ops) if ops else loading.new_ops
    part = load_part(world, config, new_ops, lambda: Path(config.model_folder))
    layout = part.batch.layout
    token_bytes = len(layout.places) * part.ops.kv_token_bytes(layout.heads)
    token_bytes //= config.decode_context_parallel_size
    log.info("%d ranks, each with %d bytes of KV for a token", world.size, token_bytes)

    def room() -> Room:
        with followers.doing(calls.MeasureRoom()):
            return measure_room(world, part.ops)

    whole = loading.loader(config)(part.checkpoint, part.ops, layout.max_tokens)
    return loading.Model(
        part.checkpoint,
        LeadDecoder(part, followers),
        WholeEnds(spec, whole, layout.max_tokens),
        partial(LeadFrames, part, followers),
        room,
    )


def _new_world(size: int) -> World:
    launch = torchrun.launched()
    world = meeting.join_torchrun(launch) if launch else meeting.spawn(size)
    if world.several_nodes:
        require_same_code(world)
    return world
