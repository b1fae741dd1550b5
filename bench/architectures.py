"""Two layers of each architecture at a real model's width, over HTTP, beside the processor's limit.

    python bench/architectures.py [SHAPE ...] [-- FLAG ...]

Weights are random, and the vocabulary is SmolLM2's. For each matrix, the limit is the longer of its
arithmetic and of reading it in 16 bits. It leaves attention and recurrence out.
"""

import os
import shutil
import sys
import tempfile
from typing import Any

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would slow the server

import hardware
import torch
from gpu import model_config
from serving import COMPLETIONS, SMOL, Server, passage, print_table, serving, tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from kvlens.app.hub import model_folder

SHAPES = ["gpt2", "0.6b", "8b", "gemma-3-1b", "gemma-3-27b", "qwen3-30b-a3b", "gpt-oss-20b"]
SHAPES += ["granite-4-h-tiny", "deepseek-v2-lite"]
PROMPT, DECODED, STREAMS = 512, 12, 16


def two_layers(shape: str) -> Any:
    config = AutoConfig.for_model(shape) if shape == "gpt2" else model_config(shape)
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[0], next((k for k in kinds if k != kinds[0]), kinds[0])]
    config.num_hidden_layers, config.vocab_size = 2, tokenizer().get_vocab_size()
    config.bos_token_id = config.eos_token_id = config.pad_token_id = 0
    return config


def least_seconds(config: Any, limits: hardware.Limits, rows: int, logit_rows: int) -> float:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head = config.vocab_size * config.hidden_size
    seconds = limits.seconds(2 * head * logit_rows, 2 * head)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.numel() != head and "wpe" not in name:
            routed = weight.ndim == 3 and "conv" not in name
            chance = config.num_experts_per_tok / len(weight) if routed else 1
            seconds += 2 * weight.numel() * limits.seconds(chance * rows, 1 - (1 - chance) ** rows)
    return seconds


def step_milliseconds(server: Server, streams: int) -> float:
    body = {"prompt": [passage(8) for _ in range(streams)], "ignore_eos": True}
    server.milliseconds(COMPLETIONS, body | {"max_tokens": 1})
    short, long = (body | {"max_tokens": count} for count in (1, 1 + DECODED))
    return (
        server.milliseconds(COMPLETIONS, long) - server.milliseconds(COMPLETIONS, short)
    ) / DECODED


def row(shape: str, flags: list[str]) -> list[str]:
    config = two_layers(shape)
    with tempfile.TemporaryDirectory() as folder:
        for path in model_folder(SMOL, with_weights=False).glob("tokenizer*.json"):
            shutil.copyfile(path, f"{folder}/{path.name}")
        config.save_pretrained(folder)
        plain = "--load-format dummy --speculator off --cache-memory 1GiB --max-model-len 1024"
        with serving(folder, *plain.split(), *flags) as server:
            bodies = ({"prompt": passage(PROMPT), "max_tokens": 1} for _ in range(2))
            times = [min(server.milliseconds(COMPLETIONS, body) for body in bodies)]
            times += [min(step_milliseconds(server, n) for _ in range(2)) for n in (1, STREAMS)]
    limits = hardware.measure()  # each time, since a shared machine's bandwidth drifts
    steps = (PROMPT, 1), (1, 1), (STREAMS, STREAMS)
    shares = (
        least_seconds(config, limits, *step) * 1e3 / ms
        for step, ms in zip(steps, times, strict=True)
    )
    cells = (f"{ms:,.1f} ({share:.0%})" for ms, share in zip(times, shares, strict=True))
    return [f"{shape} (`{config.model_type}`)", *cells]


def main(*arguments: str) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    shapes, flags = arguments[:end], list(arguments[end + 1 :])
    head = ["ms, and the limit's share", f"{PROMPT}-token prompt", "1 stream", f"{STREAMS} streams"]
    print_table(head, (row(shape, flags) for shape in shapes or SHAPES))


if __name__ == "__main__":
    main(*sys.argv[1:])
