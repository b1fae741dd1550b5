"""The devices that tests run on. Two stand in for a GPU, and are stricter than one."""

from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import torch

from kvlens.model.device import Host, Memory

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
INTERPRETER = pytest.param("interpreter", marks=pytest.mark.interpreter)
OP_DEVICES = ["cpu", INTERPRETER, CUDA]


class Lagging(Host):
    """The CPU, run as a GPU is: a step is in flight, and downloads are garbage until awaited."""

    asynchronous = True

    def __init__(self):
        self.pending, self.waits = [], 0

    def download(self, values):
        target = torch.empty(values.shape, dtype=values.dtype)
        target.view(torch.uint8).fill_(0xFF)
        self.pending.append((target, values.clone()))
        return target

    def fence(self):
        copies, self.pending = self.pending, []

        def wait():
            self.waits += 1
            for target, values in copies:
                target.copy_(values)

        return wait


def tensor_core_dot(builder, left, right, sums, *_):
    """16 steps of depth at a time. The interpreter's own uses BLAS, which treats rows unalike."""
    a, b = (np.ascontiguousarray(side.data, np.float32) for side in (left, right))
    total = sums.data
    for at in range(0, len(b), 16):
        terms = np.einsum("ik,kj->ij", a[:, at : at + 16], b[at : at + 16])
        total = total + terms.astype(total.dtype)  # float32 holds 16 products of int8 exactly
    return type(sums)(total, sums.dtype.scalar)


@cache
def prepare_interpreter():
    """Two chores take half its time and change no result: a check for overflow that reports only
    in debug mode, and patching the language anew for each call of a subroutine."""
    from triton.runtime import interpreter

    builder, patch_once = interpreter.interpreter_builder, cache(interpreter._patch_lang)

    def call(subroutine, *arguments, **settings):
        patch_once(subroutine.fn)
        return subroutine.rewrite()(*arguments, **settings)

    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = call
    interpreter.InterpreterBuilder.create_dot = tensor_core_dot


class Interpreted(Lagging):
    """A card for Triton's interpreter. Like a CUDA graph, a capture freezes launches' arguments."""

    name, processors, shared_bytes = "interpreter", 8, 227 << 10
    replays = 0

    def __init__(self):
        super().__init__()
        prepare_interpreter()

    def memory(self):
        return Memory(free_bytes=1 << 30, total_bytes=2 << 30)

    def capture(self, work):
        from triton.runtime.interpreter import GridExecutor

        from kvlens.model.ops.cuda.ops import CudaOps

        def note(function):
            return lambda *args, **kwargs: calls.append(partial(function, *args, **kwargs))

        calls = []
        with (
            mock.patch.object(GridExecutor, "__call__", note(GridExecutor.__call__)),
            mock.patch.object(CudaOps, "call", note(CudaOps.call)),
        ):
            work()

        def replay():
            self.replays += 1
            for call in calls:
                call()

        return replay


def new_ops(device, dtype, threads=2):
    if device in ("cpu", "lagging"):
        from kvlens.model.ops.cpu.ops import CpuOps

        ops = CpuOps(getattr(torch, dtype), threads)
        ops.device = Lagging() if device == "lagging" else ops.device
        return ops
    from kvlens.model.ops.cuda.card import CudaCard
    from kvlens.model.ops.cuda.ops import CudaOps

    return CudaOps(getattr(torch, dtype), CudaCard() if device == "cuda" else Interpreted())


shared_ops = cache(new_ops)
