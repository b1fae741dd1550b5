"""Compiles, with no GPU, every kernel that some models would launch on a card.

    python -m support.compile_kernels 90

It builds real engines' decoders on the meta device, so kernels get the arguments that they would
on that card. It prints a JSON line for each. TRITON_INTERPRET must not be set.
"""

import json
import sys
from unittest import mock

import torch
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from kvlens.engine.build import compile_kernels
from kvlens.model.architectures import ARCHITECTURES
from kvlens.model.batch import Batch
from kvlens.model.decoder import Decoder, Weights
from kvlens.model.layout import Layout
from kvlens.model.ops.cuda.ops import CudaOps
from kvlens.model.storage import Frames

# compute capability: (processors, shared bytes), of an A100, an L40S and an H100
CARDS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10)}
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_key_value_heads": 8, "head_dim": 128}
ODD = {"hidden_size": 75, "num_attention_heads": 5, "head_dim": 10, "hidden_act": "gelu"}
# (model_type, config, dtype, most rows)
MODELS = [
    ("llama", LLAMA_8B, torch.bfloat16, 2048),
    ("qwen3", QWEN | {"num_attention_heads": 16}, torch.float32, 2),
    ("gpt2", {}, torch.bfloat16, 1),
    ("llama", ODD | {"intermediate_size": 77, "vocab_size": 331}, torch.bfloat16, 1),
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


def compile_all(capability):
    kernels, card, run = {}, AbsentCard(capability), JITFunction.run

    def only_compile(function, *arguments, warmup, **settings):
        kernel = run(function, *arguments, warmup=True, **settings)
        kernels[kernel.hash] = kernel

    absent = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", capability, 32)})
    driver.set_active(absent)
    with mock.patch.object(JITFunction, "run", only_compile):
        for kind, fields, dtype, rows in MODELS:
            config = AutoConfig.for_model(kind, num_hidden_layers=1, **fields)
            spec = ARCHITECTURES[kind][1](config)
            with mock.patch.object(torch.Tensor, "equal", return_value=True):  # keep every tile
                ops = CudaOps(dtype, card)
            ops.logit_rows = min(rows, ops.logit_rows)
            batch = Batch(Layout(spec, ops, 16, 1024), rows, min(rows, 256))
            decoder = Decoder(Weights(spec, card, ops, 1024), batch)
            decoder.attach(Frames(batch.layout, 64).tensor, frozenset([1]))
            compile_kernels(decoder, frozenset([1]))
    return list(kernels.values())


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for kernel in compile_all(capability):
        spare = CARDS[capability][1] - kernel.metadata.shared
        facts = {"name": kernel.name, "spare_shared_bytes": spare}
        print(json.dumps(facts | {"cubin_bytes": len(kernel.asm["cubin"])}))
