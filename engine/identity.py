"""Digests of what decides an engine's bits."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch
import transformers

import kvlens
from kvlens.engine.config import SPECULATORS, EngineConfig
from kvlens.model.checkpoint import Checkpoint, weight_files
from kvlens.model.ops.interface import Ops

PACKAGE = Path(kvlens.__file__).parent


def fingerprint(config: EngineConfig, checkpoint: Checkpoint, ops: Ops) -> str:
    """It covers grammars too, which choose tokens but change nothing that is cached."""
    llguidance = [found.version for found in metadata.distributions(name="llguidance")]
    grammars = llguidance, _sources("app/structured")
    model = checkpoint.identity, _contents([Path(config.model_folder, "config.json")])
    return f"fp_{_digest(_arithmetic(config, ops), model, grammars).hex()[:12]}"


def stored_identity(config: EngineConfig, ops: Ops) -> bytes:
    """The same wherever cached tensors have the same bits. It reads every weight."""
    head = None if config.speculator in SPECULATORS else model_identity(Path(config.speculator))
    model = model_identity(Path(config.model_folder), config.load_format == "dummy")
    return _digest(_arithmetic(config, ops), model, head)


def model_identity(folder: Path, dummy: bool = False) -> bytes:
    """Of the config's and the weights' content, wherever they lie and whenever they came."""
    return _contents([folder / "config.json", *([] if dummy else weight_files(folder))])


def file_stamps(config: EngineConfig) -> set[tuple[Path, int, int]]:
    """They change if the model's or the head's files are written to or replaced."""
    head = [] if config.speculator in SPECULATORS else [config.speculator]
    paths = (path for folder in (config.model_folder, *head) for path in Path(folder).glob("*"))
    used = (path for path in paths if path.suffix in (".json", ".safetensors") and path.exists())
    return {(path, path.stat().st_ino, path.stat().st_ctime_ns) for path in used}


def code_identity() -> bytes:
    versions = kvlens.__version__, torch.__version__, transformers.__version__
    return _digest(versions, _sources("engine"), _sources("model"))


def _arithmetic(config: EngineConfig, ops: Ops) -> bytes:
    layout = config.tensor_parallel_size, config.decode_context_parallel_size
    return _digest(code_identity(), ops.identity, ops.dtype, config.quantization, layout)


def _sources(folder: str) -> bytes:
    return _digest([path.read_bytes() for path in sorted(PACKAGE.glob(f"{folder}/**/*.py"))])


def _contents(paths: Iterable[Path]) -> bytes:
    def content(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as threads:
        return _digest(*threads.map(content, paths))


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
