"""The register tile behind every product: linear layers, Q·K and P·V.

The right-hand side is stored in *strips* of LANES columns. A strip is a run of the *lines* that
`lines.py` multiplies by, and four strips make a *panel*. Every output sums its terms in ascending
depth, whatever the tile's shape: that is why a row's bits do not depend on the other rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kvlens.model.ops.cpu.jit import FEATURES, Pointer, Value, inlined, intrinsic, subroutine
from kvlens.model.ops.cpu.lines import emit_line
from kvlens.model.ops.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    LINE_BYTES,
    ceil_div,
    emit_fetch,
    emit_read,
    emit_write,
    size_of,
)

STRIPS = 4
PANEL = STRIPS * LANES
MAX_HEIGHT = 6
MAX_FETCHING_PASSES = 4
# How many vectors of sums fit in registers beside several strips' weights. A vector is one of
# AVX-512's 32 registers, two of AVX2's 16, or four of NEON's 32. Beside one strip's, 6 always fit.
WIDE_SUMS = 24 if "avx512f" in FEATURES else 4
INDEX = ir.IntType(64)


@inlined
def steps_per_line(strip: Pointer) -> int:
    steps: int = 4 // size_of(strip[0])
    return steps


def _emit_tile(b: Any, height: int, kinds: tuple[Any, Any], args: list[Value]) -> None:
    """Code for `height` rows, over as many strips at a time as the registers hold."""
    x, x_stride, strips, ahead, turn, pace, runs, lines, out, out_stride, resume = args
    width = next((count for count in (4, 2) if count * height <= WIDE_SUMS), 1)
    steps, total_kind = 32 // kinds[1].bitwidth, INTS if kinds[1] == types.int8 else FLOATS

    def at(pointer: Value, index: Value, scale: int = 1, offset: int = 0) -> Value:
        return b.gep(pointer, [b.add(b.mul(index, INDEX(scale)), INDEX(offset))])

    sums = [[cgutils.alloca_once(b, total_kind) for _ in range(width)] for _ in range(height)]
    with cgutils.for_range_slice(b, INDEX(0), INDEX(STRIPS), INDEX(width)) as (first, _):
        cells = [
            (sums[row][strip], at(at(out, out_stride, row), first, LANES, strip * LANES))
            for row in range(height)
            for strip in range(width)
        ]
        for total, _ in cells:
            b.store(total_kind(None), total)
        with b.if_then(resume):
            for total, cell in cells:
                b.store(emit_read(b, cell, total_kind), total)
        with cgutils.for_range(b, runs) as run:
            entry = b.add(b.mul(run.index, INDEX(STRIPS)), first)
            starts = [b.load(at(strips, entry, 1, strip)) for strip in range(width)]
            laters = at(ahead, run.index, STRIPS)
            fetched = b.mul(b.add(b.mul(turn, INDEX(STRIPS)), first), lines)
            xs = [at(at(x, x_stride, row), b.mul(run.index, lines), steps) for row in range(height)]
            with _rolled_loop(b, lines) as line:
                with b.if_then(b.icmp_signed(">", pace, INDEX(0))):
                    count = b.add(fetched, b.mul(line.index, INDEX(width)))
                    _emit_fetches(b, laters, count, width, pace)
                row_steps = [at(row, line.index, steps) for row in xs]
                strip_lines = [at(start, line.index, LANES * steps) for start in starts]
                emit_line(b, sums, row_steps, strip_lines, kinds)
        for total, cell in cells:
            emit_write(b, cell, b.load(total))


@contextmanager
def _rolled_loop(b: Any, count: Value) -> Iterator[Any]:
    """LLVM would unroll it, and run out of registers."""
    with cgutils.for_range(b, count) as loop:
        yield loop
        last_block = b.block
    hint = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
    own = ir.MDValue(b.module, [], str(len(b.module.metadata)))
    own.operands = (own, hint)
    last_block.terminator.set_metadata("llvm.loop", own)


def _emit_fetches(b: Any, laters: Value, done: Value, count: int, pace: Value) -> None:
    """They go round the strips, since memory is fastest with several streams at once."""
    offset = b.mul(done, pace)
    for fetch in range(count):
        strip = b.add(b.and_(done, INDEX(STRIPS - count)), INDEX(fetch))
        address = b.gep(b.bitcast(b.load(b.gep(laters, [strip])), cgutils.voidptr_t), [offset])
        emit_fetch(b, address)


@intrinsic
def _tile(_: Any, height: Any, args: Any) -> Any:
    kinds = args[0].dtype, args[2].dtype.dtype

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        values = cgutils.unpack_tuple(b, a[1])
        for rows in range(1, MAX_HEIGHT + 1):
            with b.if_then(b.icmp_signed("==", a[0], INDEX(rows))):
                _emit_tile(b, rows, kinds, values)

    return types.none(types.intp, args), emit


@subroutine
def _multiply(rows: int, operands: tuple[Any, ...]) -> None:
    x, x_stride, strips, ahead, gap, runs, lines, out, out_stride, resume = operands
    passes = ceil_div(rows, MAX_HEIGHT)
    turns = min(passes, MAX_FETCHING_PASSES)
    pace = ceil_div(gap * LINE_BYTES, STRIPS * max(turns, 1))  # bytes from one fetch to the next
    for turn in range(passes):
        height, pace = ceil_div(rows, passes - turn), pace if turn < turns else 0
        _tile(
            height, (x, x_stride, strips, ahead, turn, pace, runs, lines, out, out_stride, resume)
        )
        rows, x, out = rows - height, x + height * x_stride, out + height * out_stride


@inlined
def multiply(
    rows: int,
    x: Pointer,
    x_stride: int,
    strips: Pointer,
    ahead: Pointer,
    gap: int,
    runs: int,
    lines: int,
    out: Pointer,
    out_stride: int,
    resume: bool,
) -> None:
    """out[rows, PANEL] = x · panel, going on from what `out` holds if `resume`.

    The panel's depth is `runs` runs of `lines` lines; strips[run * STRIPS + strip] is where each
    starts. `ahead` is a table of the same shape, of what will be read next: `lines` lines from each
    entry, `gap` lines apart, or nothing if that is 0. The first passes over the rows share out
    fetching it, so that memory and arithmetic overlap.
    With int8 weights, `out` holds the bits of int32 sums.
    """
    # Passed as a tuple, since Numba would compile a copy for each literal argument.
    _multiply(rows, (x, x_stride, strips, ahead, gap, runs, lines, out, out_stride, resume))
