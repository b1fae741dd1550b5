"""Random EAGLE-3 heads for the tiny checkpoints, in the `speculators` format."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support.checkpoints import VOCAB_SIZE, tiny

DRAFT_VOCAB_SIZE, WEIGHTS = 200, "model.safetensors"
_home = tempfile.TemporaryDirectory(prefix="kvlens-heads-")


def tiny_head(name, layer=None, without=(), **overrides):
    """A new folder. `overrides` go in its config, and `layer` in its transformer_layer_config.
    The weights named in `without` are left out."""
    target = AutoConfig.from_pretrained(tiny(name))
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": str(tiny(name)), "architectures": target.architectures},
        },
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": VOCAB_SIZE,
            "hidden_size": target.hidden_size,
            "intermediate_size": 112,
            "num_hidden_layers": 1,
            "num_attention_heads": 3 if target.hidden_size % 2 else 4,
            "num_key_value_heads": 1 if target.hidden_size % 2 else 2,
            "head_dim": 24,
            "max_position_embeddings": 64,  # less than the target's, which must not matter
        }
        | (layer or {}),
        "draft_vocab_size": DRAFT_VOCAB_SIZE,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "norm_before_residual": True,
    } | overrides
    weights = _random_weights(config, target.hidden_size)
    folder = Path(tempfile.mkdtemp(dir=_home.name))
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v for k, v in weights.items() if k not in without}, folder / WEIGHTS)
    return folder


def _random_weights(config, target_width):
    """They are bfloat16 values, and big enough that attention depends on the context."""
    layer, generator = config["transformer_layer_config"], torch.Generator().manual_seed(1)
    width, inner, dim = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    queries, keys = layer["num_attention_heads"] * dim, layer["num_key_value_heads"] * dim
    taps, drafts = (
        len(config["eagle_aux_hidden_state_layer_ids"] or "123"),
        config["draft_vocab_size"],
    )
    weights = {}

    def norm(name, size=width):
        weights[f"{name}.weight"] = torch.randn(size, generator=generator) * 0.3 + 1

    def linear(name, outputs, inputs, bias=False):
        noise = torch.randn(outputs, inputs + 1, generator=generator) * 1.2 / inputs**0.5
        weights[f"{name}.weight"] = noise[:, 1:]
        if bias:
            weights[f"{name}.bias"] = noise[:, 0]

    linear("embed_tokens", VOCAB_SIZE, width)
    linear("lm_head", drafts, width)
    linear("fc", width, taps * target_width)
    norm("norm")
    norm("layers.0.hidden_norm")
    if config.get("norm_before_fc"):
        norm("input_norm", taps * target_width)
    for index in range(taps if config.get("fc_norm") else 0):
        norm(f"fc_norm.{index}", target_width)
    for index in range(layer["num_hidden_layers"]):
        at, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        bias = layer.get("attention_bias")
        norm(f"layers.{index}.input_layernorm")
        norm(f"layers.{index}.post_attention_layernorm")
        for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{at}.{part}_proj", outputs, width if index else 2 * width, bias)
        linear(f"{at}.o_proj", width, queries, bias)
        for part in "qk" if layer["model_type"] == "qwen3" else "":
            norm(f"{at}.{part}_norm", dim)
        linear(f"{mlp}.gate_proj", inner, width, layer.get("mlp_bias"))
        linear(f"{mlp}.up_proj", inner, width, layer.get("mlp_bias"))
        linear(f"{mlp}.down_proj", width, inner, layer.get("mlp_bias"))
    weights = {name: weight.bfloat16().contiguous() for name, weight in weights.items()}
    if drafts < VOCAB_SIZE:
        ids = torch.randperm(VOCAB_SIZE, generator=generator)[:drafts].sort().values
        weights["d2t"] = ids - torch.arange(drafts)
        weights["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), ids)
    return weights


def speculators_model(folder):
    """The head as the `speculators` package loads it, in float32."""
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32)
    # It takes the target's weights in place of NaNs, but transformers leaves missing ones unset.
    for name in {"embed_tokens.weight", "lm_head.weight"} - load_file(folder / WEIGHTS).keys():
        model.get_parameter(name).data.fill_(torch.nan)
    model.load_verifier_weights()
    return model


@torch.no_grad()
def speculators_logits(model, tokens, states, depths):
    """For each depth, [position from 1, target's vocabulary] from a training pass, in which a row
    follows on from the one at the depth before. `states` has a row for each token."""
    made, ids = [], torch.tensor([tokens[1:]])
    with model.lm_head.register_forward_hook(lambda _, __, logits: made.append(logits[0])):
        model(states[None, :-1], ids, torch.zeros_like(ids), ttt_steps=depths)
    if model.t2d is None:
        return made
    nothing = torch.full((ids.numel(), len(model.t2d)), -torch.inf)
    return [nothing.masked_scatter(model.t2d, logits) for logits in made]
