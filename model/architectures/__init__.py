"""Each architecture, as a mapping from its transformers config to a `ModelSpec`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from kvlens.errors import ConfigError
from kvlens.model.architectures import deepseek, gemma, gpt2, gpt_oss, granite, llama
from kvlens.model.spec import ModelSpec

# model_type: (the class that config.json names, the mapping)
ARCHITECTURES: dict[str, tuple[str, Callable[[Any], ModelSpec]]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "mistral": ("MistralForCausalLM", llama.mistral),
    "qwen2": ("Qwen2ForCausalLM", llama.qwen2),
    "qwen3": ("Qwen3ForCausalLM", llama.qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", llama.qwen3_moe),
    "gpt2": ("GPT2LMHeadModel", gpt2.gpt2),
    "gpt_oss": ("GptOssForCausalLM", gpt_oss.gpt_oss),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.gemma3_text),
    "gemma3": ("Gemma3ForConditionalGeneration", gemma.gemma3),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", granite.granite_hybrid),
    "deepseek_v2": ("DeepseekV2ForCausalLM", deepseek.deepseek_v2),
}


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the checkpoint in `folder`. What changes the maths is honoured or refused."""
    fields, _ = PreTrainedConfig.get_config_dict(folder)
    names = fields.get("architectures") or []
    kind = fields.get("model_type")
    if kind not in ARCHITECTURES or (names and ARCHITECTURES[kind][0] not in names):
        known = ", ".join(name for name, _ in ARCHITECTURES.values())
        raise ConfigError(f"Unknown architecture {', '.join(names) or kind}. Known: {known}.")
    if quantization := fields.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        if (kind, method) != ("gpt_oss", "mxfp4"):
            raise ConfigError(
                "config.json sets quantization_config. Only gpt-oss's mxfp4 is supported."
            )
    for option in ("add_cross_attention", "per_layer_config"):
        if fields.get(option) or (fields.get("text_config") or {}).get(option):
            raise ConfigError(f"config.json sets {option}, which is not supported.")
    if fields.get("is_causal") is False:
        raise ConfigError("config.json sets is_causal to false, which no prefix cache can serve.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise errors of several kinds
        raise ConfigError(f"transformers refuses {folder / 'config.json'}: {error}") from None
    return ARCHITECTURES[kind][1](config)
