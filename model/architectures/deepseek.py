"""DeepSeek-V2: latent attention, dense first layers, then shared and routed experts."""

from dataclasses import replace
from math import log
from typing import Any

from kvlens.errors import ConfigError
from kvlens.model.architectures import parts
from kvlens.model.architectures.llama import Block, model
from kvlens.model.spec import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    LinearSpec,
    ModelSpec,
    NormSpec,
    RotarySpec,
    Stored,
)

INNER_EPS = 1e-6  # of the norms inside attention, whatever rms_norm_eps is
# transformers ignores these and DeepSeek's own code does not, so only the published values will do.
FIXED = {"norm_topk_prob": False, "scoring_func": "softmax", "moe_layer_freq": 1}
GREEDY, GROUPED = "greedy", "group_limited_greedy"


def deepseek_v2(config: Any) -> ModelSpec:
    for option, wanted in FIXED.items():
        if (value := getattr(config, option, None)) not in (None, wanted):
            raise ConfigError(f"{option} is {value}; only {wanted} is supported.")
    if config.num_key_value_heads != config.num_attention_heads:
        raise ConfigError("num_key_value_heads must equal num_attention_heads in latent attention.")
    if config.qk_rope_head_dim < 2 or config.qk_rope_head_dim % 2:
        raise ConfigError(f"qk_rope_head_dim is {config.qk_rope_head_dim}; it must be 2, 4, 6, ...")
    rotary = parts.rotary(config)

    def layer(index: int) -> LayerSpec:
        block = Block(config, index)
        dense = index < config.first_k_dense_replace
        feed = block.dense(config.hidden_act, config.mlp_bias) if dense else _experts(block)
        return block.layer(_attention(block, rotary), feed)

    return model(config, layer)


def _attention(block: Block, rotary: RotarySpec) -> AttentionSpec:
    config, at = block.config, f"{block.name}.self_attn"
    width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    rank, plain, rotated = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
    queries, value_dim = heads * (plain + rotated), config.v_head_dim
    expansion = LinearSpec({f"{at}.kv_b_proj": heads * (plain + value_dim)}, rank)
    query = LinearSpec({f"{at}.q_proj": queries}, width)
    latent = LatentSpec(rank, plain, value_dim, query, keys=expansion, values=expansion)
    if query_rank := config.q_lora_rank:
        latent = replace(
            latent,
            query=LinearSpec({f"{at}.q_b_proj": queries}, query_rank),
            query_down=LinearSpec({f"{at}.q_a_proj": query_rank}, width, bias),
            query_down_norm=NormSpec(f"{at}.q_a_layernorm", query_rank, INNER_EPS),
        )
    return AttentionSpec(
        heads=heads,
        kv_heads=1,
        head_dim=rank + rotated,
        scale=(plain + rotated) ** -0.5 * _mscale(config) ** 2,
        qkv=LinearSpec({f"{at}.kv_a_proj_with_mqa": rank + rotated}, width, bias),
        out=LinearSpec({f"{at}.o_proj": width}, heads * value_dim, bias),
        key_norm=NormSpec(f"{at}.kv_a_layernorm", rank, INNER_EPS),
        rotary=rotary,
        latent=latent,
    )


def _mscale(config: Any) -> float:
    """What YaRN multiplies whole queries and keys by. The rotary's amplitude is on top of this."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    if not rope["factor"]:
        raise ConfigError("The rotary scaling has mscale_all_dim, so it needs a factor.")
    return float(1 + 0.1 * rope["mscale_all_dim"] * log(max(rope["factor"], 1)))


def _experts(block: Block) -> ExpertsSpec:
    config = block.config
    count, inner = config.n_routed_experts, config.moe_intermediate_size
    groups, chosen_groups = _groups(config)
    activation, shared = parts.activation(config.hidden_act), None
    if shared_inner := inner * config.n_shared_experts:
        products = block.up_and_down("mlp.shared_experts", shared_inner, config.mlp_bias)
        shared = DenseSpec(*products, activation, gated=True)
    up, down = block.up_and_down("mlp.experts.{expert}", inner)
    return ExpertsSpec(
        router=LinearSpec({f"{block.name}.mlp.gate": count}, config.hidden_size),
        chosen=parts.chosen_experts(config, count // groups * chosen_groups),
        renormalize=False,
        up=up,
        down=replace(down, scale=config.routed_scaling_factor),
        activation=activation,
        stored=Stored.APART,
        shared=shared,
        groups=groups,
        chosen_groups=chosen_groups,
    )


def _groups(config: Any) -> tuple[int, int]:
    """How many groups of experts there are, and how many of them a token may use."""
    method, groups, chosen = config.topk_method, config.n_group, config.topk_group
    if method == GREEDY:
        return 1, 1
    if method != GROUPED:
        raise ConfigError(f"topk_method {method} is not supported. Known: {GREEDY}, {GROUPED}.")
    if (groups or 0) < 1 or config.n_routed_experts % groups:
        raise ConfigError(
            f"n_group is {groups}; it must divide the {config.n_routed_experts} routed experts."
        )
    if not 1 <= (chosen or 0) <= groups:
        raise ConfigError(f"topk_group is {chosen}; it must be from 1 to {groups}.")
    return groups, chosen
