"""Puts a model on its device."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from kvlens.engine.config import EngineConfig
from kvlens.engine.sizing import Room
from kvlens.model import host
from kvlens.model.batch import Batch
from kvlens.model.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from kvlens.model.decoder import Decoder, Weights
from kvlens.model.eagle import Target
from kvlens.model.layout import Layout
from kvlens.model.loader import Loader
from kvlens.model.ops.interface import Ops
from kvlens.model.spec import ModelSpec
from kvlens.model.storage import Frames

log = logging.getLogger(__name__)


class Model(NamedTuple):
    """What an engine is built on, whether one process runs it or several."""

    checkpoint: Checkpoint
    decoder: Decoder
    target: Target
    new_frames: Callable[[int], Frames]
    room: Callable[[], Room]


def load_whole(config: EngineConfig, spec: ModelSpec, ops: Ops) -> Model:
    checkpoint, batch = open_checkpoint(config, ops), new_batch(config, spec, ops)
    weights = Weights(spec, checkpoint, ops, batch.max_tokens, loader(config))
    return Model(
        checkpoint,
        Decoder(weights, batch),
        weights,
        partial(Frames, batch.layout),
        lambda: Room(host.available_bytes(), ops.device.memory()),
    )


def new_ops(config: EngineConfig, local_rank: int | None = None, host_ranks: int = 1) -> Ops:
    """A device's libraries load only if it is used."""
    dtype = getattr(torch, config.dtype)
    if config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available()):
        from kvlens.model.ops.cuda.card import CudaCard

        card = CudaCard(local_rank)
        log.info("Running on %s", card.name)
        from kvlens.model.ops.cuda.ops import CudaOps

        return CudaOps(dtype, card)
    from kvlens.model.ops.cpu.ops import CpuOps

    return CpuOps(dtype, config.threads or max(host.usable_cores() // host_ranks, 1))


def open_checkpoint(config: EngineConfig, ops: Ops) -> Checkpoint:
    if config.load_format == "dummy":
        return DummyCheckpoint(ops.device.place)
    return SafetensorsCheckpoint(Path(config.model_folder))


def loader(
    config: EngineConfig, kind: type[Loader] = Loader
) -> Callable[[Checkpoint, Ops, int], Loader]:
    return partial(kind, quantized=config.quantization == "int8")


def step_rows(config: EngineConfig, ops: Ops) -> int:
    return config.max_num_batched_tokens or ops.step_rows


def new_batch(config: EngineConfig, spec: ModelSpec, ops: Ops) -> Batch:
    layout = Layout(spec, ops, config.block_size, config.max_model_len or spec.max_tokens)
    rows = step_rows(config, ops)
    return Batch(layout, rows, min(config.max_num_seqs, rows))  # each gets a row in each step
