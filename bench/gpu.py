"""Checks and times the engine on a GPU, beside transformers and the card's own limits.

    python bench/gpu.py [--models 8b 0.6b] [--modes eager compiled continuous]

Weights are random, so it needs no network, and it calls the engine with no HTTP. It prints
Markdown for docs/gpu.md, and exits with 1 if a check fails. `--models tiny --device cpu` tries the
script itself.
"""

import argparse
import gc
import itertools
import logging
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from kvlens.engine.build import build_engine
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import HiddenQuery, Request, Sampling, Stops, Update
from kvlens.model.checkpoint import DummyCheckpoint

FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {  # model_type, FIELDS, head_dim, vocab_size, tied
    "8b": ("llama", (4096, 14336, 32, 32, 8), 128, 128256, False),  # Llama-3.1-8B
    "0.6b": ("qwen3", (1024, 3072, 28, 16, 8), 128, 151936, True),  # Qwen3-0.6B
    "tiny": ("qwen3", (32, 64, 2, 2, 1), 16, 1000, True),
    "gpt-oss-20b": ("gpt_oss", (2880, 2880, 24, 64, 8), 64, 201088, False),
    "gemma-3-1b": ("gemma3_text", (1152, 6912, 26, 4, 1), 256, 262144, True),
    "gemma-3-27b": ("gemma3_text", (5376, 21504, 62, 32, 16), 128, 262208, True),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 6144, 48, 32, 4), 128, 151936, False),
    "granite-4-h-tiny": ("granitemoehybrid", (1536, 512, 40, 12, 4), 128, 100352, True),
    "granite-4-h-small": ("granitemoehybrid", (4096, 768, 40, 32, 8), 128, 100352, True),
    "deepseek-v2-lite": ("deepseek_v2", (2048, 10944, 27, 16, 16), 64, 102400, False),
    # DeepSeek-V2 has 60 layers, which no one card holds.
    "deepseek-v2-6-layers": ("deepseek_v2", (5120, 12288, 6, 128, 128), 64, 102400, False),
}


def experts(count: int, chosen: int, **others: Any) -> dict[str, Any]:
    return {"num_local_experts": count, "num_experts_per_tok": chosen, **others}


GRANITE = {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "mamba_d_state": 128}
DEEPSEEK = {"num_experts_per_tok": 6, "n_shared_experts": 2, "first_k_dense_replace": 1}
# The rest of the config of each model with windows, experts or states. These run with no rival.
MORE_FIELDS = {
    "gpt-oss-20b": experts(32, 4, sliding_window=128, max_position_embeddings=131072),
    "gemma-3-1b": {"sliding_window": 512},
    "gemma-3-27b": {"sliding_window": 1024, "query_pre_attn_scalar": 168},
    "qwen3-30b-a3b": experts(128, 8, moe_intermediate_size=768, norm_topk_prob=True),
    "granite-4-h-tiny": experts(64, 6, shared_intermediate_size=1024, mamba_n_heads=48, **GRANITE),
    "granite-4-h-small": experts(
        72, 10, shared_intermediate_size=1536, mamba_n_heads=128, **GRANITE
    ),
    "deepseek-v2-lite": dict(
        DEEPSEEK, n_routed_experts=64, moe_intermediate_size=1408, q_lora_rank=None
    ),
    "deepseek-v2-6-layers": dict(
        DEEPSEEK,
        n_routed_experts=160,
        moe_intermediate_size=1536,
        topk_method="group_limited_greedy",
        n_group=8,
        topk_group=3,
    ),
}
CONTEXT, ROUNDS, DECODED = 8192, 3, 64
Prompts = list[list[int]]
Generate = Callable[[Prompts, int], object]
_random = random.Random(0)


def text(length: int) -> list[int]:
    return _random.choices(range(1000), k=length)


PROBE = text(600)  # its final states are compared


