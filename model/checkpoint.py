"""Sources of weights: safetensors files, or random numbers of the right shapes."""

import json
import re
import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvlens.errors import ConfigError

PREFIX = re.compile(r"^((model|transformer|language_model)\.)+")


class Checkpoint(Protocol):
    identity: str  # differs between checkpoints whose weights may differ

    def read(self, name: str, *shape: int) -> Tensor:
        """The weight called `name`, less the base model's prefix, in the dtype it is stored in."""

    def has(self, name: str) -> bool:
        """Whether a weight that only some checkpoints have is there."""


class SafetensorsCheckpoint:
    def __init__(self, folder: Path) -> None:
        files = weight_files(folder)
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        self._places[PREFIX.sub("", key)] = path, key
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"Cannot read safetensors weights from {path}: {error}") from None
        self.identity = repr([_identify(path.resolve()) for path in files])

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._places:
            raise ConfigError(f"The checkpoint has no weight {name}.")
        path, key = self._places[name]
        # Opened for each weight, so that the mapping of a whole shard never stays resident.
        with safe_open(path, "pt") as file:
            weight: Tensor = file.get_tensor(key)
        if weight.shape != shape:
            raise ConfigError(f"{key} has shape {tuple(weight.shape)}; the config implies {shape}.")
        return weight

    def has(self, name: str) -> bool:
        return name in self._places


class DummyCheckpoint:
    """Random weights, the same on every start."""

    identity = "dummy"

    def __init__(self, place: torch.device) -> None:
        self._place = place  # a GPU makes in a second what takes a CPU a minute

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(name.encode()))
        center = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self._place)
        return weight.uniform_(center - 0.035, center + 0.035, generator=generator)

    def has(self, name: str) -> bool:
        return False


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = {"model.safetensors"}
    if index.exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names)]


def _identify(path: Path) -> tuple[object, ...]:
    """The Hugging Face cache names a file by its content's hash. Others go by size and time."""
    if path.parent.name == "blobs":
        return (path.name,)
    return path.name, path.stat().st_size, path.stat().st_mtime_ns
