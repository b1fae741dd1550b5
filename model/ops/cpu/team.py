"""Threads that run a list of kernels together, with no Python in between.

Every thread calls every kernel, and the kernel loops over `take_job`. A thread takes its own share
of the jobs first and then what is left of the others', so one that starts late, or loses its core
to another process, delays nobody by more than the job that it holds.

So a thread may enter a kernel that the others have long left. What it reads outside a job, the
number of jobs above all, must never be in memory that a later kernel of the program rewrites.
"""

from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from kvlens.model.ops.cpu.jit import OPTIONS, Pointer, Value, inlined, intrinsic, subroutine
from kvlens.model.ops.cpu.simd import INT, emit_call, pointer_to, size_of

CACHE_LINE_WORDS = 8
SPINS_BEFORE_YIELD = 4000
WORKER = np.dtype(
    [
        (name, np.int64)
        for name in (
            "rows",  # in this run of the program
            "thread",
            "threads",
            "scratch",  # the address of this thread's unused scratch memory
            "counters",  # the address of this kernel's: jobs taken from each share, jobs finished
            "shares_emptied",
            "jobs_taken",
            "job",
        )
    ]
)
Worker: TypeAlias = Any  # a WORKER record


@intrinsic
def _atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    signature = types.int64(pointer, types.int64)
    return signature, lambda c, b, s, a: b.atomic_rmw("add", a[0], a[1], "acq_rel")


@intrinsic
def _atomic_load(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda c, b, s, a: b.load_atomic(a[0], "acquire", 8)


@intrinsic
def _yield_core(_: Any) -> Any:
    return types.int32(), lambda c, b, s, a: emit_call(b, "sched_yield", INT)


@intrinsic
def _call(_: Any, kernel: Any, arguments: Any, worker: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Value:
        kind = ir.FunctionType(ir.VoidType(), [a[2].type, a[2].type])
        b.call(b.inttoptr(a[0], kind.as_pointer()), [b.inttoptr(a[1], a[2].type), a[2]])

    return types.none(kernel, arguments, worker), emit


@inlined
def scratch(worker: Worker, count: int, like: Any) -> Pointer:
    """Room for `count` values of the type of `like`, until the kernel returns."""
    start = pointer_to(worker.scratch, like)
    worker.scratch += (count * size_of(like) + 63) // 64 * 64
    return start


@subroutine
def take_job(worker: Worker, jobs: int) -> bool:
    """Set worker.job to one of range(jobs) that nobody else gets. False once all are finished."""
    counters = pointer_to(worker.counters, worker.counters)
    while worker.shares_emptied < worker.threads:
        owner = (worker.thread + worker.shares_emptied) % worker.threads
        first, end = jobs * owner // worker.threads, jobs * (owner + 1) // worker.threads
        taken = counters + owner * CACHE_LINE_WORDS
        if first + _atomic_load(taken) < end:
            worker.job = first + _atomic_add(taken, 1)
            if worker.job < end:
                worker.jobs_taken += 1
                return True
        worker.shares_emptied += 1
    finished = counters + worker.threads * CACHE_LINE_WORDS
    _atomic_add(finished, worker.jobs_taken)
    spins = 0
    while _atomic_load(finished) < jobs:
        spins += 1
        if spins > SPINS_BEFORE_YIELD:
            _yield_core()
    return False


@subroutine
def _work(calls: NDArray[np.int64], counters: int, worker: Worker) -> None:
    scratch_start = worker.scratch
    for index in range(len(calls)):
        worker.counters = counters + index * (worker.threads + 1) * CACHE_LINE_WORDS * 8
        worker.shares_emptied = worker.jobs_taken = 0
        _call(calls[index, 0], calls[index, 1], worker)
        worker.scratch = scratch_start


def _run(calls: NDArray[np.int64], rows: int, counters: int, workers: NDArray[np.void]) -> None:
    """Run (kernel address, arguments address) pairs in order. The counters must be zero."""
    for thread in numba.prange(len(workers)):
        workers[thread].rows = rows
        _work(calls, counters, workers[thread])


run = numba.njit(parallel=True, nogil=True, cache=True, error_model=OPTIONS["error_model"])(_run)
