"""What the tiers need of the model's side: frames as bytes, and an identity for them."""

import os
import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvlens.engine import build, identity
from kvlens.engine.config import EngineConfig
from kvlens.errors import ConfigError
from kvlens.model.architectures import read_spec
from kvlens.model.checkpoint import SafetensorsCheckpoint
from kvlens.model.layout import Layout
from kvlens.model.storage import Frames
from support.checkpoints import edited, tiny
from support.devices import OP_DEVICES, shared_ops
from support.engines import new_engine


@pytest.mark.parametrize("device", ["lagging", *OP_DEVICES])
def test_frames_come_back_as_they_were_read(device):
    ops = shared_ops(device, "bfloat16")
    frames = Frames(Layout(read_spec(tiny("odd")), ops, 16, 64), 6)
    before = frames.tensor.normal_().clone()
    data = frames.read(np.array([4, 1], np.int32))
    frames.fill(slice(None), 0.0)
    ops.device.fence()()
    assert (data.shape, data.dtype) == ((2, frames.stored_bytes), torch.uint8)
    frames.write(np.array([0, 5], np.int32), data)
    assert frames.tensor[:, :, [0, 5]].equal(before[:, :, [4, 1]])
    assert not frames.tensor[:, :, 1:5].any()


def test_the_stored_identity_goes_by_content(tmp_path):
    def stored(dtype="bfloat16", **changes):
        return identity.stored_identity(replace(config, **changes), shared_ops("cpu", dtype))

    config = EngineConfig(
        str(shutil.copytree(tiny("llama"), tmp_path / "copy", copy_function=shutil.copy))
    )
    first = stored()
    assert first == stored(model_folder=str(tiny("llama")), speculator="off", threads=1)
    others = [stored("float32"), stored(load_format="dummy"), stored(speculator=str(tiny("qwen2")))]
    others += [stored(tensor_parallel_size=2, decode_context_parallel_size=n) for n in (1, 2)]
    weights = tmp_path / "copy/model.safetensors"
    data, before = weights.read_bytes(), weights.stat()
    weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({first, *others, stored()}) == 7


def test_grammars_change_the_fingerprint_but_not_what_is_stored(tmp_path, monkeypatch):
    def both():
        checkpoint = SafetensorsCheckpoint(tiny("llama"))
        return identity.fingerprint(config, checkpoint, ops), identity.stored_identity(config, ops)

    config, ops = EngineConfig(str(tiny("llama"))), shared_ops("cpu", "bfloat16")
    monkeypatch.setattr(identity, "PACKAGE", tmp_path)
    seen = [both()]
    (tmp_path / "app/structured").mkdir(parents=True)
    (tmp_path / "app/structured/forms.py").write_text("changed = True")
    seen.append(both())
    monkeypatch.setattr(metadata, "distributions", lambda name: [SimpleNamespace(version="0")])
    assert [len(set(column)) for column in zip(*seen, both(), strict=True)] == [3, 1]


def test_weights_that_are_replaced_while_they_load_are_refused(tmp_path, monkeypatch):
    def swap(*_):
        Path(shutil.copy(tiny("yarn") / "model.safetensors", tmp_path)).replace(weights)

    weights = edited(tmp_path, "llama") / "model.safetensors"
    monkeypatch.setattr(build, "compile_kernels", swap)
    with pytest.raises(ConfigError, match="changed while it was loading"):
        new_engine(weights.parent, host_cache_memory=1 << 20)
