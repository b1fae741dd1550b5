"""How the layers of real models' shapes are cut into frames."""

import pytest

from kvlens.model.spec import AttentionSpec, LatentSpec, MambaSpec, Shard
from kvlens.model.storage import Frames
from support.devices import OP_DEVICES, shared_ops
from support.ops import layout_of

MAMBA = MambaSpec("", 48, 64, 128, 1, 4, True, (0, 1), 0, None, None)


def layout(windows, max_tokens=8192, others=()):
    mixers = [AttentionSpec(8, 4, 128, 1.0, None, None, window=window) for window in windows]
    return layout_of(shared_ops("cpu", "bfloat16"), [*others, *mixers], max_tokens)


@pytest.mark.parametrize(
    ("windows", "frame_layers", "groups"),
    [
        ([None] * 30, 30, [("kv", None, 1)]),
        ([4096] * 32, 32, [("window_4096", 4096, 1)]),
        ([8192, None], 2, [("kv", None, 1)]),
        ([128, None] * 12, 12, [("kv", None, 1), ("window_128", 128, 1)]),
        ([512] * 22 + [None] * 4, 4, [("kv", None, 1), ("window_512", 512, 6)]),
        ([1024] * 52 + [None] * 10, 11, [("kv", None, 1), ("window_1024", 1024, 5)]),
        ([9, 5, None, 9], 1, [("kv", None, 1), ("window_5", 5, 1), ("window_9", 9, 2)]),
    ],
    ids=["llama", "mistral", "wide window", "gpt-oss", "gemma 1b", "gemma 27b", "three groups"],
)
def test_groups(windows, frame_layers, groups):
    made = layout(windows)
    assert (made.frame_layers, list(made.attention)) == (frame_layers, groups)
    assert made.frame_bytes == frame_layers * 16 * 4 * 2 * 128 * 2
    assert len(set(made.places.values())) == len(windows)
    owners = [group.window for group in made.attention for _ in range(group.frames)]
    for layer, (table, depth) in made.places.items():
        assert depth < frame_layers
        assert (owners[table] or 8192) == (windows[layer] or 8192)


def test_a_state_wastes_less_than_a_frame():
    made = layout([None] * 4, others=[MAMBA] * 36)
    needed = 36 * 4 * (48 * 64 * 128 + 3 * MAMBA.channels)
    assert 0 <= made.state_frames * made.frame_bytes - needed < made.frame_bytes
    assert layout([None]).state_frames == 0


@pytest.mark.parametrize("device", OP_DEVICES)
@pytest.mark.parametrize("ranks", [1, 2, 16])
@pytest.mark.parametrize(
    ("shape", "latent", "token_values"),
    [((8, 2, 128), None, 512), ((16, 1, 576), LatentSpec(512, 128, 128, None, None, None), 576)],
    ids=["grouped", "latent"],
)
def test_a_rank_holds_its_share_of_a_block(ops, shape, latent, token_values, ranks):
    spec = AttentionSpec(*shape, 1.0, None, None, latent=latent, shard=Shard(ranks - 1, ranks))
    made = layout_of(ops, [spec], 64)
    wanted = 16 // ranks * token_values * ops.dtype.itemsize
    assert made.frame_bytes == Frames(made, 1).tensor.nbytes == wanted
