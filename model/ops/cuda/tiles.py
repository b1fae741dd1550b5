"""The kernels that cut a batch's queries into attention's tiles.

Each chunk has its *own* tiles. A *run* is neighbouring chunks whose first splits are the same
pages. Its *joint* tiles take those splits, so that the pages are read once for many sequences, and
the own tiles go on from there. That changes no sum.
"""

import triton.language as tl

from kvlens.model.ops.cuda.attention import SPLIT, TILE_FIELDS, seen_keys
from kvlens.model.ops.cuda.jit import Block, Pointer, Scalar, kernel, subroutine

COMPARED_PAGES = tl.constexpr(512)  # at a time
NO_LIMIT = tl.constexpr(1 << 30)


@kernel
def count_common(
    tables: Pointer,
    table_stride: Scalar,
    starts: Pointer,
    ends: Pointer,
    positions: Pointer,
    common: Pointer,  # out: [chunk]: the splits that it and the one before both see all of
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0) + 1
    pair, ours = chunk - tl.arange(0, 2), tables + chunk * table_stride
    first, end = tl.load(starts + pair), tl.load(ends + pair)
    small = (first < end) & ((end - first) * GROUP < QUERIES)  # others fill their own tiles
    seen = seen_keys(tl.load(positions + first), None, 0, RANK, RANKS)[1]
    keys = tl.min(tl.where(small, seen, 0))
    for at in range(0, tl.cdiv(keys, PAGE_TOKENS), COMPARED_PAGES):
        page = at + tl.arange(0, COMPARED_PAGES)
        wanted = page * PAGE_TOKENS < keys
        same = tl.load(ours + page, wanted, 0) == tl.load(ours - table_stride + page, wanted, 0)
        keys = tl.min(tl.where(same, keys, page * PAGE_TOKENS))
    tl.store(common + chunk, keys // SPLIT)


@subroutine
def _links(common: Pointer, chunk: Block, chunks: Scalar) -> Block:
    """The splits in common with the chunk before, or 0 if a run starts here.

    A run shares what its weakest link does, so a link far weaker than the next one is cut.
    """
    here = tl.load(common + chunk, chunk < chunks, 0)
    before = tl.load(common + chunk - 1, (chunk > 0) & (chunk < chunks), 0)
    after = tl.load(common + chunk + 1, chunk + 1 < chunks, 0)
    return tl.where(2 * here < tl.maximum(before, after), 0, here)


@subroutine
def _find(tile: Scalar, counts: Block) -> tuple[Block, Block]:
    """Which chunk has this tile, if each has `counts` of them; and its place among those."""
    index = tile - (tl.cumsum(counts, 0) - counts)
    return (index >= 0) & (index < counts), index


@subroutine
def _only(values: Block, mine: Block) -> Scalar:
    return tl.sum(tl.where(mine, values, 0))


@kernel
def plan_tiles(
    starts: Pointer,
    ends: Pointer,
    common: Pointer,
    chunks: Scalar,
    tiles: Pointer,  # out: own ones, then joint ones; spare tiles have no queries
    own_tiles: Scalar,
    GROUP: tl.constexpr,
    CHUNKS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    tile, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    first = tl.load(starts + chunk, chunk < chunks, 0).to(tl.int32) * GROUP
    end = tl.load(ends + chunk, chunk < chunks, 0).to(tl.int32) * GROUP
    links = _links(common, chunk, chunks)
    run = tl.cumsum((links == 0).to(tl.int32), 0)

    # A joint tile starts where a run does, and at each multiple of QUERIES in one.
    multiple = tl.where(links > 0, tl.cdiv(first, QUERIES), first // QUERIES)
    joined = (links > 0) | (_links(common, chunk + 1, chunks) > 0)
    counts = tl.where(joined, tl.cdiv(end, QUERIES) - multiple, 0)
    joined &= tl.cumsum(counts, 0) <= tl.num_programs(0) - own_tiles  # while there are tiles
    if tile < own_tiles:
        mine, index = _find(tile, tl.cdiv(end - first, QUERIES))
        start, last = first + index * QUERIES, _only(end, mine)
    else:
        mine, index = _find(tile - own_tiles, tl.where(joined, counts, 0))
        start = (multiple + index) * QUERIES
        last = tl.max(tl.where(joined & (run == _only(run, mine)), end, 0))
    weakest = tl.min(tl.where((run == _only(run, mine)) & (links > 0), links, NO_LIMIT))
    shared = _only(weakest, mine & joined)

    tiles += tile * TILE_FIELDS
    tl.store(tiles, _only(chunk, mine))
    tl.store(tiles + 1, _only(tl.maximum(start, first), mine))
    tl.store(tiles + 2, _only(tl.minimum(start + QUERIES, last), mine))
    tl.store(tiles + 3, tl.where(tile < own_tiles, shared, 0))
    tl.store(tiles + 4, tl.where(tile < own_tiles, 0, shared))