@dataclass(frozen=True)
class Workload:
    prompts: int
    own_tokens: int
    new_tokens: int
    common_tokens: int = 0
    warm: bool = False  # the common tokens were seen before
    decode_only: bool = False  # leave out the time to the first token

    def seconds(self, generate: Generate) -> float:
        def timed(new_tokens: int) -> float:
            common = text(self.common_tokens)
            prompts = [common + text(self.own_tokens) for _ in range(self.prompts)]
            if self.warm:
                generate([common], 1)
            return clock(partial(generate, prompts, new_tokens))

        def one_round() -> float:
            return timed(self.new_tokens) - (timed(1) if self.decode_only else 0)

        one_round()  # compiles
        return statistics.median(one_round() for _ in range(ROUNDS))


WORKLOADS = {
    "prefill": Workload(4, 2048, 1),
    **{f"decode {n}": Workload(n, 64, 1 + DECODED, decode_only=True) for n in (1, 32, 256)},
    "shared prefix": Workload(32, 32, 32, common_tokens=2048),
    "warm first token": Workload(1, 16, 1, common_tokens=4096, warm=True),
}


def clock(work: Callable[[], object]) -> float:
    synchronize = torch.get_device_module().synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def hardware_limits(device: str) -> tuple[float, float]:
    """Bytes a second, read plus written, of a copy; and operations a second of a product."""
    size = 8192 if device == "cuda" else 128
    source, target = torch.zeros(2, size * size * 16, dtype=torch.uint8, device=device)
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)

    def best(work: Callable[[], object]) -> float:
        return min(clock(lambda: [work() for _ in range(10)]) for _ in range(5)) / 10

    return 2 * len(source) / best(lambda: target.copy_(source)), 2 * size**3 / best(lambda: a @ b.T)


