"""An engine on the CUDA ops: on a GPU if there is one, or else in Triton's interpreter."""

import pytest
import torch

from kvlens.engine.request import HiddenQuery
from kvlens.errors import ConfigError
from kvlens.model import self_check
from kvlens.model.storage import Frames
from support.checkpoints import LAYERS, edited, random_model, tiny
from support.devices import CUDA, INTERPRETER
from support.engines import (
    SEEDED,
    as_tensor,
    full,
    hits,
    new_engine,
    outputs,
    run,
    speculating,
    tokens,
)
from support.ops import sweep

DOCUMENT = tokens(21, 1)


@pytest.fixture(params=[INTERPRETER, CUDA])
def device(request):
    return request.param


@pytest.fixture
def small(start, monkeypatch):
    """The interpreter takes a second for a step."""
    monkeypatch.setattr(self_check, "LENGTH", 3)

    def engine(folder, rows, **settings):
        sizes = {"max_num_batched_tokens": rows, "max_model_len": 272, "cache_tokens": 272}
        return start(folder, dtype="float32", **sizes | settings)

    return engine


@pytest.fixture
def depth(request, device):
    """Layers take the interpreter long, so it runs all of them only with --sweep."""
    return LAYERS if device == "cuda" or request.config.getoption("sweep") else 1


@pytest.fixture
def llama(tmp_path, depth):
    return edited(tmp_path, "llama", num_hidden_layers=depth)


@pytest.mark.parametrize("name", ["qwen3", sweep("gpt2"), sweep("deepseek")])
def test_generation_with_a_hit_in_padded_batches(small, tmp_path, depth, name):
    random_model(name, num_hidden_layers=depth).save_pretrained(tmp_path)
    engine = small(tmp_path, 8)
    hidden = HiddenQuery((depth,))
    requests = [
        full(DOCUMENT + tokens(2, 2), 3, hidden=hidden),
        full(DOCUMENT + tokens(3, 3), 3, hidden=hidden, sampling=SEEDED),
        full(tokens(2, 4), 4, hidden=hidden),
    ]
    updates = run(engine, *requests)
    assert hits(updates) == [0, len(DOCUMENT), 0]
    assert engine.cache.copied_blocks > 0
    engine.cache.clear()
    assert outputs(run(engine, requests[1])) == outputs(updates[1:2])

    on_cpu = run(new_engine(tmp_path, dtype="float32"), *requests)
    for ours, theirs in list(zip(updates, on_cpu, strict=True))[::2]:  # the noise differs
        assert ours.tokens == theirs.tokens
        logprobs = [[s.logprob for s in u.prefill.scores + u.scores] for u in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
        assert as_tensor(ours.hidden[depth]).allclose(as_tensor(theirs.hidden[depth]), atol=1e-4)


def test_a_hybrid_with_an_eagle_head_drafts_and_resumes_as_on_the_cpu(small):
    def converse(engine):
        head, drafted = engine.runner.eagle.head, []
        logits = head.logits
        head.logits = lambda x: drafted.append(logits(x).cpu().clone()) or logits(x)
        (first,) = run(engine, full(DOCUMENT[:3], 5))
        (second,) = run(engine, full([*DOCUMENT[:3], *first.tokens, 7], 1))
        assert hits([second]) == [8]
        return first.tokens + second.tokens, as_tensor(second.hidden[LAYERS]), torch.cat(drafted)

    settings = speculating("granite", "eagle", 2)
    replies, states, drafts = converse(small(tiny("granite"), 4, **settings))
    wanted = converse(new_engine(tiny("granite"), "lagging", dtype="float32", **settings))
    assert replies == wanted[0]
    assert states.allclose(wanted[1], atol=1e-4)
    assert drafts.allclose(wanted[2], atol=1e-4)


def test_graphs_use_the_current_pages_and_padding_writes_to_none(small, llama):
    engine = small(llama, 4)
    runner, decoder = engine.runner, engine.runner.decoder
    old, runner.frames = runner.frames, Frames(decoder.batch.layout, 17)
    for pages in (old, runner.frames):
        pages.fill(slice(None), torch.nan)
    decoder.attach(runner.frames.tensor, runner.cached_layers)
    run(engine, full(tokens(3, 1), 0))
    assert old.tensor.isnan().all()
    written = runner.frames.tensor.unflatten(3, (16, -1)).isfinite().all(4).flatten(2)
    assert written.all(0).all(0).nonzero().flatten().tolist() == [0, 1, 2]
    assert runner.frames.tensor.isfinite().sum() * 17 * 16 == 3 * runner.frames.tensor.numel()


@pytest.mark.parametrize(("rows", "case"), [(1, "resumed rows"), (4, "rows in a batch of 4")])
def test_the_self_check_refuses_kernels_that_depend_on_the_batch(
    small, llama, monkeypatch, rows, case
):
    from kvlens.model.decoder import Decoder

    forward = Decoder.forward

    def off_by_a_bit(decoder, chunks, taps, drawn=None):
        states = forward(decoder, chunks, taps, drawn)
        if len(states[max(taps)]) == rows:
            states[max(taps)].view(torch.int32)[-1, -1] ^= 1
        return states

    monkeypatch.setattr(Decoder, "forward", off_by_a_bit)
    with pytest.raises(ConfigError, match=f"self-check failed: {case} differ"):
        small(llama, 4)


def test_running_out_of_memory_names_the_flags(small, llama, monkeypatch):
    from kvlens.model.ops.cuda.ops import CudaOps

    def full_up(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CudaOps, "kv_pages", full_up)
    with pytest.raises(ConfigError, match=r"--max-num-batched-tokens.*--gpu-memory-utilization"):
        small(llama, 4)
