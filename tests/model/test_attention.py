"""Attention against float64 torch, and each row against the same row in another batch."""

from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvlens.model.batch import Batch, Chunk, Pages
from kvlens.model.ops.interface import Heads, Norm
from kvlens.model.spec import AttentionSpec, LatentSpec, Shard
from support.devices import OP_DEVICES
from support.ops import check_close, layout_of, noise, placed, variation

pytestmark = pytest.mark.parametrize("device", OP_DEVICES)


class Attending:
    """One layer's pages, all NaN at first, and a sequence's projected rows."""

    def __init__(
        self,
        ops,
        heads,
        kv_heads,
        dim,
        length,
        block_size=16,
        sinks=False,
        latent=0,
        ranks=1,
        **limits,
    ):
        self.ops, self.length, self.block_size = ops, length, block_size
        compressed = LatentSpec(latent, 0, 0, None, None, None) if latent else None
        self.spec = spec = AttentionSpec(
            heads, kv_heads, dim, dim**-0.5, None, None, latent=compressed, **limits
        )
        self.qkv = noise(length, (heads + spec.vectors * kv_heads) * dim)
        angles = noise(length, (dim - latent) // 2) * 3
        self.rotary = torch.cat([angles.cos(), angles.sin()], 1)
        self.gains = noise(2, spec.value_dim) / 4 + 1
        query_norm, key_norm = (Norm(ops.constant(gain), None, 1e-3) for gain in self.gains)
        self.sinks = noise(heads) + 2 if sinks else torch.full((heads,), -torch.inf)
        sinks = ops.constant(self.sinks) if sinks else None
        weights = None if latent else query_norm, key_norm, ops.constant(self.rotary), sinks
        specs = [replace(spec, shard=Shard(rank, ranks)) for rank in range(ranks)]
        self.shards = [Heads(own, *weights) for own in specs]
        count = -(-length // block_size)
        self.pages = np.arange(2 * count, 0, -2, dtype=np.int32)[:, None]
        self.storage = ops.kv_pages(specs, 2 * count + 1, block_size)  # a layer for each rank
        self.storage.fill_(torch.nan)

    def first_seen(self, position):
        return max(self.spec.first_key, position - (self.spec.window or self.length) + 1)

    def held(self, start):
        """Blocks before the window are in frame 0, which stays NaN."""
        pages = self.pages.copy()
        pages[: min(self.first_seen(start), start) // self.block_size] = 0
        return pages

    def fork(self, blocks):
        """Another sequence in the same storage, which shares this many blocks."""
        other, length = copy(self), blocks * self.block_size
        other.qkv = torch.cat([self.qkv[:length], -self.qkv[length:]])
        other.pages = np.concatenate([self.pages[:blocks], self.pages[blocks:] - 1])
        return other

    def step(self, *spans, write_from=0, padding=0, owners=None):
        """Attend to (start, end) spans in one batch, each as a sequence; by default, like this."""
        ops, spec, ranks = self.ops, self.spec, len(self.shards)
        spans = list(zip(owners or [self] * len(spans), spans, strict=True))
        qkv = torch.cat([owner.qkv[start:end] for owner, (start, end) in spans])
        size = len(qkv) + padding
        padded = placed(ops, torch.cat([qkv, torch.full((padding, qkv.shape[1]), torch.nan)]))
        chunks = [
            Chunk([0] * (end - start), start, [Pages(owner.held(start), write_from)])
            for owner, (start, end) in spans
        ]
        out = ops.buffer(size, spec.heads * spec.value_dim, ops.operand_dtype)
        parts = ops.buffer(ranks * size, spec.heads * (spec.value_dim + 1), torch.float32)
        parts = parts.unflatten(0, (ranks, size))
        for heads, storage, part in zip(self.shards, self.storage, parts, strict=True):
            layout = layout_of(ops, [heads.spec], self.length, self.block_size)
            batch = Batch(layout, size, len(spans))
            batch.load(chunks, size)
            plan = ops.plan_attention(batch, size, heads.spec, batch.tables[0])
            ops.attend(padded, heads, storage, plan, part if ranks > 1 else out)
        if ranks > 1:  # in two runs of heads, as two ranks would
            for own, merged in zip(parts.chunk(2, 2), out.chunk(2, 1), strict=True):
                ops.merge_attention(own, spec.value_dim, merged)
        return out[: len(qkv)].cpu()

    def prepared(self):
        """Queries, keys and values, as [head, position, entry]."""
        spec, (cos, sin) = self.spec, self.rotary.chunk(2, 1)
        rows = self.qkv.double().view(self.length, -1, spec.head_dim).transpose(0, 1)

        def normed(x, index):
            return functional.rms_norm(x, x.shape[-1:], eps=1e-3) * self.gains[index]

        def rotated(low, high):
            return low * cos - high * sin, high * cos + low * sin

        if spec.latent:
            plain, rest = rows.tensor_split([spec.value_dim], 2)
            plain[-1] = normed(plain[-1], 1)
            rest = torch.stack(rotated(rest[:, :, ::2], rest[:, :, 1::2]), 3).flatten(2)
            return *torch.cat([plain, rest], 2).tensor_split([-1]), plain[-1:]
        *compared, values = rows.split([spec.heads, spec.kv_heads, spec.kv_heads])
        halves = (normed(x, index).chunk(2, 2) for index, x in enumerate(compared))
        return *(torch.cat(rotated(*pair), 2) for pair in halves), values

    def reference(self):
        spec, (queries, keys, values) = self.spec, self.prepared()
        keys, values = (x.repeat_interleave(spec.heads // spec.kv_heads, 0) for x in (keys, values))
        at = torch.arange(self.length)
        lowest = torch.tensor([self.first_seen(position) for position in range(self.length)])
        unseen = (at > at[:, None]) | (at < lowest[:, None])
        scores = (queries @ keys.mT * spec.scale).masked_fill(unseen, -torch.inf)
        scores = torch.cat([scores, self.sinks.view(-1, 1, 1).expand(-1, self.length, 1)], 2)
        return (scores.softmax(2)[:, :, :-1].nan_to_num() @ values).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        variation((3, 1, 64, 600), {}),
        ((2, 2, 10, 70), {}),
        variation((8, 2, 128, 70), {}),
        variation((71, 1, 80, 21), {}),
        ((2, 1, 16, 600), {"window": 300, "sinks": True}),
        variation((2, 1, 16, 300), {"window": 24}),
        variation((2, 2, 10, 70), {"window": 1}),
        ((8, 1, 80, 70), {"window": 32, "first_key": 3, "sinks": True}),
        variation((4, 2, 32, 70), {"sinks": True}),
        variation((4, 2, 32, 70), {"first_key": 1}),
        variation((8, 1, 88, 300), {"latent": 80}),
        variation((3, 1, 27, 70), {"latent": 21}),
        variation((2, 1, 16, 1100), {"ranks": 2}),
        variation((2, 1, 16, 1100), {"ranks": 2, "window": 601}),
        variation((4, 2, 10, 70), {"ranks": 4, "first_key": 1}),
        variation((2, 1, 16, 21), {"ranks": 16, "sinks": True}),
        ((2, 1, 16, 40), {"ranks": 2, "window": 23, "sinks": True}),
        variation((2, 2, 16, 40), {"ranks": 2, "window": 1}),
        ((2, 1, 27, 40), {"ranks": 2, "latent": 21}),
    ],
    ids=str,
)
def test_attention(request, ops, shape, options):
    if options:
        request.getfixturevalue("costly")
    first, length = Attending(ops, *shape, **options), shape[-1]
    whole = first.step((0, length))
    check_close(whole, first.reference(), ops.dtype)

    chunked = Attending(ops, *shape, block_size=64, **options)
    ends = [1, 2, 17, length - 2, length - 1, length]
    assert torch.cat([chunked.step(span) for span in zip([0, *ends], ends, strict=False)]).equal(
        whole
    )

    places = [place for place in (0, 15, 16, 20, 255, 256, 511, 512, 599) if place < length]
    mixed = first.step(*((place, place + 1) for place in places), (3, 19), write_from=length)
    assert mixed.equal(whole[[*places, *range(3, 19)]])


@pytest.mark.parametrize(
    ("options", "start", "end"),
    [
        variation({"window": 24}, 270, 271),
        ({"window": 24}, 275, 300),
        ({"window": 5}, 41, 43),
        variation({"window": 100, "sinks": True}, 290, 300),
        ({"first_key": 1}, 1, 40),
        ({"window": 5, "ranks": 2}, 41, 43),
        variation({"window": 24, "latent": 8}, 50, 70),
    ],
    ids=str,
)
def test_slots_that_no_row_sees_may_hold_nan(ops, costly, options, start, end):
    clean, stale = (Attending(ops, 2, 1, 16, end, **options) for _ in range(2))
    stale.step((0, start), write_from=stale.first_seen(start))
    assert stale.step((start, end)).equal(clean.step((0, end))[start:])


@pytest.mark.variation
@pytest.mark.parametrize("options", [{}, {"window": 9, "sinks": True}, {"latent": 16}], ids=str)
def test_merged_shards_match_the_whole(ops, costly, options):
    whole, merged = (Attending(ops, 2, 1, 24, 50, ranks=n, **options).step((0, 50)) for n in (1, 2))
    check_close(merged, whole.double(), ops.dtype)


@pytest.mark.variation
@pytest.mark.parametrize("options", [{}, {"ranks": 2}, {"ranks": 4, "latent": 8}], ids=str)
def test_sequences_that_part_ways_inside_a_shards_tile(ops, costly, options):
    first = Attending(ops, 2, 1, 16, 100, **options)
    pair = first, first.fork(5)
    wanted = [owner.step((0, 100)) for owner in pair]
    places = [99, 99, 80, 79, 81, 95, 96, 64, 63, 3, 0, 98] * 4  # enough rows for spans of several
    spans, owners = [(place, place + 1) for place in places], pair * (len(places) // 2)
    rows = first.step(*spans, write_from=100, owners=owners)
    assert rows.equal(torch.stack([wanted[row % 2][place] for row, place in enumerate(places)]))
    assert not rows[0].equal(rows[1])


@pytest.mark.parametrize(
    ("options", "most_runs"),
    [
        ({"sinks": True}, 16),
        variation({"first_key": 1}, 1),
        variation({"latent": 8}, 16),
        variation({"ranks": 2}, 16),
        variation({"window": 300}, 16),
    ],
    ids=str,
)
def test_sequences_that_share_whole_splits(ops, device, costly, monkeypatch, options, most_runs):
    if device != "cpu":
        monkeypatch.setattr("kvlens.model.ops.cuda.attention_launch.MOST_RUNS", most_runs)
    first = Attending(ops, 6, 1, 16, 530, **options)
    second = first.fork(17)
    wanted = {first: first.step((0, 530))}
    wanted[second] = torch.cat([wanted[first][:272], second.step((272, 530))])
    few = [(first, at, at + 1) for at in (529, 511, 510, 3, 520)]
    few += [(second, 520, 523), (second, 529, 530), (first, 255, 257)]
    many = [*few, (first, 500, 520), (second, 300, 301), (first, 520, 529), (first, 254, 255)]
    many += [(first, 512, 513)] * 12
    # On a GPU, a few rows have several lanes, and many have one.
    for rows, padding in ((few, 0), (many, 300 if device == "cuda" else 0)):
        owners, spans = [row[0] for row in rows], [row[1:] for row in rows]
        together = first.step(*spans, write_from=530, owners=owners, padding=padding)
        assert together.equal(torch.cat([wanted[owner][start:end] for owner, start, end in rows]))


@pytest.mark.parametrize("padding", [1, 40])
def test_padding_rows_touch_no_page(ops, padding):
    if not ops.batch_sizes(2):
        pytest.skip("these ops pad no batch")
    plain, padded = (Attending(ops, 4, 2, 32, 40) for _ in range(2))
    for span in ((0, 37), (37, 38), (38, 40)):
        assert padded.step(span, padding=padding).equal(plain.step(span))
        assert padded.storage.view(torch.uint8).equal(plain.storage.view(torch.uint8))