class Ours:
    def __init__(self, config: Any, device: str, **changes: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            settings = {"load_format": "dummy", "max_model_len": CONTEXT, "cache_tokens": 1 << 17}
            settings |= changes
            # Random weights repeat themselves, so drafts would flatter the times.
            self.engine = build_engine(EngineConfig(folder, device, speculator="off", **settings))
        self._ids = itertools.count()

    def generate(self, prompts: Prompts, new_tokens: int, **fields: Any) -> list[Update]:
        ids, whole = [next(self._ids) for _ in prompts], {}
        for id, prompt in zip(ids, prompts, strict=True):
            self.engine.submit(Request(id, prompt, Stops(new_tokens), **fields))
        while self.engine.busy:
            for update in self.engine.step():
                assert update.finish_reason != "error", update.stop_reason
                update.merge_into(whole)
        return [whole[id] for id in ids]

    def final_states(self, prompt: list[int]) -> Tensor:
        final = self.engine.info.layers
        rows = self.generate([prompt], 0, hidden=HiddenQuery((final,)))[0].hidden[final]
        return torch.frombuffer(bytearray(rows.data), dtype=torch.bfloat16).view(rows.shape)

    def is_exact(self) -> bool:
        """Cold, then warm, then resumed inside a block among 100 others."""
        prompt, fields = text(1000), {"logprobs": 5, "prompt_logprobs": 1}
        fields |= {"hidden": HiddenQuery((self.engine.info.layers,))}
        fields |= {"sampling": Sampling(temperature=1.0, top_p=0.9, seed=1)}
        updates = [self.generate([prompt], 32, **fields)[0] for _ in range(2)]
        self.engine.cache.clear()
        self.generate([prompt[:700]], 1)
        updates.append(self.generate([prompt, *map(text, range(1, 101))], 32, **fields)[0])
        first, *others = ((u.tokens, u.scores, u.prefill.scores, u.hidden) for u in updates)
        hits = [update.prefill.cached_tokens for update in updates]
        return hits == [0, 1000, 700] and others == [first, first]

    def times(self) -> dict[str, float]:
        return {label: workload.seconds(self.generate) for label, workload in WORKLOADS.items()}

    def hidden_cache_cost(self, workload: Workload) -> float:
        """How much longer it takes than with hidden states neither downloaded nor stored."""
        runner = self.engine.runner
        device, download = runner.decoder.ops.device, runner.decoder.ops.device.download
        with (
            mock.patch.object(
                runner, "land", lambda f: [s for s in f.spans if not s.lease.released]
            ),
            mock.patch.object(
                device, "download", lambda x: x if x.is_floating_point() else download(x)
            ),
        ):
            without = workload.seconds(self.generate)
        self.engine.cache.clear()
        return workload.seconds(self.generate) / without - 1


@dataclass
class Theirs:
    """transformers, on the same weights."""

    config: Any
    device: str
    dtype: torch.dtype
    model: Any = field(init=False)

    def __post_init__(self) -> None:
        with torch.device(self.device):
            self.model = transformers.AutoModelForCausalLM.from_config(
                self.config, dtype=self.dtype
            )
        read = DummyCheckpoint(torch.device(self.device)).read
        for name, weight in self.model.eval().named_parameters():
            weight.data.copy_(read(name.removeprefix("model."), *weight.shape))

    @torch.no_grad()
    def final_states(self, prompt: list[int]) -> Tensor:
        ids = torch.tensor([prompt], device=self.device)
        return self.model.model(ids).last_hidden_state[0].float().cpu()

    def generate(self, mode: str, prompts: Prompts, new_tokens: int) -> None:
        settings = transformers.GenerationConfig(max_new_tokens=new_tokens, pad_token_id=0)
        if mode == "continuous":
            settings.eos_token_id = -1
            # Its cache and graphs are kept from call to call, as ours are.
            share = 0.5 if self.device == "cuda" else 0.05
            pool = transformers.ContinuousBatchingConfig(max_memory_percent=share)
            results = self.model.generate_batch(prompts, settings, pool, persistent_manager=True)
            lengths = [len(result.generated_tokens) for result in results.values()]
        else:
            # On a GPU, a static cache turns on torch.compile and CUDA graphs.
            settings.cache_implementation = "static" if mode == "compiled" else None
            ids = torch.tensor(prompts, device=self.device)
            output = self.model.generate(ids, settings, attention_mask=torch.ones_like(ids))
            lengths = [len(row) - ids.shape[1] for row in output]
        assert lengths == [new_tokens] * len(prompts), "it generated too few tokens"

    def fastest(self, workload: Workload, modes: list[str]) -> tuple[float, str]:
        times = {}
        for mode in modes:
            try:
                times[mode] = workload.seconds(partial(self.generate, mode))
            except Exception as error:
                print(f"transformers' {mode} mode failed: {error!r:.200}", file=sys.stderr)
            self.model.destroy_cached_continuous_batching_manager()
            torch.compiler.reset()
            release_memory()
        return min(
            ((seconds, mode) for mode, seconds in times.items()), default=(torch.nan, "none")
        )


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def work_done(config: Any) -> tuple[float, float]:
    """The operations of the prefill workload, and the bytes that decode at batch 1 reads."""
    c, prefill, decode = config, WORKLOADS["prefill"], WORKLOADS["decode 1"]
    queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    layer = c.hidden_size * (2 * queries + 2 * keys + 3 * c.intermediate_size)
    per_token = c.num_hidden_layers * 2 * (layer + queries * prefill.own_tokens)
    context = 2 * keys * (decode.own_tokens + DECODED / 2)
    per_step = 2 * (c.num_hidden_layers * (layer + context) + c.vocab_size * c.hidden_size)
    return per_token * prefill.prompts * prefill.own_tokens, per_step * DECODED


def model_config(name: str) -> Any:
    kind, sizes, head_dim, vocab_size, tied = SHAPES[name]
    fields = dict(zip(FIELDS.split(), sizes, strict=True), max_position_embeddings=CONTEXT)
    return transformers.AutoConfig.for_model(
        kind,
        **fields | MORE_FIELDS.get(name, {}),
        head_dim=head_dim,
        vocab_size=vocab_size,
        tie_word_embeddings=tied,
        eos_token_id=None,
    )


def distance(rows: Tensor, wanted: Tensor) -> float:
    return ((rows.float() - wanted).norm(dim=1) / wanted.float().norm(dim=1)).mean().item()


def measure_int8(start: Callable[..., Ours], wide_seconds: dict[str, float], wide: Tensor) -> bool:
    """Beside the times and the final states that the same model has in bfloat16."""
    ours = start(quantization="int8")
    exact, error = ours.is_exact(), distance(ours.final_states(PROBE), wide)
    print(f"\nIn int8:\n\n- Exact: {exact}\n- Distance from bfloat16: {error:.1e}")
    print("\n| Workload | int8, ms | Speed-up over bfloat16 |\n|---|---|---|")
    for label, own in ours.times().items():
        print(f"| {label} | {own * 1e3:.1f} | {wide_seconds[label] / own:.2f} |")
    del ours
    release_memory()
    return exact


def measure_alone(name: str, device: str) -> bool:
    """The pool takes the memory that is left, since these models' tokens differ much in size."""
    start = partial(Ours, model_config(name), device, cache_tokens=None)
    ours = start()
    exact, states, seconds = ours.is_exact(), ours.final_states(PROBE), ours.times()
    print(f"\n### {name}\n\n- Exact: {exact}\n\n| Workload | kvlens, ms |\n|---|---|")
    for label, own in seconds.items():
        print(f"| {label} | {own * 1e3:.1f} |")
    del ours
    release_memory()
    return measure_int8(start, seconds, states) and exact


def measure(name: str, device: str, modes: list[str], bandwidth: float, rate: float) -> bool:
    if name in MORE_FIELDS:
        return measure_alone(name, device)
    config = model_config(name)
    ours = Ours(config, device)
    exact, states = ours.is_exact(), ours.final_states(PROBE)
    print(f"\n### {name}\n\n- Exact: {exact}")
    seconds = ours.times()
    operations, read_bytes = work_done(config)
    print(f"- Prefill: {operations / seconds['prefill'] / rate:.0%} of the matrix rate")
    print(f"- Decode at batch 1: {read_bytes / seconds['decode 1'] / bandwidth:.0%} of bandwidth")
    for label in ("prefill", "decode 32"):
        print(f"- Hidden-state cache, on {label}: {ours.hidden_cache_cost(WORKLOADS[label]):+.1%}")
    del ours
    release_memory()

    wanted = Theirs(config, device, torch.float32).final_states(PROBE)
    release_memory()
    theirs = Theirs(config, device, torch.bfloat16)
    our_error, their_error = distance(states, wanted), distance(theirs.final_states(PROBE), wanted)
    print(f"- Distance from float32: {our_error:.1e}; transformers' bfloat16, {their_error:.1e}")
    print(
        "\n| Workload | kvlens, ms | transformers, ms | Its mode | Speed-up |\n" + "|---" * 5 + "|"
    )
    for label, workload in WORKLOADS.items():
        (rival, mode), own = theirs.fastest(workload, modes), seconds[label]
        print(f"| {label} | {own * 1e3:.1f} | {rival * 1e3:.1f} | {mode} | {rival / own:.2f} |")
    del theirs
    release_memory()
    exact &= measure_int8(partial(Ours, config, device), seconds, states)
    return exact and our_error <= their_error


def main() -> None:
    modes = ["eager", "compiled", "continuous"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["8b", "0.6b"])
    parser.add_argument("--modes", nargs="*", choices=modes, default=modes, help="transformers'")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    logging.getLogger("ContinuousBatchingLogger").addFilter(lambda r: r.levelno >= logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)
    bandwidth, rate = hardware_limits(options.device)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{card}: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.1f} TFLOP/s in bfloat16")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    passed = [
        measure(name, options.device, options.modes, bandwidth, rate) for name in options.models
    ]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
