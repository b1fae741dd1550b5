"""The processor's own limits, on all its cores: `python bench/hardware.py`."""

import timeit
from typing import NamedTuple

import numba
import numpy as np
import torch

from kvlens.model.host import allocate, usable_cores
from kvlens.model.ops.cpu.jit import FEATURES, NATIVE_BFLOAT16
from kvlens.model.ops.cpu.simd import LANES, fma, lane_sum, load, pointer_to, splat

READ_BYTES, ROUNDS, STREAMS = 1 << 30, 10_000_000, 4
CHAINS = 10 if "avx512f" in FEATURES else 6  # enough to hide latency, and to fit in registers


class Limits(NamedTuple):
    operations: float  # a second
    bytes: float  # read in a second

    def seconds(self, operations: float, read_bytes: float) -> float:
        return max(operations / self.operations, read_bytes / self.bytes)


@numba.njit(parallel=True)
def _multiply(out: np.ndarray) -> None:
    for thread in numba.prange(len(out)):
        x = splat(out[thread])
        a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
        g, h, i, j = splat(7.0), splat(8.0), splat(9.0), splat(10.0)
        for _ in range(ROUNDS):
            a, b, c = fma(x, x, a), fma(x, x, b), fma(x, x, c)
            d, e, f = fma(x, x, d), fma(x, x, e), fma(x, x, f)
            if CHAINS > 6:
                g, h, i, j = fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j)
        out[thread] = lane_sum(a + b + c + d + e + f + g + h + i + j) * 0


@numba.njit(parallel=True)
def _read(address: int, out: np.ndarray) -> None:
    length = READ_BYTES // 4 // len(out) // STREAMS - 33 * LANES  # so that streams do not alias
    for thread in numba.prange(len(out)):
        start, total = pointer_to(address, out[0]) + thread * STREAMS * length, splat(0.0)
        for at in range(0, length, LANES):
            for stream in range(STREAMS):
                total = total + load(start + (stream * length + at))
        out[thread] = lane_sum(total) * 0


def measure() -> Limits:
    """bfloat16 instructions, where there are any, are taken to do twice float32's work."""
    out = np.zeros(usable_cores(), np.float32)
    memory = allocate((READ_BYTES // 4,), torch.float32).fill_(1)
    multiplying = min(timeit.repeat(lambda: _multiply(out), number=1, repeat=10))
    reading = min(timeit.repeat(lambda: _read(memory.data_ptr(), out), number=1, repeat=10))
    operations = len(out) * ROUNDS * CHAINS * LANES * 2 * (1 + NATIVE_BFLOAT16)
    return Limits(operations / multiplying, READ_BYTES / reading)


if __name__ == "__main__":
    limits = measure()
    print(f"{limits.operations / 1e9:.0f} GFLOP/s, {limits.bytes / 1e9:.0f} GB/s")
