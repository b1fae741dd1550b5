"""Checkpoints as they come, and those that must be refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvlens.errors import ConfigError
from kvlens.model import host, mxfp4
from kvlens.model.architectures import read_spec
from kvlens.model.checkpoint import DummyCheckpoint
from support.checkpoints import HYBRID, TINY, edited, random_model, tiny
from support.decoders import Bare
from support.devices import shared_ops
from support.engines import full, new_engine, outputs, run, tokens


def answer(folder, **settings):
    return outputs(run(new_engine(folder, **settings), full(tokens(40, 1))))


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
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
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


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("mistral-window", {"sliding_window": 0}),
        ("qwen2-window", {"layer_types": ["chunked_attention"] * 3}),
        ("gpt-oss", {"quantization_config": {"quant_method": "bitsandbytes"}}),
        ("gpt-oss", {"num_experts_per_tok": 7}),
        ("granite", {"hidden_act": "gelu"}),
        ("granite", {"mamba_n_groups": 4}),
        ("granite", {"layer_types": ["mamba"] * 3}),
        ("deepseek", {"norm_topk_prob": True}),
        ("deepseek", {"scoring_func": "sigmoid"}),
        ("deepseek", {"moe_layer_freq": 2}),
        ("deepseek", {"topk_method": "noaux_tc"}),
        ("deepseek", {"n_group": 3}),
        ("deepseek", {"n_group": None}),
        ("deepseek", {"topk_group": 5}),
        ("deepseek", {"num_experts_per_tok": 5}),
        ("deepseek", {"num_experts_per_tok": None}),
        ("deepseek", {"num_key_value_heads": 2}),
        ("deepseek", {"qk_rope_head_dim": 0}),
    ],
    ids=str,
)
def test_an_architectures_refused_option_is_named(tmp_path, name, fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        read_spec(edited(tmp_path, name, **fields))


def test_a_config_in_the_form_that_gemma_ships(tmp_path):
    """It names little, and leaves the pattern of windows and both rotary bases to defaults."""
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text}))
    spec = read_spec(tmp_path)
    mixers = [layer.mixer for layer in spec.layers]
    assert [mixer.window for mixer in mixers] == (([1024] * 5 + [None]) * 6)[:34]
    assert mixers[0].rotary.frequencies[64] == pytest.approx(1e4**-0.5)
    assert mixers[5].rotary.frequencies[64] == pytest.approx(1e6**-0.5 / 8)
    assert (spec.head, spec.max_tokens) == (None, 131072)


def test_a_config_in_the_form_that_deepseek_ships(tmp_path):
    """V2's. It points to code of its own, which is never run, and has the older form of YaRN."""
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    config = {
        "architectures": ["DeepseekV2ForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV2Config"},
        "model_type": "deepseek_v2",
        "first_k_dense_replace": 1,
        "hidden_size": 5120,
        "max_position_embeddings": 163840,
        "moe_layer_freq": 1,
        "n_group": 8,
        "n_routed_experts": 160,
        "norm_topk_prob": False,
        "num_attention_heads": 128,
        "num_experts_per_tok": 6,
        "num_key_value_heads": 128,
        "rope_scaling": yarn | {"mscale": 0.707, "mscale_all_dim": 0.707},
        "rope_theta": 10000,
        "routed_scaling_factor": 16.0,
        "scoring_func": "softmax",
        "topk_group": 3,
        "topk_method": "group_limited_greedy",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(tmp_path)
    attention, experts = spec.layers[1].mixer, spec.layers[1].feed_forward
    assert attention.scale == pytest.approx(0.114721, rel=1e-5)
    assert (attention.head_dim, attention.rotary.amplitude, spec.max_tokens) == (576, 1, 163840)
    assert attention.rotary.frequencies[-1] == pytest.approx(1e4 ** (-31 / 32) / 40)
    assert (experts.groups, experts.chosen_groups, experts.down.scale) == (8, 3, 16)


def logits(folder, **settings):
    return Bare(folder, shared_ops("cpu", "bfloat16"), **settings).everything(tokens(130, 1))[-1]


@pytest.mark.parametrize("name", TINY | HYBRID)
def test_dummy_weights_give_finite_logits(name):
    assert logits(tiny(name), checkpoint=DummyCheckpoint(torch.device("cpu"))).isfinite().all()


def test_mxfp4_expands_as_in_transformers():
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 16, 16).repeat(250, 1, 1)
    scales = torch.arange(2, 252, dtype=torch.uint8)[:, None].repeat(1, 16)
    wanted = convert_moe_packed_tensors(blocks[None], scales[None])[0].T
    assert mxfp4.expand(blocks, scales, blocks.device).equal(wanted)


def test_an_mxfp4_checkpoint_gives_the_bits_of_its_expansion(tmp_path):
    quantized = edited(tmp_path / "small", "gpt-oss", quantization_config={"quant_method": "mxfp4"})
    expanded = edited(tmp_path / "large", "gpt-oss")
    small, large = (load_file(tiny("gpt-oss") / "model.safetensors") for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in small if name.endswith("_proj")]:
        experts, inputs, outputs = small.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 125, shape, generator=generator, dtype=torch.uint8)
        small |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        large[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(small, quantized / "model.safetensors")
    save_file(large, expanded / "model.safetensors")
    assert logits(quantized).equal(logits(expanded))
    assert not logits(quantized).equal(logits(tiny("gpt-oss")))


@pytest.mark.parametrize("hub_names", [True, False])
def test_the_text_part_of_a_gemma_that_reads_images(tmp_path, hub_names):
    text = random_model("gemma3")
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "image_size", "patch_size")
    vision = dict.fromkeys(sizes, 4) | {"num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=1
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=hub_names)
    assert logits(tmp_path).equal(logits(tiny("gemma3")))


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
    assert len({fingerprint(), fingerprint(quantization="int8"), *others}) == 5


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
