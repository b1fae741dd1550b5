"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from kvlens.engine.config import SPECULATORS
from kvlens.errors import ConfigError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "*.model"]
WEIGHTS = ["model.safetensors", "model-*.safetensors"]
SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "model.safetensors.index.json",
]


def model_folder(model: str, with_weights: bool) -> Path:
    folder = Path(model)
    if not folder.is_dir():
        patterns = SMALL_FILES + WEIGHTS if with_weights else SMALL_FILES
        try:
            folder = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
        except HFValidationError:
            raise ConfigError(f"{model} is no folder, and no Hugging Face id.") from None
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ConfigError(
                f"{model} is no folder, and the Hub did not give it: {cause}. "
                "Check the name. A gated or private model needs HF_TOKEN."
            ) from None
    if not (folder / "config.json").exists():
        raise ConfigError(f"{folder} has no config.json.")
    for name in SETTINGS:  # transformers would fail without naming the file
        read_settings(folder / name)
    return folder


def speculator_folder(name: str) -> Path:
    try:
        return model_folder(name, with_weights=True)
    except ConfigError as error:
        choices = ", ".join(SPECULATORS)
        raise ConfigError(f"--speculator takes {choices}, or an EAGLE-3 head. {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON file, read as transformers reads it. Empty if it is missing."""
    try:
        settings = json.loads(path.read_text("utf-8")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path} as JSON in plain UTF-8: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return settings
