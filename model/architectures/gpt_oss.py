"""gpt-oss: attention with sinks, every other layer windowed, and experts with a clamped gate."""

from dataclasses import replace
from typing import Any

from kvlens.model.architectures import parts
from kvlens.model.architectures.llama import Block, model
from kvlens.model.spec import ClampedGate, ExpertsSpec, LayerSpec, LinearSpec, ModelSpec, Stored


def gpt_oss(config: Any) -> ModelSpec:
    width, inner, count = config.hidden_size, config.intermediate_size, config.num_local_experts
    rotary = parts.rotary(config)
    # Not every version of transformers has these in the config.
    gate = ClampedGate(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))

    def layer(index: int) -> LayerSpec:
        block = Block(config, index)
        attention = block.attention(rotary, parts.window(config, index), config.attention_bias)
        mlp = f"{block.name}.mlp"
        experts = ExpertsSpec(
            router=LinearSpec({f"{mlp}.router": count}, width, bias=True),
            chosen=parts.chosen_experts(config, count),
            renormalize=True,
            up=LinearSpec({f"{mlp}.experts.gate_up_proj": 2 * inner}, width, bias=True),
            down=LinearSpec({f"{mlp}.experts.down_proj": width}, inner, bias=True),
            activation=gate,
            stored=Stored.INTERLEAVED,
        )
        return block.layer(replace(attention, sinks=f"{block.name}.self_attn.sinks"), experts)

    return model(config, layer)
