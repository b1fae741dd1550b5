"""Each architecture, as a mapping from its transformers config to a `ModelSpec`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvlens.errors import ConfigError
from kvlens.model.spec import (
    Activation,
    AttentionSpec,
    DenseSpec,
    LayerSpec,
    LinearSpec,
    ModelSpec,
    NormSpec,
    RotarySpec,
)

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}
# The others (dynamic, longrope) depend on the length so far, so no cached key could be exact.
ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the checkpoint in `folder`. What changes the maths is honoured or refused."""
    fields, _ = PreTrainedConfig.get_config_dict(folder)
    names = fields.get("architectures") or []
    kind = fields.get("model_type")
    if kind not in ARCHITECTURES or (names and ARCHITECTURES[kind][0] not in names):
        known = ", ".join(name for name, _ in ARCHITECTURES.values())
        raise ConfigError(f"Unknown architecture {', '.join(names) or kind}. Known: {known}.")
    for option in ("quantization_config", "add_cross_attention"):
        if fields.get(option):
            raise ConfigError(f"config.json sets {option}, which is not supported.")
    if fields.get("is_causal") is False:
        raise ConfigError("config.json sets is_causal to false, which no prefix cache can serve.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise errors of several kinds
        raise ConfigError(f"transformers refuses {folder / 'config.json'}: {error}") from None
    return ARCHITECTURES[kind][1](config)


def llama(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return _llama_family(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: Any) -> ModelSpec:
    return _within_window(_llama_family(config), config)


def qwen2(config: Any) -> ModelSpec:
    return _within_window(_llama_family(config, qkv_bias=True), config)


def qwen3(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return _within_window(_llama_family(config, qkv_bias=bias, out_bias=bias, qk_norm=True), config)


def gpt2(config: Any) -> ModelSpec:
    width, heads = config.n_embd, config.n_head
    inner = config.n_inner or 4 * width

    def norm(name: str) -> NormSpec:
        return NormSpec(name, width, config.layer_norm_epsilon, centered=True)

    def layer(index: int) -> LayerSpec:
        def linear(name: str, inputs: int, outputs: int) -> LinearSpec:
            return LinearSpec({f"h.{index}.{name}": outputs}, inputs, bias=True, transposed=True)

        scale = (width // heads) ** -0.5 if config.scale_attn_weights else 1.0
        attention = AttentionSpec(
            heads=heads,
            kv_heads=heads,
            head_dim=width // heads,
            scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
            qkv=linear("attn.c_attn", width, 3 * width),
            out=linear("attn.c_proj", width, width),
        )
        dense = DenseSpec(
            up=linear("mlp.c_fc", width, inner),
            down=linear("mlp.c_proj", inner, width),
            activation=_activation(config.activation_function),
            gated=False,
        )
        return LayerSpec(norm(f"h.{index}.ln_1"), attention, norm(f"h.{index}.ln_2"), dense)

    return ModelSpec(
        embedding=LinearSpec({"wte": config.vocab_size}, width),
        positions=LinearSpec({"wpe": config.n_positions}, width),
        layers=tuple(map(layer, range(config.n_layer))),
        final_norm=norm("ln_f"),
        head=_head(config),
        max_tokens=config.n_positions,
    )


ARCHITECTURES: dict[str, tuple[str, Callable[[Any], ModelSpec]]] = {
    "llama": ("LlamaForCausalLM", llama),
    "mistral": ("MistralForCausalLM", mistral),
    "qwen2": ("Qwen2ForCausalLM", qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen3),
    "gpt2": ("GPT2LMHeadModel", gpt2),
}


def _llama_family(
    config: Any,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> ModelSpec:
    width, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = getattr(config, "head_dim", None) or width // heads
    rotary = _rotary(config, dim)

    def layer(index: int) -> LayerSpec:
        at, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        attention = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            scale=dim**-0.5,
            qkv=LinearSpec({f"{at}.{p}_proj": n * dim for p, n in counts.items()}, width, qkv_bias),
            out=LinearSpec({f"{at}.o_proj": width}, heads * dim, out_bias),
            query_norm=NormSpec(f"{at}.q_norm", dim, eps) if qk_norm else None,
            key_norm=NormSpec(f"{at}.k_norm", dim, eps) if qk_norm else None,
            rotary=rotary,
        )
        dense = DenseSpec(
            up=LinearSpec({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, width, mlp_bias),
            down=LinearSpec({f"{mlp}.down_proj": width}, inner, mlp_bias),
            activation=_activation(config.hidden_act),
            gated=True,
        )
        return LayerSpec(
            NormSpec(f"layers.{index}.input_layernorm", width, eps),
            attention,
            NormSpec(f"layers.{index}.post_attention_layernorm", width, eps),
            dense,
        )

    return ModelSpec(
        embedding=LinearSpec({"embed_tokens": config.vocab_size}, width),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=NormSpec("norm", width, eps),
        head=_head(config),
        max_tokens=_trained_length(config),
    )


def _head(config: Any) -> LinearSpec | None:
    untied = LinearSpec({"lm_head": config.vocab_size}, config.hidden_size)
    return None if config.tie_word_embeddings else untied


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ConfigError(f"Unknown activation {name}. Known: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def _rotary(config: Any, head_dim: int) -> RotarySpec:
    rope = config.rope_parameters
    kind = rope["rope_type"]
    if kind not in ROTARY_TYPES:
        raise ConfigError(f"rope_type {kind} is not supported. Known: {', '.join(ROTARY_TYPES)}.")
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise ConfigError("A partial_rotary_factor other than 1 is not supported.")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return RotarySpec(1.0 / rope["rope_theta"] ** exponents, 1.0)
    return RotarySpec(*ROPE_INIT_FUNCTIONS[kind](config))


def _trained_length(config: Any) -> int:
    """Qwen's model cards turn YaRN on without raising max_position_embeddings."""
    rope, stretched = config.rope_parameters, 0
    if rope["rope_type"] == "yarn":
        stretched = int(rope["original_max_position_embeddings"] * (rope["factor"] or 1))
    return max(int(config.max_position_embeddings), stretched)


def _within_window(spec: ModelSpec, config: Any) -> ModelSpec:
    """Up to its length, a sliding window is full attention. Longer sequences are refused."""
    windowed = "sliding_attention" in (
        getattr(config, "layer_types", None) or ["sliding_attention"]
    )
    if windowed and config.sliding_window and config.sliding_window < spec.max_tokens:
        return replace(spec, max_tokens=config.sliding_window)
    return spec
