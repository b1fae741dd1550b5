"""Gemma 3's text model: a norm on each side of a mixer, and a rotary for each type of layer."""

from dataclasses import replace
from typing import Any

from kvlens.errors import ConfigError
from kvlens.model.architectures import parts
from kvlens.model.architectures.llama import Block, model
from kvlens.model.spec import LayerSpec, ModelSpec

GAIN_OFFSET = 1.0
UNSUPPORTED = "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"


def gemma3_text(config: Any) -> ModelSpec:
    for option in UNSUPPORTED:
        if getattr(config, option, None):
            raise ConfigError(f"config.json sets {option}, which is not supported.")
    kinds = [parts.layer_type(config, index) for index in range(config.num_hidden_layers)]
    rotaries = {kind: parts.rotary(config, kind) for kind in set(kinds)}

    def layer(index: int) -> LayerSpec:
        block = Block(config, index, GAIN_OFFSET)
        rotary, window = rotaries[kinds[index]], parts.window(config, index)
        attention = replace(
            block.attention(rotary, window, config.attention_bias, qk_norm=True),
            scale=config.query_pre_attn_scalar**-0.5,
            out_norm=block.norm("post_attention_layernorm"),
        )
        dense = replace(
            block.dense(config.hidden_activation), out_norm=block.norm("post_feedforward_layernorm")
        )
        return LayerSpec(
            block.norm("input_layernorm"), attention, block.norm("pre_feedforward_layernorm"), dense
        )

    spec = model(config, layer)
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=spec.width**0.5),
        final_norm=replace(spec.final_norm, gain_offset=GAIN_OFFSET),
    )


def gemma3(config: Any) -> ModelSpec:
    """The text part of a checkpoint that also reads images."""
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return gemma3_text(config.text_config)
