"""kvlens's matrix products beside torch's, with both limited to AVX2: `python bench/avx2.py`.

torch runs in float32, its faster dtype there. Each side goes round 512 MiB of its weights, so that
none is read from a cache.
"""

import os
import timeit
from collections.abc import Iterator

os.environ |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
os.environ |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
os.environ |= {"ATEN_CPU_CAPABILITY": "avx2"}

import torch
from serving import print_table

from kvlens.model.host import usable_cores
from kvlens.model.int8 import quantize
from kvlens.model.ops.cpu.ops import CpuOps

SHAPES, ROWS, WEIGHTS = ((3072, 576), (4096, 4096)), (1, 16, 256), 1 << 27


def speed_ups(outputs: int, inputs: int) -> Iterator[list[str]]:
    weight = torch.randn(outputs, inputs)
    copies = [weight.clone() for _ in range(WEIGHTS // weight.numel())]
    sides = []
    for dtype, stored in (
        (torch.float32, weight),
        (torch.bfloat16, weight),
        (torch.bfloat16, quantize(weight)),
    ):
        ops = CpuOps(dtype, usable_cores())
        sides.append((ops, [ops.matrix(stored, None) for _ in copies]))
    x, out = (ops.buffer(max(ROWS), width, torch.float32).normal_() for width in (inputs, outputs))

    def seconds(rows: int, ops: CpuOps | None = None, matrices: list = copies) -> float:
        def products(_: int) -> None:
            for matrix in matrices:
                ops.linear(x, matrix, out) if ops else torch.nn.functional.linear(x[:rows], matrix)

        run = ops.record(products, max(ROWS)) if ops else products
        return min(timeit.repeat(lambda: run(rows), number=1, repeat=3)) / len(matrices)

    for rows in ROWS:
        theirs = seconds(rows)
        ratios = (f"{theirs / seconds(rows, *side):.2f}x" for side in sides)
        yield [
            f"{rows} x {inputs} x {outputs}",
            f"{2 * rows * weight.numel() / theirs / 1e9:.0f}",
            *ratios,
        ]


if __name__ == "__main__":
    head = ["Rows x inputs x outputs", "torch, GFLOP/s", "float32", "bfloat16", "int8"]
    print_table(head, (row for shape in SHAPES for row in speed_ups(*shape)))
