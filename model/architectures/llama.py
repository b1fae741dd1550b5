"""Llama, its close kin, and the parts that the other architectures take from it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvlens.model.architectures import parts
from kvlens.model.spec import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MambaSpec,
    ModelSpec,
    NormSpec,
    RotarySpec,
    Stored,
)


class Block:
    """The parts of one layer, under Llama's names."""

    def __init__(self, config: Any, index: int, gain_offset: float = 0.0) -> None:
        self.config, self.name, self._gain_offset = config, f"layers.{index}", gain_offset

    def norm(self, name: str, width: int | None = None) -> NormSpec:
        width, eps = width or self.config.hidden_size, self.config.rms_norm_eps
        return NormSpec(f"{self.name}.{name}", width, eps, gain_offset=self._gain_offset)

    def attention(
        self,
        rotary: RotarySpec | None,
        window: int | None = None,
        bias: bool = False,
        qk_norm: bool = False,
    ) -> AttentionSpec:
        config, at, dim = self.config, f"{self.name}.self_attn", parts.head_dim(self.config)
        width, heads, kv_heads = (
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        return AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            scale=dim**-0.5,
            qkv=LinearSpec({f"{at}.{p}_proj": n * dim for p, n in counts.items()}, width, bias),
            out=LinearSpec({f"{at}.o_proj": width}, heads * dim, bias),
            query_norm=self.norm("self_attn.q_norm", dim) if qk_norm else None,
            key_norm=self.norm("self_attn.k_norm", dim) if qk_norm else None,
            rotary=rotary,
            window=window,
        )

    def up_and_down(
        self, name: str, inner: int, bias: bool = False
    ) -> tuple[LinearSpec, LinearSpec]:
        at, width = f"{self.name}.{name}", self.config.hidden_size
        up = LinearSpec({f"{at}.gate_proj": inner, f"{at}.up_proj": inner}, width, bias)
        return up, LinearSpec({f"{at}.down_proj": width}, inner, bias)

    def dense(self, activation: str, bias: bool = False) -> DenseSpec:
        products = self.up_and_down("mlp", self.config.intermediate_size, bias)
        return DenseSpec(*products, parts.activation(activation), gated=True)

    def layer(self, mixer: AttentionSpec | MambaSpec, feed: DenseSpec | ExpertsSpec) -> LayerSpec:
        return LayerSpec(
            self.norm("input_layernorm"), mixer, self.norm("post_attention_layernorm"), feed
        )


def model(config: Any, layer: Callable[[int], LayerSpec]) -> ModelSpec:
    return ModelSpec(
        embedding=LinearSpec({"embed_tokens": config.vocab_size}, config.hidden_size),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=NormSpec("norm", config.hidden_size, config.rms_norm_eps),
        head=parts.head(config),
        max_tokens=parts.trained_length(config),
    )


def llama(config: Any) -> ModelSpec:
    rotary = parts.rotary(config)

    def layer(index: int) -> LayerSpec:
        block = Block(config, index)
        attention = block.attention(rotary, bias=config.attention_bias)
        return block.layer(attention, block.dense(config.hidden_act, config.mlp_bias))

    return model(config, layer)


def mistral(config: Any) -> ModelSpec:
    return _windowed(config)


def qwen2(config: Any) -> ModelSpec:
    return _windowed(config, qkv_bias=True)


def qwen3(config: Any) -> ModelSpec:
    return _windowed(config, config.attention_bias, config.attention_bias, qk_norm=True)


def qwen3_moe(config: Any) -> ModelSpec:
    spec, count = qwen3(config), config.num_experts

    def layer(index: int) -> LayerSpec:
        if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return spec.layers[index]
        block = Block(config, index)
        experts = ExpertsSpec(
            LinearSpec({f"{block.name}.mlp.gate": count}, config.hidden_size),
            parts.chosen_experts(config, count),
            config.norm_topk_prob,
            *block.up_and_down("mlp.experts.{expert}", config.moe_intermediate_size),
            parts.activation(config.hidden_act),
            Stored.APART,
        )
        return replace(spec.layers[index], feed_forward=experts)

    return model(config, layer)


def _windowed(
    config: Any, qkv_bias: bool = False, out_bias: bool = False, qk_norm: bool = False
) -> ModelSpec:
    rotary = parts.rotary(config)

    def layer(index: int) -> LayerSpec:
        block = Block(config, index)
        attention = block.attention(rotary, parts.window(config, index), qkv_bias, qk_norm)
        attention = replace(attention, out=replace(attention.out, bias=out_bias))
        return block.layer(attention, block.dense(config.hidden_act))

    return model(config, layer)
