"""Groups a batch's rows into spans: neighbours that go through their common pages together.

A span is consecutive tokens of one sequence, or of sequences that share a prefix. Grouping only
saves reading pages again; it changes no sum.
"""

from typing import NamedTuple

from kvlens.model.ops.cpu.jit import Pointer, inlined
from kvlens.model.ops.cpu.pages import TILE
from kvlens.model.ops.cpu.simd import ceil_div
from kvlens.model.ops.cpu.team import Worker, take_job

MAX_QUERIES = 48  # in a span, unless one token has more; their scores should stay in cache
JOBS_PER_THREAD = 3
FIELDS = 3


class Plan(NamedTuple):
    positions: Pointer
    owners: Pointer
    tables: Pointer
    table_stride: int
    page_shift: int  # log2 of the tokens in a page
    kv_heads: int
    group: int
    window: int  # at least the longest sequence, for full attention
    first_key: int
    rank: int  # these two are the shard's
    ranks: int
    # [row]: the first and last keys that it sees, counting only those that the shard keeps.
    # If it sees none, the last is before the first.
    firsts: Pointer
    lasts: Pointer
    # The number of spans, then for each: its first row, its rows, and the number of leading
    # tiles that are the same memory for all of them.
    spans: Pointer


def plan_spans(arguments: Pointer, worker: Worker) -> None:
    op, rows = arguments[0], worker.rows
    while take_job(worker, 1):
        for row in range(rows):
            first = max(op.first_key, op.positions[row] - op.window + 1)
            op.firsts[row] = ceil_div(first - op.rank, op.ranks)
            op.lasts[row] = (op.positions[row] - op.rank) // op.ranks
        most = TILE
        while most > 1 and most * op.group > MAX_QUERIES:
            most //= 2
        # With few rows, it matters more that spans are equal than that they end with a tile.
        equal = ceil_div(rows, ceil_div(JOBS_PER_THREAD * worker.threads, op.kv_heads))
        by_tiles, most = equal > most, min(most, equal)
        count = first = 0
        while first < rows:
            size, common = 1, op.lasts[first] // TILE + 1
            while size < most and first + size < rows:
                joint = _common_tiles(op, first, first + size, common)
                starts_tile = op.lasts[first + size] // TILE > op.lasts[first + size - 1] // TILE
                if by_tiles and starts_tile and op.owners[first + size] == op.owners[first]:
                    break
                if joint * size <= common * (size - 1):  # no more reads saved than without it
                    break
                size, common = size + 1, joint
            span = op.spans + (1 + count * FIELDS)
            span[0], span[1], span[2] = first, size, common
            count, first = count + 1, first + size
        op.spans[0] = count


@inlined
def _common_tiles(op: Plan, row: int, other: int, limit: int) -> int:
    limit = min(limit, op.lasts[other] // TILE + 1)
    if op.owners[row] != op.owners[other]:
        if max(op.firsts[row], op.firsts[other]) * op.ranks >= TILE:
            return 0  # a window has moved on, and the pages before it are anyone's
        ours = op.tables + op.owners[row] * op.table_stride
        theirs = op.tables + op.owners[other] * op.table_stride
        for page in range((min(limit * TILE - 1, op.lasts[other]) >> op.page_shift) + 1):
            if ours[page] != theirs[page]:
                return (page << op.page_shift) // TILE
    return limit
