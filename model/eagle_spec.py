"""The config of an EAGLE-3 head in the `speculators` format, as a spec that fits its target."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import strict
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from kvlens.errors import ConfigError
from kvlens.model.architectures import ARCHITECTURES
from kvlens.model.spec import AttentionSpec, LayerSpec, LinearSpec, ModelSpec, NormSpec

LAYER_KINDS = ("llama", "qwen3")


@strict
@dataclass
class HeadConfig:
    """The format's fields, with its defaults."""

    transformer_layer_config: dict[str, Any]
    draft_vocab_size: int = 32000
    target_hidden_size: int | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class HeadSpec:
    taps: tuple[int, ...]  # the target's hidden states that it reads, side by side
    tap_norms: tuple[NormSpec, ...]  # none, one over all taps, or one for each
    combine: LinearSpec  # from the taps to a state of the head's own width
    state_norm: NormSpec
    norm_before_residual: bool  # the residual stream starts from the normed state
    body: ModelSpec  # its first layer attends from the normed embedding and state, side by side
    norm_output: bool  # the state that it passes on is after the final norm
    output: LinearSpec  # to the draft vocabulary


def read_head_spec(folder: Path, target: ModelSpec) -> HeadSpec:
    """What changes the maths is honoured or refused."""
    config = _read_config(folder / "config.json")
    body = _body(config.transformer_layer_config)
    width, eps = body.width, body.final_norm.eps
    if (wanted := config.target_hidden_size or width) != target.width:
        raise ConfigError(f"It is for a hidden_size of {wanted}; the model's is {target.width}.")
    if body.vocab_size != target.vocab_size:
        raise ConfigError(
            f"It is for a vocab_size of {body.vocab_size}; the model's is {target.vocab_size}."
        )
    if not 0 < config.draft_vocab_size <= target.vocab_size:
        raise ConfigError(f"draft_vocab_size must be from 1 to {target.vocab_size}.")
    taps = _taps(config.eagle_aux_hidden_state_layer_ids, len(target.layers))
    inputs = len(taps) * target.width
    if inputs == width:  # only their widths tell the target's states from the head's own
        raise ConfigError(f"eagle_aux_hidden_state_layer_ids must not add up to {width} values.")
    if config.norm_before_fc and config.fc_norm:
        raise ConfigError("norm_before_fc and fc_norm exclude each other.")
    tap_norms = [NormSpec("input_norm", inputs, eps)] if config.norm_before_fc else []
    if config.fc_norm:
        tap_norms = [NormSpec(f"fc_norm.{index}", target.width, eps) for index in range(len(taps))]
    return HeadSpec(
        taps=taps,
        tap_norms=tuple(tap_norms),
        combine=LinearSpec({"fc": width}, inputs),
        state_norm=NormSpec("layers.0.hidden_norm", width, eps),
        norm_before_residual=config.norm_before_residual,
        body=body,
        norm_output=config.norm_output,
        output=LinearSpec({"lm_head": config.draft_vocab_size}, width),
    )


def with_attention(layer: LayerSpec, **changes: Any) -> LayerSpec:
    return replace(layer, mixer=replace(layer.mixer, **changes))


def _read_config(path: Path) -> HeadConfig:
    try:
        fields = {**json.loads(path.read_bytes())}
        if (kind := fields.get("speculators_model_type")) != "eagle3":
            raise ConfigError(
                "It is not an EAGLE-3 head in the speculators format: "
                f"config.json's speculators_model_type is {kind or 'missing'}."
            )
        config = HeadConfig(
            **{name: fields[name] for name in fields.keys() & HeadConfig.__annotations__}
        )
    except (OSError, TypeError, ValueError, StrictDataclassError) as error:
        raise ConfigError(f"Cannot read config.json: {' '.join(str(error).split())}") from None
    fields |= config.transformer_layer_config
    for option, neutral in (("quantization_config", None), ("is_causal", True), ("logit_scale", 1)):
        if fields.get(option) not in (None, neutral):
            raise ConfigError(f"config.json sets {option}, which is not supported.")
    return config


def _body(fields: dict[str, Any]) -> ModelSpec:
    fields = {"model_type": "qwen3"} | fields
    if (kind := fields["model_type"]) not in LAYER_KINDS:
        raise ConfigError(f"Unknown model_type {kind} in a head. Known: {', '.join(LAYER_KINDS)}.")
    try:
        config = AutoConfig.for_model(**fields)
    except Exception as error:  # its validators raise errors of several kinds
        raise ConfigError(f"transformers refuses its transformer_layer_config: {error}") from None
    body = ARCHITECTURES[kind][1](config)
    if not body.layers:
        raise ConfigError("num_hidden_layers must be at least 1.")
    # The format gives even Llama layers a window. Position 0 has no state before it, so no key.
    windowed = {kind == "sliding_attention" for kind in getattr(config, "layer_types", None) or ()}
    if len(windowed) > 1:
        raise ConfigError("layer_types mixes windowed and full attention, which is not supported.")
    window = getattr(config, "sliding_window", None) if any(windowed) else None
    first, *rest = (with_attention(layer, window=window, first_key=1) for layer in body.layers)
    assert isinstance(first.mixer, AttentionSpec)
    first = with_attention(first, qkv=replace(first.mixer.qkv, inputs=2 * body.width))
    return replace(body, layers=(first, *rest))


def _taps(given: list[int] | None, layers: int) -> tuple[int, ...]:
    """In rising order whatever the config's, as vLLM gives them to a head and to its trainer."""
    taps = sorted(given or (2, layers // 2, layers - 3))
    # To the format, the next number is the last layer before the final norm, which is not kept.
    if len(set(taps)) < len(taps) or taps[0] < 0 or taps[-1] >= layers:
        raise ConfigError(
            f"eagle_aux_hidden_state_layer_ids {'is' if given else 'defaults to'} {taps}; "
            f"for this model they must differ, and be from 0 to {layers - 1}."
        )
    return tuple(taps)
