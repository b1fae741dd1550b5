"""Granite 4: Mamba-2 and attention, shared and routed experts, and four multipliers."""

from dataclasses import replace
from math import inf
from typing import Any

from kvlens.errors import ConfigError
from kvlens.model.architectures import parts
from kvlens.model.architectures.llama import Block, model
from kvlens.model.spec import (
    Activation,
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MambaSpec,
    ModelSpec,
    Stored,
)

# Checkpoints have the second name of each pair, and transformers changes it to the first.
MAMBA, ATTENTION = ("linear_attention", "mamba"), (parts.FULL, "attention")


def granite_hybrid(config: Any) -> ModelSpec:
    rotary = parts.rotary(config) if config.position_embedding_type == "rope" else None

    def layer(index: int) -> LayerSpec:
        block = Block(config, index)
        mixer: AttentionSpec | MambaSpec
        if parts.layer_type(config, index, MAMBA + ATTENTION) in MAMBA:
            mixer = _mamba(config, f"{block.name}.mamba")
        else:
            attention = block.attention(rotary, bias=config.attention_bias)
            mixer = replace(attention, scale=config.attention_multiplier)
        mixer = replace(mixer, out=replace(mixer.out, scale=config.residual_multiplier))
        return block.layer(mixer, _feed_forward(config, block.name))

    spec = model(config, layer)
    if not set(ATTENTION).intersection(config.layer_types):
        raise ConfigError("layer_types has no attention layer, which is not supported.")
    embedding = replace(spec.embedding, scale=config.embedding_multiplier)
    return replace(spec, embedding=embedding, logit_scale=1 / config.logits_scaling)


def _mamba(config: Any, name: str) -> MambaSpec:
    if parts.activation(config.hidden_act) != Activation.SILU:
        raise ConfigError(f"hidden_act is {config.hidden_act}; Mamba layers support only silu.")
    width, heads, groups = config.hidden_size, config.mamba_n_heads, config.mamba_n_groups
    if heads % groups:
        raise ConfigError(f"mamba_n_groups is {groups}; it must divide the {heads} heads.")
    inner, bias = heads * config.mamba_d_head, config.mamba_proj_bias
    projected = 2 * inner + 2 * groups * config.mamba_d_state + heads
    return MambaSpec(
        name=name,
        heads=heads,
        head_dim=config.mamba_d_head,
        state_size=config.mamba_d_state,
        groups=groups,
        taps=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
        step_limits=getattr(config, "time_step_limit", None) or (0.0, inf),
        eps=config.rms_norm_eps,
        project=LinearSpec({f"{name}.in_proj": projected}, width, bias),
        out=LinearSpec({f"{name}.out_proj": width}, inner, bias),
    )


def _feed_forward(config: Any, name: str) -> DenseSpec | ExpertsSpec:
    width, activation = config.hidden_size, parts.activation(config.hidden_act)

    def up_and_down(module: str, inner: int) -> tuple[LinearSpec, LinearSpec]:
        up = LinearSpec({f"{name}.{module}.input_linear": 2 * inner}, width)
        down = LinearSpec({f"{name}.{module}.output_linear": width}, inner)
        return up, replace(down, scale=config.residual_multiplier)

    shared = DenseSpec(
        *up_and_down("shared_mlp", config.shared_intermediate_size), activation, gated=True
    )
    if not (count := config.num_local_experts):
        return shared
    up, down = up_and_down("block_sparse_moe", config.intermediate_size)
    return ExpertsSpec(
        router=LinearSpec({f"{name}.block_sparse_moe.router.layer": count}, width),
        chosen=parts.chosen_experts(config, count),
        renormalize=True,
        up=up,
        down=down,
        activation=activation,
        stored=Stored.STACKED,
        shared=shared if config.shared_intermediate_size else None,
    )
