"""The pool's size, from flags and free memory."""

import pytest
import torch

from kvlens.cache.geometry import Geometry
from kvlens.cache.groups import TokenGroup
from kvlens.engine.config import EngineConfig
from kvlens.engine.sizing import size_pool
from kvlens.errors import ConfigError
from kvlens.model.device import Memory
from support.checkpoints import tiny
from support.engines import new_engine

GPU = Memory(free_bytes=60_000, total_bytes=80_000)


def blocks(gpu, host_bytes=100_000, **flags):
    shape = Geometry(16, (TokenGroup("kv", 100, 1), TokenGroup("hidden", 25)), 0)
    return size_pool(EngineConfig("", **flags), shape, host_bytes, gpu).total_blocks


@pytest.mark.parametrize(
    ("gpu", "flags", "count"),
    [
        (None, {}, 320),
        (None, {"cache_memory": 1000}, 8),
        (None, {"cache_tokens": 33}, 3),
        (GPU, {}, 520),
        (GPU, {"gpu_memory_utilization": 0.5}, 200),
        (GPU, {"cache_memory": 1000}, 10),
        (GPU, {"cache_tokens": 33}, 3),
        (GPU, {"hidden_cache_memory": 2500}, 100),
        (GPU, {"host_bytes": 10_000}, 160),
    ],
)
def test_blocks(gpu, flags, count):
    assert blocks(gpu, **flags) == count


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpu_memory_utilization": 0.2}, "--gpu-memory-utilization 0.2 keeps.*--max-model-len"),
        ({"cache_memory": 70_000}, "free GPU memory.*Lower --cache-memory"),
        ({"cache_memory": 0}, "Raise --cache-memory"),
        ({"hidden_cache_memory": 24}, "--hidden-cache-memory must be"),
        ({"hidden_cache_memory": 200_000}, "--hidden-cache-memory must be"),
    ],
)
def test_what_cannot_fit_names_its_flags(flags, message):
    with pytest.raises(ConfigError, match=message):
        blocks(GPU, **flags)


def test_asking_for_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"finds no NVIDIA GPU.*--device cpu"):
        new_engine(tiny("llama"), "cuda")
