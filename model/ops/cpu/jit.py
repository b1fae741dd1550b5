"""How kernels are compiled: for which instructions, with which options, cached where."""

import hashlib
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import extending

Function = TypeVar("Function", bound=Callable[..., Any])
# These exist only in compiled code.
Pointer: TypeAlias = Any  # a typed address; `pointer + n` is n elements on; bfloat16 is uint16
Vector: TypeAlias = Any  # LANES float32 values
Value: TypeAlias = Any  # a value in the LLVM code that an intrinsic emits

# Numba's own NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select a narrower path than the host's.
_features = numba.config.CPU_FEATURES
if _features is None:
    _features = llvm.get_host_cpu_features().flatten()
    # LLVM does not notice Arm's integer dot products by itself.
    if "ASIMDDP" in str(np.show_config("dicts")["SIMD Extensions"].get("found")):
        numba.config.CPU_FEATURES = _features = f"{_features},+dotprod"
FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))
ARM = platform.machine() in ("aarch64", "arm64")
NATIVE_BFLOAT16 = "avx512bf16" in FEATURES
INSTRUCTIONS = (
    "neon" if ARM else next((n for n in ("avx512bf16", "avx512f", "avx2") if n in FEATURES), "sse")
)

_constants = (Path(__file__).parents[2] / name for name in ("spec.py", "int8.py"))
_sources = sorted([*Path(__file__).parent.glob("*.py"), *_constants])
_digest = hashlib.sha256(b"".join(path.read_bytes() for path in _sources))
BUILD = f"{INSTRUCTIONS}-numba{numba.__version__}-{_digest.hexdigest()[:16]}"

# Numba notices a change only in a function's own file, so each build gets a folder of its own.
_default = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "kvlens", "kernels")
numba.config.CACHE_DIR = str(Path(numba.config.CACHE_DIR or _default, BUILD))

# No fastmath: LLVM may neither reorder a sum nor fuse a product that the source does not.
OPTIONS = {"error_model": "numpy", "_nrt": False}
_INTERNAL = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def subroutine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(**_INTERNAL)(function))


def inlined(function: Function) -> Function:
    return cast(Function, numba.njit(forceinline=True, **_INTERNAL)(function))


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """`define` takes argument types, and returns a signature and an emitter of LLVM code."""
    return cast(Callable[..., Any], extending.intrinsic(define))
