"""Compiles, with no GPU, every kernel that some models would launch on a card.

    python -m support.compile_kernels 90 [SHAPE[:int8] ...]

It builds real engines' decoders on the meta device, so kernels get the arguments that they would
on that card. It prints a JSON line for each. TRITON_INTERPRET must not be set. Shapes
from bench/gpu.py, if any are named, are compiled for every size of batch in place of MODELS.
"""

import json
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from kvlens.engine.build import compile_kernels
from kvlens.model.architectures import ARCHITECTURES
from kvlens.model.batch import Batch
from kvlens.model.decoder import Decoder, Weights
from kvlens.model.layers import Attention
from kvlens.model.layout import Layout
from kvlens.model.loader import Loader
from kvlens.model.ops.cuda.ops import CudaOps
from kvlens.model.spec import Shard
from kvlens.model.storage import Frames
from support.ops import layout_of

# compute capability: (processors, shared bytes), of an A100, an L40S and an H100
CARDS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10)}
BENCH = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "gpu.py"))
ODD = {"hidden_size": 75, "num_attention_heads": 5, "head_dim": 10, "hidden_act": "gelu"}
OTHER_SHAPES = {
    "gpt2": AutoConfig.for_model("gpt2"),
    "odd": AutoConfig.for_model("llama", **ODD, intermediate_size=77, vocab_size=331),
}
MOST_ROWS, MAX_TOKENS = 2048, 2048
# (shape, dtype, the sizes of batch, or None for all). int8 is bfloat16, quantised.
MODELS = [
    ("8b", torch.bfloat16, None),
    ("0.6b", torch.float32, [1, 2]),
    ("gpt2", torch.bfloat16, [1]),
    ("odd", torch.bfloat16, [1]),
    ("gpt-oss-20b", torch.bfloat16, [1, MOST_ROWS]),
    ("gemma-3-1b", torch.bfloat16, [1]),
    ("gemma-3-1b", torch.float32, [1]),
    ("granite-4-h-small", torch.bfloat16, [1]),
    ("deepseek-v2-6-layers", torch.bfloat16, [1]),
    ("gpt-oss-20b", torch.int8, [1, MOST_ROWS]),
]
# (shape, dtype, the ranks that share a context), of which only attention is compiled
ATTENTION = [
    ("deepseek-v2-lite", torch.bfloat16, 2),
    ("deepseek-v2-lite", torch.float32, 1),
    ("gpt-oss-20b", torch.bfloat16, 2),
]


class AbsentCard:
    name, place = "absent", torch.device("meta")

    def __init__(self, capability):
        self.processors, self.shared_bytes = CARDS[capability]

    def upload(self, values):
        return values.to(self.place)

    def capture(self, work):
        return work

    def read(self, name, *shape):
        return torch.empty(shape, device=self.place)

    def has(self, name):
        return False


def spec_and_ops(name, dtype, card):
    config = OTHER_SHAPES.get(name) or BENCH["model_config"](name)
    spec = ARCHITECTURES[config.model_type][1](config)
    spec = replace(spec, layers=spec.layers[:6:5])  # in every hybrid, one of each kind
    with mock.patch.object(torch.Tensor, "equal", return_value=True):  # keep every tile
        return spec, CudaOps(dtype, card)


def attend_and_merge(model, ops, ranks):
    spec = replace(model.layers[0].mixer, shard=Shard(0, ranks))
    heads = Attention(spec, Loader(ops.device, ops, MAX_TOKENS)).heads
    batch = Batch(layout_of(ops, [spec], MAX_TOKENS), 1, 1)
    qkv = ops.buffer(1, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, torch.float32)
    parts = ops.buffer(ranks, spec.heads * (spec.value_dim + 1), torch.float32)[:, None]
    plan = ops.plan_attention(batch, 1, spec, batch.tables[0])
    ops.attend(qkv, heads, ops.kv_pages([spec], 64, 16)[0], plan, parts[0])
    out = ops.buffer(1, spec.heads * spec.value_dim, ops.dtype)
    ops.merge_attention(parts, spec.value_dim, out)


def compile_all(capability, models, attention):
    kernels, card, run = {}, AbsentCard(capability), JITFunction.run

    def only_compile(function, *arguments, warmup, **settings):
        kernel = run(function, *arguments, warmup=True, **settings)
        kernels[kernel.hash] = kernel

    absent = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", capability, 32)})
    driver.set_active(absent)
    with mock.patch.object(JITFunction, "run", only_compile):
        for name, dtype, sizes in models:
            loader = partial(Loader, quantized=dtype == torch.int8)
            spec, ops = spec_and_ops(name, torch.bfloat16 if dtype == torch.int8 else dtype, card)
            rows, taps = max(sizes or [MOST_ROWS]), frozenset([len(spec.layers)])
            batch = Batch(Layout(spec, ops, 16, MAX_TOKENS), rows, min(rows, 256))
            ops.logit_rows = 1 if sizes else ops.logit_rows
            decoder = Decoder(Weights(spec, card, ops, MAX_TOKENS, loader), batch)
            decoder.sizes = sizes or decoder.sizes
            decoder.attach(Frames(batch.layout, 64).tensor, taps)
            compile_kernels(decoder, taps)
        for name, dtype, ranks in attention:
            attend_and_merge(*spec_and_ops(name, dtype, card), ranks)
    return list(kernels.values())


def stack_bytes(kernel):
    """What each thread keeps in memory for want of registers."""
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    capability, shapes = int(sys.argv[1]), (name.partition(":") for name in sys.argv[2:])
    named = [(name, getattr(torch, dtype or "bfloat16"), None) for name, _, dtype in shapes]
    for kernel in compile_all(capability, named or MODELS, [] if named else ATTENTION):
        spare = CARDS[capability][1] - kernel.metadata.shared
        facts = {"name": kernel.name, "spare_shared_bytes": spare}
        sizes = {"stack_bytes": stack_bytes(kernel), "cubin_bytes": len(kernel.asm["cubin"])}
        print(json.dumps(facts | sizes))
