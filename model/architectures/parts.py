"""What several architectures read from a config in the same way."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvlens.errors import ConfigError
from kvlens.model.spec import Activation, LinearSpec, RotarySpec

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
FULL, WINDOWED = "full_attention", "sliding_attention"


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ConfigError(f"Unknown activation {name}. Known: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def head(config: Any) -> LinearSpec | None:
    untied = LinearSpec({"lm_head": config.vocab_size}, config.hidden_size)
    return None if config.tie_word_embeddings else untied


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def rotary(config: Any, layer_type: str | None = None) -> RotarySpec:
    """`layer_type` is for a config that has rotary parameters for each."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, dim = rope["rope_type"], head_dim(config)
    if kind not in ROTARY_TYPES:
        raise ConfigError(f"rope_type {kind} is not supported. Known: {', '.join(ROTARY_TYPES)}.")
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise ConfigError("A partial_rotary_factor other than 1 is not supported.")
    if kind == "default":
        exponents = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        return RotarySpec(1.0 / rope["rope_theta"] ** exponents, 1.0)
    return RotarySpec(*ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type))


def trained_length(config: Any) -> int:
    """Qwen's model cards turn YaRN on without raising max_position_embeddings."""
    rope, stretched = config.rope_parameters or {}, 0
    if rope.get("rope_type") == "yarn":
        stretched = int(rope["original_max_position_embeddings"] * (rope["factor"] or 1))
    return max(int(config.max_position_embeddings), stretched)


def layer_type(config: Any, index: int, known: Sequence[str] = (FULL, WINDOWED)) -> str:
    kind: str = config.layer_types[index]
    if kind not in known:
        raise ConfigError(f"layer_types has {kind}. Known: {', '.join(known)}.")
    return kind


def window(config: Any, index: int) -> int | None:
    """A config with no layer_types has its window, if any, in every layer."""
    if getattr(config, "layer_types", None) and layer_type(config, index) == FULL:
        return None
    size: int | None = config.sliding_window
    if size is not None and size < 1:
        raise ConfigError(f"sliding_window is {size}; it must be at least 1.")
    return size


def chosen_experts(config: Any, count: int) -> int:
    chosen: int = config.num_experts_per_tok
    if not 1 <= (chosen or 0) <= count:
        raise ConfigError(f"num_experts_per_tok is {chosen}; it must be from 1 to {count}.")
    return chosen
