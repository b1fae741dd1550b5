"""GPT-2: learned positions, LayerNorm, and weights stored by column."""

from typing import Any

from kvlens.model.architectures import parts
from kvlens.model.spec import AttentionSpec, DenseSpec, LayerSpec, LinearSpec, ModelSpec, NormSpec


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
            activation=parts.activation(config.activation_function),
            gated=False,
        )
        return LayerSpec(norm(f"h.{index}.ln_1"), attention, norm(f"h.{index}.ln_2"), dense)

    return ModelSpec(
        embedding=LinearSpec({"wte": config.vocab_size}, width),
        positions=LinearSpec({"wpe": config.n_positions}, width),
        layers=tuple(map(layer, range(config.n_layer))),
        final_norm=norm("ln_f"),
        head=parts.head(config),
        max_tokens=config.n_positions,
    )
