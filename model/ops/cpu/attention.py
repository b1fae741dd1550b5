"""Causal attention over pages.

Keys are taken in splits that start at multiples of SPLIT, with a running softmax. A span's rows go
through their common tiles in one product, then each token carries its sums on through its own
tiles: the same additions in the same order as if it were alone. Tiles at the start of a window
are masked for some rows, so each token takes those by itself first.

A shard numbers only the keys that it keeps, so its tiles and splits depend on positions alone too.
"""

from typing import NamedTuple

import numpy as np

from kvlens.model.ops.cpu.jit import Pointer, inlined, subroutine
from kvlens.model.ops.cpu.pages import TILE, TILE_SHIFT, Attention, prepare_head
from kvlens.model.ops.cpu.simd import (
    LANES,
    LOG2_E,
    ceil_div,
    exp2,
    fetch,
    first_lanes,
    fma,
    keep_bits,
    lane_max,
    lane_sum,
    load,
    maximum,
    pointer_to,
    splat,
    store,
    store_lanes,
    write,
)
from kvlens.model.ops.cpu.slots import (
    Slotted,
    by_pages,
    find_slots,
    prepare_any_head,
    tile_keys,
    tile_values,
)
from kvlens.model.ops.cpu.spans import FIELDS, MAX_QUERIES
from kvlens.model.ops.cpu.team import Worker, scratch, take_job
from kvlens.model.ops.cpu.tile import PANEL, STRIPS, multiply, steps_per_line

SPLIT = 256
SPLIT_TILES = SPLIT // TILE
SCORE_STRIDE = SPLIT + PANEL + 2 * LANES  # a product may overrun by a panel
FLOOR = -1e30  # a peak before any key; finite, so that a split with none changes no bit


class Work(NamedTuple):
    """A thread's scratch. Each query is a (token, query head) of the span."""

    queries: Pointer  # [query][padded_dim]
    scores: Pointer  # [query][SCORE_STRIDE]
    weights: Pointer  # [query][SCORE_STRIDE]
    peaks: Pointer  # [query]: the highest scaled score so far
    decays: Pointer  # [query]: what the latest split shrank earlier weights by
    totals: Pointer  # [query][LANES]: the sum of weights so far
    sums: Pointer  # [query][sum_stride]: the weighted values so far
    sum_stride: int
    head: Pointer  # [padded_dim]
    first_values: Pointer  # a tile's values, less the tokens before the window
    last_values: Pointer  # and less those past the query
    strips: Pointer
    ahead: Pointer
    # For pages of slots:
    slots: Pointer  # [SPLIT]: where each token is
    zeros: Pointer  # one slot's worth
    panel: Pointer  # STRIPS tiles' keys, or a panel of a split's values


def attend(arguments: Pointer, worker: Worker) -> None:
    op = arguments[0]
    most, dim, real = max(MAX_QUERIES, op.group), op.padded_dim, np.float32(0)
    sum_stride = ceil_div(op.value_dim, PANEL) * PANEL
    work = Work(
        scratch(worker, most * dim, op.operand[0]),
        scratch(worker, most * SCORE_STRIDE, real),
        scratch(worker, most * SCORE_STRIDE, op.operand[0]),
        scratch(worker, most, real),
        scratch(worker, most + LANES, real),
        scratch(worker, most * LANES, real),
        scratch(worker, most * sum_stride, real),
        sum_stride,
        scratch(worker, dim, real),
        scratch(worker, TILE * dim, op.pages[0]),
        scratch(worker, TILE * dim, op.pages[0]),
        scratch(worker, SPLIT_TILES * STRIPS, op.pages),
        scratch(worker, SPLIT_TILES * STRIPS, op.pages),
        scratch(worker, SPLIT, op.pages),
        scratch(worker, 2 * dim, op.pages[0]),
        scratch(worker, PANEL * max(dim, SPLIT), op.pages[0]),
    )
    for at in range(0, 2 * dim, LANES):
        store(work.zeros + at, splat(0.0))
    # Head by head, so that a prefix which several spans read stays in the core's cache.
    while take_job(worker, op.kv_heads * op.spans[0]):
        kv_head, index = divmod(worker.job, op.spans[0])
        span = op.spans + (1 + index * FIELDS)
        _attend_span(op, work, kv_head, span[0], span[1], span[2])


