"""Engines of several ranks: this process is rank 0, and the others are real processes on gloo.

`--layout` runs the whole of test_exactness.py in this way.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvlens.engine.build import build_engine
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import HiddenQuery
from kvlens.errors import ConfigError
from kvlens.model import self_check
from kvlens.model.parallel import group
from support.checkpoints import HYBRID, LAYERS, TINY, edited, random_model, tiny
from support.devices import CUDA, INTERPRETER, shared_ops
from support.engines import (
    LONG,
    SEEDED,
    as_tensor,
    cold,
    full,
    hits,
    new_engine,
    outputs,
    plain,
    run,
    speculating,
    tokens,
)
from support.heads import tiny_head
from support.ranks import divisible, shared_world

DOCUMENT = tokens(LONG - 13, 1)
EVERY_LAYER = HiddenQuery(tuple(range(LAYERS + 1)))
# Layouts in which each of these is cut as another model is.
ALIKE = {("llama3", 1), ("yarn", 1), ("qwen2-window", 1), ("mistral-window", 1), ("qwen3", 1)}
ALIKE |= {("deepseek", 1), ("deepseek-lite", 2), ("granite", 2)}
SPREAD = "deepseek", "deepseek-lite", "qwen3", "gemma3", "gpt-oss", "granite"
LAYOUTS = [
    pytest.param(name, size, marks=[pytest.mark.sweep] * ((name, size) in ALIKE))
    for size, names in ((1, TINY | HYBRID), (2, SPREAD))
    for name in names
]


def parallel(folder, ranks=2, context_ranks=1, **settings):
    sizes = {"tensor_parallel_size": ranks, "decode_context_parallel_size": context_ranks}
    return new_engine(folder, **sizes, **settings)


def requests():
    return [full(DOCUMENT + tokens(13, 2), 4), full(DOCUMENT + tokens(40, 3), 4, sampling=SEEDED)]


def check_parity(engine, folder, length=LONG):
    """Every hidden state, and the likeliest tokens at each position."""
    prompt = tokens(length, 5)
    (update,) = run(engine, plain(prompt, 0, hidden=EVERY_LAYER, prompt_logprobs=20))
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        theirs = model(torch.tensor([prompt]), output_hidden_states=True)
    for layer, (wanted,) in enumerate(theirs.hidden_states):
        errors = (as_tensor(update.hidden[layer]) - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert errors.max() < 1e-4
    logprobs, scores = theirs.logits[0, :-1].log_softmax(1), update.prefill.scores
    ours = torch.tensor([score.top_logprobs for score in scores])
    ids = torch.tensor([score.top_ids for score in scores])
    for wanted in (logprobs.topk(20).values, logprobs.gather(1, ids)):
        assert (ours - wanted).abs().max() < 1e-3


def check_exactness(engine):
    """Cold and alone, against together and from a page that was copied."""
    expected = outputs(cold(engine, *requests()))
    updates = run(engine, *requests())
    assert hits(updates)[1] >= 512 and engine.cache.copied_blocks
    assert outputs(updates) == expected
    return expected


@pytest.mark.parametrize(("name", "context_ranks"), LAYOUTS)
def test_parity_and_exactness(name, context_ranks):
    folder = divisible(name, 2, context_ranks)
    engine = parallel(folder, 2, context_ranks, dtype="float32", max_num_batched_tokens=257)
    check_parity(engine, folder)
    check_exactness(engine)


@pytest.mark.parametrize("device", ["lagging", CUDA])
@pytest.mark.parametrize("name", ["deepseek", "granite"])
def test_a_step_in_flight_with_any_block_size_and_preemption(device, name):
    folder = divisible(name, 2, 2)
    expected = check_exactness(parallel(folder, 2, 2, device=device))
    small = {"cache_tokens": 704, "block_size": 64, "max_num_batched_tokens": 100}
    engine = parallel(folder, 2, 2, device=device, **small)
    _, *updates = run(engine, plain(tokens(60, 4), 20), *requests())
    assert engine.counters().preemptions and outputs(updates) == expected


@pytest.mark.parametrize("device", [INTERPRETER, CUDA])
def test_collectives_are_replayed_with_the_gpus_kernels(device, monkeypatch):
    monkeypatch.setattr(self_check, "LENGTH", 3)  # the interpreter takes a second for a step
    folder = tiny("mistral").with_name("one-layer")
    random_model("mistral", num_hidden_layers=1, num_attention_heads=2).save_pretrained(folder)
    sizes = {"max_num_batched_tokens": 2, "max_model_len": 16, "cache_tokens": 32}
    request = plain(tokens(3, 1), 3, logprobs=0)
    (wanted,) = run(new_engine(folder, dtype="float32"), request)
    engine = parallel(folder, 2, 2, device=device, dtype="float32", **sizes)
    (update,) = run(engine, request)
    assert update.tokens == wanted.tokens
    assert [s.logprob for s in update.scores] == pytest.approx(
        [s.logprob for s in wanted.scores], abs=1e-4
    )
    assert device == "cuda" or engine.runner.decoder.ops.device.replays > 3


@pytest.mark.parametrize("without", [(), ("embed_tokens.weight", "lm_head.weight")])
def test_an_eagle_head_drafts_as_it_does_in_one_process(without):
    folder, head = tiny("deepseek"), tiny_head("deepseek", without=without, draft_vocab_size=331)
    settings, accepted = speculating("deepseek", head, 2) | {"dtype": "float32"}, []
    hot = full(DOCUMENT, 30, sampling=replace(SEEDED, temperature=3.0, top_k=0, top_p=1.0))
    for start in (new_engine, lambda *given, **more: parallel(*given, 2, 2, **more)):
        (update,) = run(engine := start(folder, **settings), hot)
        accepted.append(engine.counters().accepted_by_position)
    assert accepted[0] == accepted[1] and sum(accepted[0])
    assert outputs([update]) == outputs(run(parallel(folder, 2, 2, dtype="float32"), hot))


def test_mxfp4_is_cut_between_its_blocks(tmp_path):
    random_model("gpt-oss", intermediate_size=96).save_pretrained(tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs_ = weights.pop(name).shape
        shape = experts, outputs_, inputs // 32
        for part, low, high, more in (("blocks", 0, 256, [16]), ("scales", 120, 125, [])):
            values = torch.randint(low, high, (*shape, *more), generator=generator)
            weights[f"{name}_{part}"] = values.byte()
    save_file(weights, path)
    request = plain(tokens(40, 1), 0, hidden=HiddenQuery((LAYERS,)))
    whole, cut = (
        as_tensor(run(start(tmp_path, dtype="float32"), request)[0].hidden[LAYERS])
        for start in (new_engine, parallel)
    )
    assert torch.allclose(whole, cut, atol=1e-4) and not whole.equal(cut)


@pytest.mark.parametrize(
    ("name", "speculator", "device"),
    [("deepseek", "off", "cpu"), ("deepseek", "eagle", "cpu"), ("granite", "off", "lagging")],
)
def test_another_engine_finds_every_ranks_part_on_disk(tmp_path, name, speculator, device):
    from support.tiers import loads, through, tiered  # the GPU's tests have no storage libraries

    first, second = (full([7] * 150 + [token] * 400, 4) for token in (8, 9))
    longer, folder = full([*first.prompt, 5], 4), divisible(name, 2, 2)
    settings = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "device": device}
    settings |= speculating(name, speculator, 2) | {"disk_cache": str(tmp_path)}
    uncached = new_engine(folder, **settings, enable_prefix_caching=False)
    expected = outputs(run(uncached, second, longer))
    with tiered(folder, **settings) as engine:
        through(engine, first)
    with tiered(folder, **settings) as engine:
        updates = [*through(engine, second), *through(engine, longer)]
    assert outputs(updates) == expected and all(loads(updates[name == "granite" :]))
    assert hits(updates) == [0 if name == "granite" else 150, 550]  # no state was saved at 150


def test_frames_are_read_from_every_rank_and_written_back():
    engine = parallel(tiny("deepseek"), 2, 2, cache_tokens=1024)
    first, second = requests()
    expected = outputs(cold(engine, second))
    run(engine, first)
    frames, every = engine.runner.frames, np.arange(64, dtype=np.int32)
    data = frames.read(every)
    assert data.shape == (64, engine.cache.geometry.frame_bytes)
    frames.fill(slice(None), 0.0)
    assert not frames.read(every).any()
    frames.write(every, data)
    updates = run(engine, second)
    assert hits(updates) == [len(DOCUMENT)] and outputs(updates) == expected


@pytest.mark.parametrize(
    ("name", "context_ranks", "share"),
    [("llama", 1, 2), ("deepseek", 1, 1), ("deepseek", 2, 2), ("mistral", 2, 2)],
)
def test_a_ranks_share_of_the_keys_and_values(name, context_ranks, share):
    alone, cut = new_engine(tiny(name)), parallel(tiny(name), 2, context_ranks)
    assert alone.runner.frames.tensor.nbytes == share * cut.runner.frames.tensor.nbytes
    assert alone.info.fingerprint != cut.info.fingerprint


def test_cpu_ranks_on_one_host_share_its_budget():
    settings = {"cache_tokens": None, "cache_memory": 8 << 20}
    alone, cut = new_engine(tiny("llama"), **settings), parallel(tiny("llama"), **settings)
    assert cut.cache.geometry == alone.cache.geometry


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3-moe", "granite"])
def test_a_rank_packs_half_of_the_weights(name, monkeypatch):
    def packed(start):
        ops, sizes = shared_ops("cpu", "float32"), []
        stack = type(ops).stack

        def counting(self, read, count, gated):
            sizes.append(count * read(0)[0].numel())
            return stack(self, read, count, gated)

        with monkeypatch.context() as patch:
            patch.setattr(type(ops), "stack", counting)
            start(tiny(name), max_model_len=16)
        return sum(sizes) - (1024 * 64 if name == "gpt2" else 0)  # its positions are not cut

    assert 0.5 <= packed(parallel) / packed(new_engine) < 0.52


def test_a_refusal_while_loading_leaves_no_rank_waiting(tmp_path):
    with pytest.raises(ConfigError, match=r"^model.layers.0.mlp.gate_proj.weight has shape"):
        parallel(edited(tmp_path, "llama", intermediate_size=64))


def test_a_rank_with_other_instructions_is_refused(monkeypatch):
    monkeypatch.setattr(ops := shared_ops("cpu", "bfloat16"), "identity", "cpu-other")
    config = EngineConfig(str(tiny("llama")), device="cpu", tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="Rank 1 has another kind of device, instruction set"):
        build_engine(config, ops, shared_world(2))


@pytest.mark.parametrize(
    ("name", "fields", "sizes", "message"),
    [
        ("llama", {}, (4, 1), "--tensor-parallel-size 4 must divide the model's 6 attention heads"),
        ("llama", {"num_key_value_heads": 3}, (2, 1), "3 KV heads, or be a multiple"),
        ("llama", {}, (2, 2), "With 2 KV heads and --tensor-parallel-size 2, that is 1"),
        ("llama", {}, (1, 2), "size 2 must divide --tensor-parallel-size, which is 1"),
        ("mistral", {}, (3, 3), "size 3 must divide --block-size, which is 16"),
        ("granite", {"mamba_n_groups": 3}, (2, 1), "3 Mamba groups"),
        ("granite-dense", {}, (6, 1), "8 Mamba heads"),
        ("gpt-oss", {}, (6, 1), "cut in 2 at most"),
    ],
)
def test_a_layout_that_cannot_work_starts_no_rank(
    tmp_path, monkeypatch, name, fields, sizes, message
):
    monkeypatch.delattr("kvlens.engine.ranks.meeting.spawn")
    layout = dict(zip(("tensor_parallel_size", "decode_context_parallel_size"), sizes, strict=True))
    with pytest.raises(ConfigError, match=message):
        build_engine(EngineConfig(str(edited(tmp_path, name, **fields)), **layout))


def test_mamba_groups_that_divide_among_the_ranks(tmp_path):
    random_model("granite", mamba_n_groups=2).save_pretrained(tmp_path)
    check_parity(parallel(tmp_path, dtype="float32"), tmp_path, 130)


def test_four_ranks(tmp_path):
    """Two contexts of two, Mamba groups that span two, and long sums that the ranks share."""
    heads = {"num_attention_heads": 12, "mamba_n_heads": 12, "mamba_n_groups": 2}
    random_model("granite", **heads).save_pretrained(tmp_path)
    engine = parallel(tmp_path, 4, 2, dtype="float32")
    assert 100 * 96 * 4 < group.LARGE_TERM < 512 * 96 * 4
    check_parity(engine, tmp_path)
    check_exactness(engine)
