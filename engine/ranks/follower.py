"""A rank other than 0. It does as it is told, until rank 0 is gone."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, assert_never

import torch
from torch import Tensor

from kvlens.engine import loading
from kvlens.engine.config import EngineConfig
from kvlens.engine.ranks import calls
from kvlens.engine.ranks.part import NewOps, load_part, measure_room, require_same_code
from kvlens.engine.ranks.world import World
from kvlens.model.decoder import Decoder
from kvlens.model.storage import Frames


class Follower:
    def __init__(
        self,
        world: World,
        find_model: Callable[[EngineConfig], Path] = lambda config: Path(config.model_folder),
        new_ops: NewOps = loading.new_ops,
    ) -> None:
        self._world, self._find_model, self._new_ops = world, find_model, new_ops

    def run(self) -> NoReturn:
        """A `ConfigError` from this is one that every rank has raised."""
        world = self._world
        torch.set_num_threads(1)
        if world.several_nodes:
            require_same_code(world)
        while True:
            with world.lifelines.in_step():
                told = calls.decode(world.listen())
            for call in told:
                if isinstance(call, calls.Load):
                    self._load(call.config)
                else:
                    with world.lifelines.in_step():
                        self._mirror(call)

    def _load(self, config: EngineConfig) -> None:
        self._part = load_part(
            self._world, config, self._new_ops, partial(self._find_model, config)
        )
        self._decoder = Decoder(self._part.weights, self._part.batch)

    def _mirror(self, call: calls.Mirrored) -> None:
        decoder, group = self._decoder, self._part.group
        match call:
            case calls.Forward(chunks, taps, count):
                drawn = group.broadcast(self._empty(torch.int64, count)) if count else None
                decoder.forward(chunks, taps, drawn)
            case calls.Logits(rows):
                hidden = self._empty(decoder.ops.dtype, rows, decoder.spec.width)
                decoder.logits(group.broadcast(hidden))
            case calls.Copy(source, target):
                self._frames.copy(source, target)
            case calls.Take(frames):
                group.gather(self._frames.take(frames))
            case calls.Put(frames):
                data = self._empty(torch.uint8, len(frames), self._frames.stored_bytes)
                self._frames.put(frames, group.scatter(None, data))
            case calls.Fill(start, stop, value):
                self._frames.fill(slice(start, stop), value)
            case calls.NewFrames(count):
                self._frames: Frames = Frames(decoder.batch.layout, count)
            case calls.Attach(taps):
                decoder.attach(self._frames.tensor, taps)
            case calls.MeasureRoom():
                measure_room(self._world, decoder.ops)
            case _:
                assert_never(call)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._decoder.ops.device.place)
