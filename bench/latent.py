"""DeepSeek-V2-Lite's first two layers on the CPU, beside transformers.

    python bench/latent.py

Weights are random. transformers runs in float32; kvlens in that, and in bfloat16, its default.
"""

import os
import tempfile
import time
from collections.abc import Callable

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # as in the engine's process

import torch
from gpu import model_config, text
from transformers import AutoModelForCausalLM, DynamicCache

from kvlens.engine.build import build_engine
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import Request, Stops

PROMPT, DECODED = 2048, 16
Step = Callable[[], object]  # the prompt the first time, then a token each time


def ours(config: object, dtype: str) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        settings = {"load_format": "dummy", "speculator": "off", "cache_tokens": 2 * PROMPT}
        engine = build_engine(
            EngineConfig(folder, "cpu", dtype=dtype, max_model_len=2 * PROMPT, **settings)
        )
    engine.submit(Request(0, text(PROMPT), Stops(2 + DECODED)))

    def step() -> None:
        while not any(update.tokens for update in engine.step()):
            pass

    return step


def theirs(config: object) -> Step:
    with torch.device("meta"):  # its own initialisation takes far longer than the runs
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.to_empty(device="cpu").requires_grad_(False)
    for weight in (*model.parameters(), *model.buffers()):
        weight.uniform_(-0.035, 0.035)
    cache, ids = DynamicCache(config=config), torch.tensor([text(PROMPT)])

    def step() -> None:
        nonlocal ids
        ids = model(ids, cache=cache, logits_to_keep=1).logits.argmax(2)

    return step


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def times(step: Step) -> tuple[float, float]:
    return seconds(step), sorted(seconds(step) for _ in range(DECODED))[DECODED // 2]


def main() -> None:
    config = model_config("deepseek-v2-lite")
    config.num_hidden_layers, config.vocab_size = 2, 8192  # the output layer shrinks with the rest
    rival = times(theirs(config))
    print(f"| Engine | Prefill of {PROMPT} tokens, ms | The next tokens, ms each |\n|---|---|---|")
    print("| transformers, float32 |", *(f"{own * 1e3:.1f} |" for own in rival))
    for dtype in ("float32", "bfloat16"):
        pairs = zip(times(ours(config, dtype)), rival, strict=True)
        print(f"| kvlens, {dtype} |", *(f"{a * 1e3:.1f} ({b / a:.1f}x) |" for a, b in pairs))


if __name__ == "__main__":
    main()
