"""Tiny random checkpoints, written by transformers, and real ones from the Hub."""

import json
import shutil
import tempfile
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
VOCAB_SIZE, MAX_TOKENS, LAYERS = 331, 1024, 3

_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0}
_STRETCHED = {"rope_theta": 1e4, "original_max_position_embeddings": 256}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
_FULL, _WINDOWED = "full_attention", "sliding_attention"
_GRANITE = _SHAPE | {
    "shared_intermediate_size": 80,
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_DEEPSEEK = _SHAPE | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 80,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}
_EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}  # two threads share these
_GROUPS = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}

# name: (model_type, config)
TINY = {
    "llama": ("llama", _SHAPE | {"tie_word_embeddings": True}),
    "llama3": ("llama", _SHAPE | {"rope_parameters": _LLAMA3 | _STRETCHED}),
    "yarn": ("llama", _SHAPE | {"rope_parameters": _YARN | _STRETCHED}),
    "mistral": ("mistral", _SHAPE | {"sliding_window": None, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", _SHAPE),
    "qwen3": ("qwen3", _SHAPE | {"head_dim": 80}),
    "qwen3-moe": ("qwen3_moe", _SHAPE | _QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_head": 2, "scale_attn_by_inverse_layer_idx": True}),
    "deepseek": (
        "deepseek_v2",
        _DEEPSEEK
        | _GROUPS
        | {
            "q_lora_rank": 40,
            "routed_scaling_factor": 2.5,
            "rope_parameters": _YARN | _STRETCHED | {"mscale": 1.0, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek-lite": ("deepseek_v2", _DEEPSEEK | _EIGHT_HEADS | {"q_lora_rank": None}),
    # No size is a multiple of a vector's, and every product has a bias.
    "odd": (
        "llama",
        {
            "hidden_size": 75,
            "intermediate_size": 77,
            "num_attention_heads": 5,
            "num_key_value_heads": 5,
            "head_dim": 10,
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu",
        },
    ),
}
# The same, for models whose cache has windows or recurrent states.
HYBRID = {
    "mistral-window": ("mistral", _SHAPE | {"sliding_window": 40}),
    "qwen2-window": (
        "qwen2",
        _SHAPE | {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1},
    ),
    "gemma3": (
        "gemma3_text",
        _SHAPE
        | {
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "sliding_window": 100,
            "layer_types": [_WINDOWED, _FULL, _WINDOWED],
            "rope_parameters": {
                _WINDOWED: {"rope_type": "default", "rope_theta": 1e3},
                _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
            },
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        _SHAPE
        | _EXPERTS
        | {
            "head_dim": 16,
            "sliding_window": 24,
            "rope_parameters": _YARN | _STRETCHED | {"truncate": False},
        },
    ),
    "granite": (
        "granitemoehybrid",
        _GRANITE
        | _EXPERTS
        | {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"},
    ),
    "granite-dense": (
        "granitemoehybrid",
        _GRANITE
        | {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "layer_types": ["attention", "mamba", "attention"],
            "position_embedding_type": "rope",
            "mamba_n_heads": 8,
            "mamba_proj_bias": True,
            "mamba_conv_bias": False,
        },
    ),
}
_home = tempfile.TemporaryDirectory(prefix="kvlens-tests-")


def random_model(name, **overrides):
    """Its weights are bfloat16 values, and big enough that attention depends on the context."""
    kind, fields = (TINY | HYBRID)[name]
    common = {
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": MAX_TOKENS,
        "num_hidden_layers": LAYERS,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = AutoConfig.for_model(kind, **deepcopy(common | fields | overrides))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = _scaled(key, noise, config).bfloat16().float()
    return model


def _scaled(key, noise, config):
    if key.endswith("A_log"):  # heads that remember from a token to hundreds of them
        return torch.linspace(-5, 1, len(noise))
    if key.endswith("sinks"):
        return noise + 3
    if key.endswith("conv1d.weight"):
        return noise * 0.5
    if key.endswith("gate_up_proj") and config.model_type == "gpt_oss":
        return noise * 4 / config.hidden_size**0.5  # past the gate's limit, now and then
    if noise.dim() > 1:
        return noise * 1.2 / config.hidden_size**0.5
    return noise * 0.3 + (key.endswith("weight") and "gemma" not in config.model_type)


@cache
def tiny(name):
    folder = Path(_home.name, name)
    random_model(name).save_pretrained(folder)
    return folder


def edited(tmp_path, name, **fields):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def byte_tokenizer():
    """A byte's token id is its value, so tests can spell prompts and replies."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE({c: byte for byte, c in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return tokenizer


@cache
def real(name):
    from kvlens.app.hub import model_folder

    return model_folder(name, with_weights=True)