@inlined
def _attend_span(
    op: Attention, work: Work, kv_head: int, first: int, count: int, common: int
) -> None:
    group, queries = op.group, count * op.group
    pages = op.pages + kv_head * op.head_stride
    score, mix = by_pages(op, _score_tiles, _score_slots), by_pages(op, _mix_tiles, _mix_slots)
    zero = np.int64(0)  # for a literal, Numba would compile those two again
    # Some row sees each tile from `earliest` to `latest`. Those from `clear` to `visible` are
    # common, and masked for no row.
    earliest, clear, visible, latest = op.firsts[first] // TILE, 0, common, 0
    for row in range(first, first + count):
        earliest = min(earliest, op.firsts[row] // TILE)
        clear = max(clear, ceil_div(op.firsts[row], TILE))
        visible = min(visible, op.lasts[row] // TILE)
        latest = max(latest, op.lasts[row] // TILE + 1)
    visible = max(visible, clear)
    _begin(op, work, kv_head, first, queries)
    for split in range(earliest // SPLIT_TILES, ceil_div(latest, SPLIT_TILES)):
        low, high = max(split * SPLIT_TILES, earliest), (split + 1) * SPLIT_TILES
        score(op, work, pages, first, zero, queries, low, min(high, common))
        for token in range(count if high > common else 0):
            start, end = _seen_tiles(op, first + token, max(low, common), high)
            score(op, work, pages, first + token, token * group, group, start, end)
        _soften(op, work, first, count, split * SPLIT)
        for token in range(count if low < clear else 0):
            start, end = _seen_tiles(op, first + token, low, min(high, clear))
            mix(op, work, pages, first + token, token * group, group, start, end)
        mix(op, work, pages, first, zero, queries, max(low, clear), min(high, visible))
        for token in range(count if high > visible else 0):
            start, end = _seen_tiles(op, first + token, max(low, visible), high)
            mix(op, work, pages, first + token, token * group, group, start, end)
    _end(op, work, kv_head, first, queries)


@inlined
def _seen_tiles(op: Attention, row: int, low: int, high: int) -> tuple[int, int]:
    return max(low, op.firsts[row] // TILE), min(high, op.lasts[row] // TILE + 1)


@inlined
def _seen_keys(op: Attention, row: int, start: int) -> tuple[int, int]:
    """Within the split at `start`. If the row sees none there, the range is (0, 0)."""
    low, high = max(op.firsts[row] - start, 0), min(SPLIT, op.lasts[row] + 1 - start)
    return (low, high) if low < high else (0, 0)


@inlined
def _begin(op: Attention, work: Work, kv_head: int, first: int, queries: int) -> None:
    prepare, width = by_pages(op, prepare_head, prepare_any_head), op.group * op.head_dim
    for row in range(first, first + queries // op.group):  # another core may have made them
        fetch(op.qkv + (row * op.qkv_stride + kv_head * width), width)
    for query in range(queries):
        token, member = divmod(query, op.group)
        prepare(op, first + token, kv_head * op.group + member, op.query_gain, work.head)
        for at in range(0, op.padded_dim, LANES):
            store(work.queries + (query * op.padded_dim + at), load(work.head + at))
        for at in range(0, work.sum_stride, LANES):
            store(work.sums + (query * work.sum_stride + at), splat(0.0))
        store(work.totals + query * LANES, splat(0.0))
        work.peaks[query] = FLOOR
        if op.has_sinks:
            work.peaks[query] = op.sinks[kv_head * op.group + member] * LOG2_E
            work.totals[query * LANES] = 1


@inlined
def _end(op: Attention, work: Work, kv_head: int, first: int, queries: int) -> None:
    for query in range(queries):
        token, member = divmod(query, op.group)
        row, head, dim = first + token, kv_head * op.group + member, op.value_dim
        out = op.out + (row * op.out_stride + head * (dim + op.partial))
        sums = work.sums + query * work.sum_stride
        total, blind = lane_sum(load(work.totals + query * LANES)), op.lasts[row] < op.firsts[row]
        for at in range(0, dim, LANES):
            store_lanes(out + at, dim - at, splat(0.0) if blind else load(sums + at) / splat(total))
        if op.partial:
            write(out + dim, work.peaks[query] + np.log2(total))


@inlined
def _keys(op: Attention, pages: Pointer, row: int, tile: int) -> Pointer:
    """The keys of a tile of the row's sequence. Its values follow them."""
    shift = op.page_shift - TILE_SHIFT
    page = op.tables[op.owners[row] * op.table_stride + (tile >> shift)]
    stored = (page << shift) + (tile & ((1 << shift) - 1))
    return pages + stored * 2 * TILE * op.padded_dim


@subroutine
def _score_tiles(
    op: Attention,
    work: Work,
    pages: Pointer,
    row: int,
    query: int,
    queries: int,
    low: int,
    high: int,
) -> None:
    """Scores against tiles `low` to `high` of the row's sequence, while fetching their values."""
    dim, lines = op.padded_dim, op.padded_dim // steps_per_line(pages)
    x, scores = work.queries + query * dim, work.scores + query * SCORE_STRIDE
    for tile in range(low, high, STRIPS):
        for strip in range(STRIPS):
            work.strips[strip] = _keys(op, pages, row, min(tile + strip, high - 1))
            work.ahead[strip] = work.strips[strip] + TILE * dim
        out = scores + tile % SPLIT_TILES * TILE
        multiply(queries, x, dim, work.strips, work.ahead, 1, 1, lines, out, SCORE_STRIDE, False)


@inlined
def _soften(op: Attention, work: Work, first: int, count: int, start: int) -> None:
    """Turn the scores of the split at `start` into weights, and rescale what came before.

    In three passes over the queries, so that one's long chain of latencies overlaps the next's.
    """
    scale = np.float32(op.scale * LOG2_E)
    for token in range(count):
        low, high = _seen_keys(op, first + token, start)
        for query in range(token * op.group, (token + 1) * op.group):
            peak = _masked_peak(work.scores + query * SCORE_STRIDE, low, high) * scale
            peak = max(work.peaks[query], peak)
            work.decays[query], work.peaks[query] = work.peaks[query] - peak, peak
    for query in range(0, count * op.group, LANES):
        store(work.decays + query, exp2(load(work.decays + query)))
    for token in range(count):
        low, high = _seen_keys(op, first + token, start)
        for query in range(token * op.group, (token + 1) * op.group):
            scores, weights = (
                work.scores + query * SCORE_STRIDE,
                work.weights + query * SCORE_STRIDE,
            )
            decay, shift = splat(work.decays[query]), splat(-work.peaks[query])
            total = load(work.totals + query * LANES) * decay
            for at in range(low // LANES * LANES, high, LANES):
                weight = exp2(fma(load(scores + at), splat(scale), shift))
                total = total + weight
                store(weights + at, weight)
            store(work.totals + query * LANES, total)
            sums = work.sums + query * work.sum_stride
            for at in range(0, op.value_dim, LANES):
                store(sums + at, load(sums + at) * decay)


@inlined
def _masked_peak(scores: Pointer, low: int, high: int) -> np.float32:
    """The highest of scores `low` to `high`. The rest of their vectors become minus infinity."""
    peaks = splat(-np.inf)
    if low < high:
        first, last = low // LANES * LANES, (high - 1) // LANES * LANES
        if low > first:
            store(scores + first, first_lanes(low - first, peaks, load(scores + first)))
        peaks = first_lanes(high - last, load(scores + last), peaks)
        store(scores + last, peaks)
        for at in range(first, last, LANES):
            peaks = maximum(load(scores + at), peaks)
    peak: np.float32 = lane_max(peaks)
    return peak


@subroutine
def _mix_tiles(
    op: Attention,
    work: Work,
    pages: Pointer,
    row: int,
    query: int,
    queries: int,
    low: int,
    high: int,
) -> None:
    """Add the weighted values of tiles `low` to `high`, while fetching the next split's keys."""
    if low >= high:
        return
    dim, steps = op.padded_dim, steps_per_line(pages)
    lines = TILE // steps
    first, skipped = divmod(op.firsts[row], TILE)
    last, token = divmod(op.lasts[row], TILE)
    if skipped == 0 or first == last:
        first = -1  # no tile is masked at its start alone
    if low == first:
        stored = _keys(op, pages, row, first) + TILE * dim
        _select_values(stored, dim, skipped, TILE, work.first_values)
    if high > last:
        stored = _keys(op, pages, row, last) + TILE * dim
        _select_values(stored, dim, op.firsts[row] - last * TILE, token + 1, work.last_values)
    for column in range(0, dim, PANEL):
        for tile in range(low, high):
            values = work.last_values if tile == last else _keys(op, pages, row, tile) + TILE * dim
            if tile == first:
                values = work.first_values
            later = _keys(op, pages, row, min(tile + SPLIT_TILES, last)) + column * TILE
            for strip in range(STRIPS):
                offset = min(column + strip * LANES, dim - LANES) * TILE
                work.strips[(tile - low) * STRIPS + strip] = values + offset
                work.ahead[(tile - low) * STRIPS + strip] = later + strip * LANES * steps
        x = work.weights + (query * SCORE_STRIDE + low % SPLIT_TILES * TILE)
        out, stride = work.sums + (query * work.sum_stride + column), work.sum_stride
        gap, runs = STRIPS if low + SPLIT_TILES <= last else 0, high - low
        multiply(
            queries, x, SCORE_STRIDE, work.strips, work.ahead, gap, runs, lines, out, stride, True
        )


@inlined
def _select_values(values: Pointer, dim: int, low: int, high: int, out: Pointer) -> None:
    """Copy a tile's values, as zeros outside tokens `low` to `high`: a stale NaN times 0 is NaN."""
    steps = steps_per_line(values)
    source, target = pointer_to(values, np.float32(0)), pointer_to(out, np.float32(0))
    for token in range(0, TILE, steps):
        mask = np.uint32(_low_bits(high - token, steps) & ~_low_bits(low - token, steps))
        for at in range(token // steps * LANES, dim * TILE // steps, TILE // steps * LANES):
            store(target + at, keep_bits(load(source + at), mask))


@inlined
def _low_bits(tokens: int, steps: int) -> int:
    """The bits of the first `tokens` tokens, in a word that holds `steps` of them."""
    return (1 << (32 // steps * min(max(tokens, 0), steps))) - 1


@subroutine
def _score_slots(
    op: Slotted, work: Work, pages: Pointer, row: int, query: int, queries: int, low: int, high: int
) -> None:
    find_slots(op, pages, (row, row + queries // op.group), (low, high), work.zeros, work.slots)
    dim, lines = op.padded_dim, op.padded_dim // steps_per_line(pages)
    x, scores = work.queries + query * dim, work.scores + query * SCORE_STRIDE
    for tile in range(low, high, STRIPS):
        for strip in range(STRIPS):
            work.strips[strip] = work.panel + min(strip, high - 1 - tile) * TILE * dim
            work.ahead[strip] = work.slots[(min(tile + STRIPS + strip, high - 1) - low) * TILE]
            if tile + strip < high:
                tile_keys(op, work.slots + (tile + strip - low) * TILE, work.strips[strip])
        out = scores + tile % SPLIT_TILES * TILE
        multiply(queries, x, dim, work.strips, work.ahead, 1, 1, lines, out, SCORE_STRIDE, False)


@subroutine
def _mix_slots(
    op: Slotted, work: Work, pages: Pointer, row: int, query: int, queries: int, low: int, high: int
) -> None:
    if low >= high:
        return
    count = (high - low) * TILE
    find_slots(op, pages, (row, row + 1), (low, high), work.zeros, work.slots)
    x, strips = work.weights + (query * SCORE_STRIDE + low % SPLIT_TILES * TILE), work.strips
    lines, stride = count // steps_per_line(pages), work.sum_stride
    for column in range(0, op.value_dim, PANEL):
        for strip in range(STRIPS):
            strips[strip] = work.panel + strip * count * LANES
            at = min(column + strip * LANES, op.padded_dim - LANES)
            tile_values(op, work.slots, count, at, strips[strip])
        out = work.sums + (query * stride + column)
        multiply(queries, x, SCORE_STRIDE, strips, strips, 0, 1, lines, out, stride, True)
