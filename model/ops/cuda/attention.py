"""Causal attention over pages, for any mix of prefill, hit and decode rows.

A *query* is a (row, member of a KV head's group), and a *tile* is up to QUERIES consecutive ones
(see `tiles`). Keys are taken in splits that start at multiples of SPLIT. Each split's softmax
starts afresh, and the splits are folded in order. In a large batch one program does that for a
tile. In a small one, *lanes* of programs share out the splits and a second kernel folds them. The
compiled code for a split is the same in both, and so is the order of every sum.

A tile skips the keys before its first row's window. Keys that a row does not see change none of
its bits, so neither do its neighbours in the tile.

A shard numbers only the keys that it keeps, so its splits depend on positions alone too.
"""

import triton.language as tl

from kvlens.model.ops.cuda.jit import (
    INFINITY,
    LOG2_E,
    Block,
    Pointer,
    Scalar,
    kernel,
    subroutine,
)

SPLIT = tl.constexpr(256)
# A tile's chunk, first query and end of queries; then the splits that a joint tile took before it,
# and those that it takes if it is one. The rest is padding, so that any tile's address is aligned.
TILE_FIELDS = tl.constexpr(8)
FLOOR = tl.constexpr(-1e30)  # a peak before any key; finite, so that differences are never NaN


@subroutine
def seen_keys(
    position: Block,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tuple[Block, Block]:
    """The first key that a position sees, and the one after its last."""
    position = position.to(tl.int32)
    first, end = tl.zeros_like(position) + FIRST_KEY, position + 1
    if WINDOW is not None:
        first = tl.maximum(first, end - WINDOW)
    if RANKS > 1:
        first, end = (first + (RANKS - 1 - RANK)) // RANKS, (end + (RANKS - 1 - RANK)) // RANKS
    return first, end


@subroutine
def _before_keys(sinks: Pointer, head: Block, live: Block) -> tuple[Block, Block]:
    """The peak and total that splits are folded into. A sink is a key with no value."""
    peak, total = tl.full(head.shape, FLOOR, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head, live, 0.0) * LOG2_E, total + 1.0
    return peak, total


@subroutine
def _finish(
    rows: Pointer,
    head: Block,
    live: Block,
    peak: Block,
    total: Block,
    sums: Block,
    VALUES: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    """Store each mean, which is zeros if no key was seen; and if partial, its log-sum-exp."""
    starts, entry = rows + head * (VALUES + PARTIAL), tl.arange(0, sums.shape[1])[None, :]
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(starts[:, None] + entry, sums / divisor[:, None], live[:, None] & (entry < VALUES))
    if PARTIAL:
        tl.store(starts + VALUES, tl.where(total == 0, -INFINITY, peak + tl.log2(divisor)), live)


@subroutine
def _fold(
    peak: Block, total: Block, sums: Block, more_peak: Block, more_total: Block, more_sums: Block
) -> tuple[Block, Block, Block]:
    """Join the next split's softmax to that of the ones before. An empty split changes no bit."""
    highest = tl.maximum(peak, more_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(more_peak - highest)
    sums = tl.fma(sums, old[:, None], more_sums * new[:, None])
    return highest, tl.fma(total, old, more_total * new), sums


@subroutine
def _load_part(
    part_sums: Pointer,
    part_weights: Pointer,
    part: Block,
    live: Block,
    VALUES: tl.constexpr,
    PADDED_VALUES: tl.constexpr,
) -> tuple[Block, Block, Block]:
    entry, weights = tl.arange(0, PADDED_VALUES)[None, :], part_weights + 2 * part
    cells, inside = part_sums + part[:, None] * VALUES + entry, live[:, None] & (entry < VALUES)
    return tl.load(weights, live, 0.0), tl.load(weights + 1, live, 1.0), tl.load(cells, inside, 0.0)


@subroutine
def _store_part(
    part_sums: Pointer,
    part_weights: Pointer,
    part: Block,
    live: Block,
    peak: Block,
    total: Block,
    sums: Block,
    VALUES: tl.constexpr,
) -> None:
    entry = tl.arange(0, sums.shape[1])[None, :]
    tl.store(part_sums + part[:, None] * VALUES + entry, sums, live[:, None] & (entry < VALUES))
    tl.store(part_weights + 2 * part, peak, live)
    tl.store(part_weights + 2 * part + 1, total, live)


@kernel
def attend(
    queries: Pointer,  # [row, query head, DIM]
    pages: Pointer,
    head_stride: Scalar,
    tables: Pointer,
    table_stride: Scalar,
    positions: Pointer,
    tiles: Pointer,
    scale: Scalar,
    sinks: Pointer,  # [query head], or None
    # [row, query head, split, VALUES or (peak, total)]. With one lane there is no `split`: they
    # carry what a joint tile has folded to the own tiles of the next launch.
    part_sums: Pointer,
    part_weights: Pointer,
    splits: Scalar,
    lanes: Scalar,
    out: Pointer,
    out_stride: Scalar,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,  # less than DIM for a latent, which is the start of its key
    PADDED_VALUES: tl.constexpr,
    PADDED_REST: tl.constexpr,  # holds DIM - VALUES
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # The last tiles of a chunk have most keys, so they start first.
    tile = tiles + TILE_FIELDS * (tl.num_programs(1) - 1 - tl.program_id(1))
    kv_head, lane = tl.program_id(0), tl.program_id(2)
    first, end = tl.load(tile + 1), tl.load(tile + 2)
    taken_splits, joint_splits = tl.load(tile + 3), tl.load(tile + 4)
    if first >= end:
        return
    query, entry = first + tl.arange(0, QUERIES), tl.arange(0, PADDED_VALUES)[None, :]
    live = query < end
    row, head = (query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    queries += (row * HEADS + head)[:, None] * DIM
    q = tl.load(queries + entry, live[:, None] & (entry < VALUES), 0.0)
    if VALUES < DIM:  # in two parts, since a block's width is a power of two
        rest = VALUES + tl.arange(0, PADDED_REST)[None, :]
        q_rest = tl.load(queries + rest, live[:, None] & (rest < DIM), 0.0)
    position = tl.load(positions + row, live, 0)
    first_seen, end_seen = seen_keys(position, WINDOW, FIRST_KEY, RANK, RANKS)
    begin = seen_keys(tl.load(positions + first // GROUP), WINDOW, FIRST_KEY, RANK, RANKS)[0]
    length = tl.where(joint_splits > 0, joint_splits * SPLIT, tl.max(end_seen))
    table = tables + tl.load(tile) * table_stride
    pages += kv_head.to(tl.int64) * head_stride

    peak, total = _before_keys(sinks, head, live)
    sums = tl.zeros((QUERIES, PADDED_VALUES), tl.float32)
    cell = row * HEADS + head
    if (lanes == 1) & (taken_splits > 0):
        peak, total, sums = _load_part(part_sums, part_weights, cell, live, VALUES, PADDED_VALUES)
    for split in range(begin // SPLIT + taken_splits + lane, tl.cdiv(length, SPLIT), lanes):
        new_peak, new_total = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros_like(total)
        new_sums = tl.zeros_like(sums)
        first_start = tl.maximum(split * SPLIT, begin // KEYS * KEYS)
        for start in range(first_start, tl.minimum((split + 1) * SPLIT, length), KEYS):
            # Slots that no row of the tile sees are never loaded: they may hold NaNs.
            key = start + tl.arange(0, KEYS)
            wanted, seen = key < length, key[None, :] < end_seen[:, None]
            if WINDOW is not None or FIRST_KEY > 0:
                wanted &= key >= begin
                seen &= key[None, :] >= first_seen[:, None]
            page = tl.load(table + key // PAGE_TOKENS, wanted, 0).to(tl.int64)
            slot = (page * PAGE_TOKENS + key % PAGE_TOKENS)[:, None]
            written = wanted[:, None] & (entry < VALUES)
            if VALUES < DIM:
                v = tl.load(pages + slot * DIM + entry, written, 0.0)
                k = tl.load(pages + slot * DIM + rest, wanted[:, None] & (rest < DIM), 0.0)
                scores = tl.dot(q, tl.trans(v), input_precision="ieee")
                scores = tl.dot(q_rest, tl.trans(k), scores, input_precision="ieee")
            else:
                cells = pages + slot * (2 * DIM) + entry
                k, v = tl.load(cells, written, 0.0), tl.load(cells + DIM, written, 0.0)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = tl.where(seen, scores * (scale * LOG2_E), -INFINITY)
            highest = tl.maximum(new_peak, tl.max(scores, 1))
            decay, weights = tl.exp2(new_peak - highest), tl.exp2(scores - highest[:, None])
            new_peak, new_total = highest, tl.fma(new_total, decay, tl.sum(weights, 1))
            new_sums *= decay[:, None]
            new_sums = tl.dot(weights.to(v.dtype), v, new_sums, input_precision="ieee")
        if lanes > 1:
            part = cell * splits + split
            _store_part(part_sums, part_weights, part, live, new_peak, new_total, new_sums, VALUES)
        else:
            peak, total, sums = _fold(peak, total, sums, new_peak, new_total, new_sums)
    if (lanes == 1) & (joint_splits > 0):
        _store_part(part_sums, part_weights, cell, live, peak, total, sums, VALUES)
    elif lanes == 1:
        _finish(out + row * out_stride, head, live, peak, total, sums, VALUES, RANKS > 1)


@kernel
def fold_splits(
    part_sums: Pointer,
    part_weights: Pointer,
    splits: Scalar,
    positions: Pointer,
    sinks: Pointer,
    out: Pointer,
    out_stride: Scalar,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED_VALUES: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr,
) -> None:
    """A padding row folds whatever its first part holds, and nothing reads the result."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS)
    live = head < HEADS
    peak, total = _before_keys(sinks, head, live)
    sums = tl.zeros((PROGRAM_HEADS, PADDED_VALUES), tl.float32)
    begin, end = seen_keys(tl.load(positions + row), WINDOW, FIRST_KEY, RANK, RANKS)
    for split in tl.range(begin // SPLIT, tl.cdiv(end, SPLIT), num_stages=4):
        part = (row * HEADS + head) * splits + split
        more = _load_part(part_sums, part_weights, part, live, VALUES, PADDED_VALUES)
        peak, total, sums = _fold(peak, total, sums, more[0], more[1], more[2])
    _finish(out + row * out_stride, head, live, peak, total, sums, VALUES, RANKS > 1)


@kernel
def merge_shards(
    parts: Pointer,  # [rank][row][head][mean, log-sum-exp]
    rank_stride: Scalar,
    row_stride: Scalar,
    out: Pointer,
    out_stride: Scalar,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED_VALUES: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr,
) -> None:
    """Each shard folds in as a split would whose total is 1."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS)
    entry, live = tl.arange(0, PADDED_VALUES)[None, :], head < HEADS
    peak, total = _before_keys(None, head, live)
    sums = tl.zeros((PROGRAM_HEADS, PADDED_VALUES), tl.float32)
    part = parts + row * row_stride + head * (VALUES + 1)
    for _ in tl.static_range(RANKS):
        weight = tl.load(part + VALUES, live, 0.0)
        wanted = (live & (weight != -INFINITY))[:, None] & (entry < VALUES)
        mean = tl.load(part[:, None] + entry, wanted, 0.0)
        peak, total, sums = _fold(peak, total, sums, weight, 1.0, mean)
        part += rank_stride
    _finish(out + row * out_stride, head, live, peak, total, sums, VALUES, False)
