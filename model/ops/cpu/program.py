"""Kernel calls from Python: compiling, passing arguments, and keeping a list of calls to replay.

A kernel is `kernel(arguments, worker)`, where `arguments` points to a NamedTuple. In Python its
fields are numbers and tensors; the kernel sees each tensor as a pointer to its first element.
"""

import logging
import struct
import time
from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from kvlens.model.host import allocate
from kvlens.model.ops.cpu import team
from kvlens.model.ops.cpu.jit import OPTIONS

log = logging.getLogger(__name__)

Kernel = Callable[[Any, team.Worker], None]
Step = Callable[[int], None]  # takes the number of rows
SCRATCH_BYTES = 64 << 20  # for each thread; the sampler needs most, 12 bytes a vocabulary entry
FIELD_TYPES = {
    int: types.int64,
    bool: types.int64,
    float: types.float64,
    torch.bfloat16: types.CPointer(types.uint16),
    torch.float32: types.CPointer(types.float32),
    torch.float64: types.CPointer(types.float64),
    torch.int8: types.CPointer(types.int8),
    torch.int16: types.CPointer(types.int16),
    torch.int32: types.CPointer(types.int32),
    torch.int64: types.CPointer(types.int64),
}


class Call:
    """A kernel, and its arguments laid out as compiled code reads them."""

    def __init__(self, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        self._tensors = arguments  # kept alive for as long as their addresses are
        kinds: Any = tuple(a.dtype if isinstance(a, torch.Tensor) else type(a) for a in arguments)
        compiled, layout = _compile(kernel, type(arguments), kinds)
        words = (a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments)
        self._words = np.frombuffer(layout.pack(*words), np.int64)
        self.addresses = compiled.address, self._words.ctypes.data


class Program:
    def __init__(self, calls: list[Call], threads: "Threads") -> None:
        self._calls, self._workers = calls, threads.workers
        self._addresses = np.array([call.addresses for call in calls], np.int64)
        words = len(calls) * (len(self._workers) + 1) * team.CACHE_LINE_WORDS
        self._counters = np.empty(words, np.int64)
        self._counters_address = self._counters.ctypes.data

    def __call__(self, rows: int) -> None:
        self._counters.fill(0)
        team.run(self._addresses, rows, self._counters_address, self._workers)


class Threads:
    """The state of a team. Only one program may run on it at a time."""

    def __init__(self, count: int) -> None:
        count = min(count, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(count)
        self._scratch = allocate((count, SCRATCH_BYTES), torch.uint8)
        memory = allocate((count * team.WORKER.itemsize,), torch.uint8)
        self.workers = memory.numpy().view(team.WORKER)
        self.workers["thread"], self.workers["threads"] = range(count), count
        self.workers["scratch"] = [row.data_ptr() for row in self._scratch]


def link(recording: list[Call | Step], threads: Threads) -> Step:
    """Each run of kernels becomes a program. No thread is in one while a Python step runs."""
    steps: list[Step] = []
    for is_kernel, entries in groupby(recording, lambda entry: isinstance(entry, Call)):
        run: list[Any] = list(entries)
        steps += [Program(run, threads)] if is_kernel else run

    def in_turn(rows: int) -> None:
        for step in steps:
            step(rows)

    return steps[0] if len(steps) == 1 else in_turn


@cache
def _compile(kernel: Kernel, named: type, kinds: tuple[Any, ...]) -> tuple[Any, struct.Struct]:
    fields = types.BaseTuple.from_types([FIELD_TYPES[kind] for kind in kinds], named)
    signature = types.void(types.CPointer(fields), numba.from_dtype(team.WORKER))
    start = time.perf_counter()
    compiled = numba.cfunc(signature, cache=True, **OPTIONS)(kernel)
    if not compiled.cache_hits:
        seconds = time.perf_counter() - start
        log.info("Compiled the %s kernel in %.1f s (first start only)", kernel.__name__, seconds)
    return compiled, struct.Struct("".join("d" if kind is float else "q" for kind in kinds))
