"""The `kvlens` command."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import click
from pydantic import ByteSize, TypeAdapter, ValidationError

import kvlens
from kvlens.app.client.commands import cache
from kvlens.app.launch import bind, follow, launch
from kvlens.app.replay.command import replay
from kvlens.app.settings import Settings
from kvlens.app.tenants import Keys
from kvlens.cache.policies import POLICIES
from kvlens.engine.config import MAX_DRAFT_TOKENS, SPECULATORS, EngineConfig
from kvlens.errors import ConfigError
from kvlens.logs import configure_logging

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
POSITIVE = click.IntRange(min=1)
SHARE = click.FloatRange(0, 1, min_open=True)
ENGINE_DEFAULTS = dataclasses.asdict(EngineConfig(""))


def size(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise ValueError(f"{text!r} is not a size, such as 4GiB or 500MB.") from None


def layers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(layer) for layer in text.replace(",", " ").split())
    except ValueError:
        raise ValueError(f"{text!r} is not a list of layer numbers, such as 8,16.") from None


def flag(names: str, description: str, **options: Any) -> Callable[[Any], Any]:
    """An option that is also a KVLENS_ variable."""
    name = names.partition("/")[0].removeprefix("--").replace("-", "_")
    if ENGINE_DEFAULTS.get(name):
        options["default"] = ENGINE_DEFAULTS[name]
    if isinstance(options.get("type"), click.IntRange | click.FloatRange):
        options["metavar"] = "N"  # in place of INTEGER RANGE, which the help spells out anyway
    variable = f"KVLENS_{name.upper()}"
    return click.option(names, help=description, envvar=variable, show_default=True, **options)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(kvlens.__version__, prog_name="kvlens")
def main() -> None:
    """An OpenAI-compatible inference server with an exact, visible prefix cache."""


main.add_command(cache)
main.add_command(replay)


@main.command(
    epilog=f"MODEL is {DEFAULT_MODEL} by default. "
    "Each flag is also an environment variable: --api-key is KVLENS_API_KEY."
)
@click.argument("model", default=DEFAULT_MODEL, envvar="KVLENS_MODEL")
@flag(
    "--host",
    "The address to listen at. Any but loopback needs a key, or --no-auth.",
    default="127.0.0.1",
)
@flag(
    "--port",
    "The port to listen at; 0 picks a free one.",
    default=8000,
    type=click.IntRange(0, 65535),
)
@flag("--api-key", "Demand this bearer token.", type=str.strip, metavar="KEY")
@flag("--api-keys-file", "TOML that gives each tenant a key.", metavar="FILE")
@flag("--no-auth", "Serve other machines with no key.", is_flag=True)
@flag("--served-model-name", "The model's name in the API, in place of MODEL.")
@flag("--chat-template", "A Jinja file, or the template itself.")
@flag("--device", "Where the model runs.", type=click.Choice(["auto", "cpu", "cuda"]))
@flag("--dtype", "Of weights and the cache.", type=click.Choice(["bfloat16", "float32"]))
@flag(
    "--quantization",
    "Multiply in 8 bits: faster and smaller, and a little less accurate.",
    type=click.Choice(["int8"]),
)
@flag(
    "--load-format",
    "dummy makes random weights.",
    type=click.Choice(["auto", "safetensors", "dummy"]),
)
@flag("--threads", "For the CPU kernels; by default one for each core.", type=POSITIVE)
@flag("--max-model-len", "Tokens in a prompt and its reply; by default the model's.", type=POSITIVE)
@flag("--max-num-seqs", "Sequences that run at once.", type=POSITIVE)
@flag(
    "--max-num-batched-tokens",
    "Tokens in a step; by default 512 on a CPU, 2048 on a GPU.",
    type=POSITIVE,
)
@flag("--block-size", "Tokens in a block of the cache.", type=click.Choice([16, 32, 64, 128, 256]))
@flag(
    "--cache-memory",
    "The cache's size, such as 4GiB; by default, on a CPU, 40% of free memory.",
    type=size,
)
@flag("--cache-tokens", "The cache's size in tokens, in place of --cache-memory.", type=POSITIVE)
@flag("--gpu-memory-utilization", "The share of the GPU's memory to fill.", type=SHARE)
@flag("--hidden-cache-memory", "With a GPU, the host memory for hidden states.", type=size)
@flag("--enable-prefix-caching/--no-enable-prefix-caching", "Reuse prefixes.")
@flag("--partial-reuse/--no-partial-reuse", "Reuse to the token, not only whole blocks.")
@flag("--eviction", "What leaves a full cache first.", type=click.Choice(POLICIES))
@flag("--hidden-layers", "Layers to cache beside the final one, such as 8,16.", type=layers)
@flag(
    "--pin-quota",
    "The share of the cache that a tenant may pin.",
    default=0.25,
    type=click.FloatRange(0, 0.5),
)
@flag("--host-cache-memory", "With a GPU, also cache in this much host memory.", type=size)
@flag("--disk-cache", "Also cache in this folder, which survives restarts.", metavar="DIR")
@flag("--disk-cache-size", "The most that the folder may hold; by default 10GiB.", type=size)
@flag(
    "--remote-cache",
    "Also cache in Valkey or Redis, which replicas can share. If the URL has a password, give "
    "it as KVLENS_REMOTE_CACHE: other users can read a command line.",
    metavar="URL",
)
@flag("--always-load", "Load from those three even when computing would be quicker.", is_flag=True)
@flag("--tensor-parallel-size", "Devices that share each layer.", type=POSITIVE)
@flag(
    "--decode-context-parallel-size",
    "Of those, how many share a sequence's KV in place of copying it.",
    type=POSITIVE,
)
@flag("--kv-events-config", "Publish KV events over ZeroMQ, as vLLM does.", metavar="JSON")
@flag(
    "--stall-timeout",
    "Seconds with no progress before /health fails; by default 30, or more if steps are slow.",
    type=click.FloatRange(0, min_open=True),
)
@flag(
    "--stream-interval-ms",
    "The least time between chunks with 16 streams or more; 0 sends each step's.",
    type=click.IntRange(0, 1000),
)
@flag("--speculator", "auto, off, ngram, or an EAGLE-3 head: a Hugging Face id or a folder.")
@flag(
    "--num-speculative-tokens",
    "Tokens in each draft; by default it adapts.",
    type=click.IntRange(1, MAX_DRAFT_TOKENS),
)
def serve(model: str, **flags: Any) -> None:
    """Serve MODEL, a Hugging Face id or a folder."""
    from kvlens.app.hub import model_folder, speculator_folder  # slow, so only for this command

    configure_logging()
    if flags["cache_memory"] is not None and flags["cache_tokens"] is not None:
        raise click.UsageError("Give either --cache-memory or --cache-tokens.")
    if flags["disk_cache_size"] is not None and flags["disk_cache"] is None:
        raise click.UsageError("--disk-cache-size needs --disk-cache.")
    engine_flags = {name: flags.pop(name) for name in flags.keys() & ENGINE_DEFAULTS.keys()}
    given = {name: value for name, value in engine_flags.items() if value is not None}
    try:
        if follow(model):
            return
        settings = Settings(keys=Keys(flags.pop("api_key"), flags.pop("api_keys_file")), **flags)
        port = bind(settings)
        log.info("Loading %s", model)
        folder = model_folder(model, with_weights=given["load_format"] != "dummy")
        if given["speculator"] not in SPECULATORS:
            given["speculator"] = str(speculator_folder(given["speculator"]))
        config = EngineConfig(str(folder), **given)
        if not launch(settings.served_model_name or model, settings, config, port):
            raise click.ClickException("The engine died.")
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        pass
