"""How kernels are declared and launched."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import triton
import triton.language as tl

# Triton's compiler reads the annotations of arguments, and accepts only its own types.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Scalars: TypeAlias = tl.tuple

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
DOT_MIN = 16  # the least size of any side of a product
ALIGNMENT = 16  # entries; Triton vectorises loads only if a stride is a multiple of this

_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
BUILD = f"triton{triton.__version__}-{hashlib.sha256(_sources).hexdigest()[:16]}"

# Triton compiles a copy of a kernel for an integer that is 1, and for a multiple of 16. Those
# that change from batch to batch, or with the server's settings, must all get the same code.
kernel: Callable[[Callable[..., None]], Any] = partial(
    triton.jit,
    do_not_specialize=[
        *("rows", "row_tiles", "own_tiles", "chunks", "lanes"),
        *("max_rows", "state_frames", "store_frames"),
    ],
)
subroutine: Callable[[Callable[..., Any]], Any] = triton.jit


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    # The compiler may fuse no product and sum that the source does not: it would choose afresh
    # for each shape of tile.
    function[grid](*arguments, enable_fp_fusion=False, **settings)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def aligned(count: int) -> int:
    return ceil_div(count, ALIGNMENT) * ALIGNMENT


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << (count - 1).bit_length()


def warps_for(entries: int) -> int:
    """For a program that holds this many at once."""
    return min(max(entries // 256, 1), 16)
