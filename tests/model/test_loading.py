"""Checkpoints as they come, and those that must be refused."""

import json
import shutil

import pytest
import torch

from kvlens.errors import ConfigError
from kvlens.model import host
from support.checkpoints import random_model, tiny
from support.engines import full, new_engine, outputs, run, tokens


def answer(folder, **settings):
    return outputs(run(new_engine(folder, **settings), full(tokens(40, 1))))


def edited(tmp_path, name, **fields):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sharded_weights_give_the_same_bits(tmp_path, dtype):
    random_model("qwen2").to(dtype).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert answer(tmp_path) == answer(tiny("qwen2"))


def test_dummy_weights_need_no_file_and_are_the_same_each_time(tmp_path):
    shutil.copy(tiny("qwen3") / "config.json", tmp_path)
    first = answer(tmp_path, load_format="dummy")
    assert first == answer(tmp_path, load_format="dummy") != answer(tiny("qwen3"))
    with pytest.raises(ConfigError, match="Cannot read safetensors weights"):
        new_engine(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "BertModel. Known: Llama.*GPT2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Unknown architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "(?s)refuses.*config.json.*hidden_size"),
        ({"hidden_act": "mish"}, "activation mish"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type dynamic"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \(160, 96\)"),
        ({"num_hidden_layers": 4}, "no weight layers.3"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, fields, message):
    with pytest.raises(ConfigError, match=message):
        new_engine(edited(tmp_path, "llama", **fields))


def test_a_truncated_file_is_named(tmp_path):
    weights = edited(tmp_path, "llama") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        new_engine(weights.parent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_layers": (9,)}, "--hidden-layers has 9"),
        ({"cache_tokens": None, "cache_memory": 10}, "Raise --cache-memory"),
        ({"cache_tokens": 10**13}, "Lower --cache-memory or --cache-tokens"),
    ],
)
def test_a_setting_that_cannot_work_names_its_flag(settings, message):
    with pytest.raises(ConfigError, match=message):
        new_engine(tiny("llama"), **settings)


def test_the_fingerprint_changes_only_when_bits_can():
    def fingerprint(name="llama", **settings):
        return new_engine(tiny(name), **settings).info.fingerprint

    assert fingerprint() == fingerprint(block_size=64, partial_reuse=False, threads=1)
    others = fingerprint("yarn"), fingerprint(dtype="float32"), fingerprint(load_format="dummy")
    assert len({fingerprint(), *others}) == 4


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": str(2**30), "cpu.max": "150000 100000"},
        {
            "memory/memory.limit_in_bytes": str(2**30),
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.available_bytes(tmp_path) < 2**30
    assert host.usable_cores(tmp_path) == 1
