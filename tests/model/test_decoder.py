"""A hybrid's rows are the same bits however they are run, and the self-check notices if not."""

from itertools import pairwise

import pytest
import torch

from kvlens.errors import ConfigError
from kvlens.model.batch import States
from kvlens.model.decoder import Decoder
from kvlens.model.ops.cpu import team
from kvlens.model.self_check import check_exactness
from kvlens.model.storage import Frames
from support.checkpoints import HYBRID, MAX_TOKENS, tiny
from support.decoders import Bare, Text
from support.devices import CUDA, new_ops, shared_ops
from support.engines import LONG, tokens

MODELS = [(name, "bfloat16") for name in [*HYBRID, "qwen3-moe", "deepseek-lite"]]
MODELS += [("gpt-oss", "float32"), ("granite", "float32")]
DOCUMENT = tokens(LONG, 1)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


def cold_run(name, ops, text=DOCUMENT):
    bare = Bare(tiny(name), ops)
    rows = bare.run(Text(bare, text).chunk(0, len(text)))
    assert rows.isfinite().all()
    return rows


@pytest.mark.parametrize("block_size", [16, 64])
@pytest.mark.parametrize(("name", "dtype"), MODELS)
def test_chunks_and_batches(device, name, dtype, block_size):
    ops, other = shared_ops(device, dtype), tokens(LONG // 2, 2)
    cold, other_cold = cold_run(name, ops), cold_run(name, ops, other)
    bare = Bare(tiny(name), new_ops(device, dtype, threads=1), block_size)
    text, neighbour = Text(bare, DOCUMENT), Text(bare, other)
    for start, end in pairwise([0, 1, 3, 39, 40, 255, 257, 322, 323, 598, 599, LONG]):
        ours = text.chunk(start, end, [end])
        if end // 2 > start // 2:
            rows = bare.run(neighbour.chunk(start // 2, end // 2, [end // 2]), ours)
            assert rows.equal(torch.cat([other_cold[start // 2 : end // 2], cold[start:end]]))
        else:
            assert bare.run(ours).equal(cold[start:end])


@pytest.mark.parametrize(("name", "dtype"), MODELS)
def test_a_replay_from_saved_states_writes_nothing(device, name, dtype):
    bare = Bare(tiny(name), shared_ops(device, dtype))
    text = Text(bare, DOCUMENT)
    cold = bare.run(text.chunk(0, LONG, saves=[2, 17, 18, 256, 411, 599]))
    assert cold.equal(cold_run(name, bare.layout.ops))
    before = bare.frames.tensor.view(torch.uint8).clone()
    spans = [(17, 18), (18, 19), (256, 300), (0, 30), (2, 5), (411, 412), (411, 590), (599, LONG)]
    rows = bare.run(*(text.chunk(start, end, write_from=LONG) for start, end in spans))
    assert rows.equal(torch.cat([cold[start:end] for start, end in spans]))
    assert bare.frames.tensor.view(torch.uint8).equal(before)


@pytest.mark.parametrize("name", ["granite", "granite-dense"])
def test_a_state_lives_long(name):
    """Otherwise a wrong state would pass the tests of exactness."""
    bare = Bare(tiny(name), shared_ops("cpu", "float32"))
    text = Text(bare, DOCUMENT)
    cold = bare.run(text.chunk(0, LONG, saves=[400]))
    forgetful = text.chunk(400, LONG, write_from=LONG)
    forgetful.states = States(None, {})
    assert (bare.run(forgetful)[-1] - cold[-1]).norm() > 1e-3 * cold[-1].norm()


@pytest.mark.parametrize("name", ["gpt-oss", "granite", "deepseek"])
def test_a_thread_that_is_a_whole_pass_late_finds_no_job(name):
    bare = Bare(tiny(name), new_ops("cpu", "bfloat16", threads=1))
    program = bare.decoder._program(frozenset([bare.final]))
    for seed in range(8):  # layers must differ in how many experts they use
        bare.run(Text(bare, tokens(3, seed)).chunk(0, 3))
        counters = program._counters.copy()
        team.run(program._addresses, 3, counters.ctypes.data, program._workers)
        assert (counters == program._counters).all()


def checked(name, device, spare_blocks=None):
    bare = Bare(tiny(name), shared_ops(device, "bfloat16"), rows=64)
    layout, taps = bare.layout, frozenset([bare.final])
    if spare_blocks:
        count = 2 * layout.state_frames + spare_blocks * layout.tables
        bare.decoder.attach(Frames(layout, count).tensor, taps)
    check_exactness(bare.decoder, MAX_TOKENS, taps)


@pytest.mark.parametrize("spare_blocks", [None, 1])
@pytest.mark.parametrize("name", ["qwen2-window", "gpt-oss", "granite"])
def test_the_self_check_passes_in_the_frames_that_exist(monkeypatch, device, name, spare_blocks):
    forward, ends, frames = Decoder.forward, [], []

    def watched(decoder, chunks, taps):
        for chunk in chunks:
            ends.append(chunk.start + len(chunk.tokens))
            frames.extend(decoder.frames.shape[2] - pages.frames.max() for pages in chunk.pages)
        return forward(decoder, chunks, taps)

    monkeypatch.setattr(Decoder, "forward", watched)
    checked(name, device, spare_blocks)
    assert max(ends) == (16 if spare_blocks else LONG)
    assert min(frames) > 0


def test_the_self_check_refuses_a_state_that_is_saved_a_token_late(monkeypatch, device):
    forward = Decoder.forward

    def late(decoder, chunks, taps):
        for chunk in chunks:
            saves = {chunk.start + len(chunk.tokens): own for own in chunk.states.saves.values()}
            chunk.states = States(chunk.states.source, saves)
        return forward(decoder, chunks, taps)

    monkeypatch.setattr(Decoder, "forward", late)
    with pytest.raises(ConfigError, match="resumed rows differ"):
        checked("granite", device)
