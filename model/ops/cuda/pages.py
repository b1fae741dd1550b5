"""The kernels that norm and rotate heads, and write keys and values to their pages.

One layer's pages are [KV head, slot, (key, value), head_dim], or with a latent [1, slot, head_dim].
"""

import triton.language as tl

from kvlens.model import batch
from kvlens.model.ops.cuda.jit import Pointer, Scalar, kernel

NO_SLOT = tl.constexpr(batch.NO_SLOT)


@kernel
def prepare_heads(
    qkv: Pointer,  # [row][queries, keys, values]
    qkv_stride: Scalar,
    query_gain: Pointer,  # None if heads are not normed
    key_gain: Pointer,
    eps: Scalar,
    rotary: Pointer,  # None if heads are not rotated
    positions: Pointer,
    slots: Pointer,
    queries: Pointer,  # out: [row, query head, DIM]
    pages: Pointer,
    head_stride: Scalar,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS))[:, None]
    entry = tl.arange(0, PADDED_DIM)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    inside = (head < HEADS + 2 * KV_HEADS) & (entry < DIM)
    starts = qkv + row * qkv_stride + head * DIM
    # Rotation pairs each entry with the one half a head away.
    low = entry < DIM // 2
    partner = tl.where(low, entry + DIM // 2, entry - DIM // 2)
    raw = tl.load(starts + entry, inside, 0.0)
    x, paired = raw, tl.load(starts + partner, inside, 0.0)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / DIM + eps)
        gains = tl.where(is_query, query_gain, key_gain)
        x = x * scale * tl.load(gains + entry, inside, 0.0)
        paired = paired * scale * tl.load(gains + partner, inside, 0.0)
    if rotary is not None:
        angles = rotary + tl.load(positions + row) * DIM + tl.minimum(entry, partner)
        cos, sin = tl.load(angles, entry < DIM, 0.0), tl.load(angles + DIM // 2, entry < DIM, 0.0)
        x = x * cos + tl.where(low, -paired, paired) * sin
    x = tl.where(is_value, raw, x)

    tl.store(queries + (row * HEADS + head) * DIM + entry, x, inside & is_query)
    slot = tl.load(slots + row + tl.zeros_like(head))
    kv_head = (head - HEADS - tl.where(is_value, KV_HEADS, 0)).to(tl.int64)
    cells = pages + kv_head * head_stride + (slot * 2 + is_value.to(tl.int64)) * DIM + entry
    tl.store(cells, x, inside & (head >= HEADS) & (slot != NO_SLOT))


@kernel
def prepare_latent_heads(
    qkv: Pointer,  # [row][queries, key]
    qkv_stride: Scalar,
    gain: Pointer,
    eps: Scalar,
    rotary: Pointer,
    positions: Pointer,
    slots: Pointer,
    queries: Pointer,  # out: [row, query head, DIM]
    pages: Pointer,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS))[:, None]
    entry = tl.arange(0, PADDED_DIM)[None, :]
    inside, turned = (head <= HEADS) & (entry < DIM), (entry >= LATENT) & (entry < DIM)
    starts = qkv + row * qkv_stride + head * DIM
    x = tl.load(starts + entry, inside, 0.0)
    scale = tl.rsqrt(tl.sum(tl.where(turned, 0.0, x * x), 1, keep_dims=True) / LATENT + eps)
    plain = tl.where(head == HEADS, x * scale * tl.load(gain + entry, entry < LATENT, 0.0), x)
    # Rotation pairs each entry past the latent with its neighbour.
    index = tl.maximum(entry - LATENT, 0)
    paired = tl.load(starts + LATENT + (index ^ 1), inside & turned, 0.0)
    angles = rotary + tl.load(positions + row) * (DIM - LATENT) + index // 2
    cos, sin = tl.load(angles, turned, 0.0), tl.load(angles + (DIM - LATENT) // 2, turned, 0.0)
    x = tl.where(turned, x * cos + tl.where(index % 2 == 0, -paired, paired) * sin, plain)

    tl.store(queries + (row * HEADS + head) * DIM + entry, x, inside & (head < HEADS))
    slot = tl.load(slots + row + tl.zeros_like(head))
    tl.store(pages + slot * DIM + entry, x, inside & (head == HEADS) & (slot != NO_SLOT))
