"""What can be known of the GPU kernels beyond their results."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from kvlens.engine.sampling import NO_EDITS
from kvlens.model.batch import Batch, Chunk, Pages
from kvlens.model.int8 import quantize
from kvlens.model.ops.interface import NO_TOKEN, SCORE, Draw, ExpertWeights, Heads
from kvlens.model.spec import Activation, AttentionSpec, ExpertsSpec, LinearSpec, Stored
from support.checkpoints import VOCAB_SIZE, random_model
from support.decoders import Bare, Text
from support.devices import CUDA, INTERPRETER, new_ops, shared_ops, tensor_core_dot
from support.ops import NO_PAGES, layout_of, noise, placed, sweep, variation

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [sweep(80), sweep(89), 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    from kvlens.model.ops import cuda

    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    declared = {text.partition("(")[0] for text in sources.split("@kernel\ndef ")[1:]}
    output = subprocess.check_output(
        [sys.executable, "-m", "support.compile_kernels", str(capability)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["name"] for kernel in kernels} == declared
    assert [k for k in kernels if k["spare_shared_bytes"] < 0 or not k["cubin_bytes"]] == []


@pytest.mark.parametrize("device", [INTERPRETER, CUDA])
@pytest.mark.parametrize("prepare", [torch.clone, variation(quantize)], ids=["16 bits", "int8"])
def test_every_tile_in_use_gives_the_same_bits(device, prepare):
    ops = shared_ops(device, "bfloat16" if device == "cuda" else "float16")
    generator = torch.Generator().manual_seed(1)
    x, weight = torch.randn(2, 140, 330, generator=generator)
    matrix, results = ops.matrix(prepare(weight), weight[:, 0], gated=True), []
    for tile in ops.products.tiles[matrix.data.dtype]:
        out = placed(ops, x[:, :70])
        ops.products.run(placed(ops, x, ops.dtype), matrix, out, Activation.SILU, True, tile)
        results.append(out)
    assert len(results) > 1
    assert all(result.equal(results[0]) for result in results)


@pytest.mark.parametrize("device", [INTERPRETER, CUDA])
def test_a_tile_that_rounds_differently_is_not_used(device, monkeypatch):
    from kvlens.model.ops.cuda.linear import TILES, Products

    run, (first, second) = Products.run, TILES[4]

    def rounding(products, x, matrix, out, tile):
        run(products, x, matrix, out, tile=tile)
        out.view(torch.int32)[5, 5] ^= tile == second

    monkeypatch.setattr(Products, "run", rounding)
    assert new_ops(device, "float32").products.tiles[torch.float32] == [first]


def dots(work):
    """How many products of tiles the interpreter makes for it."""
    from triton.runtime.interpreter import InterpreterBuilder

    with mock.patch.object(
        InterpreterBuilder, "create_dot", autospec=True, side_effect=tensor_core_dot
    ) as dot:
        work()
    return dot.call_count


def mixed(ops, logits, live_rows):
    """Rows through three experts, of which each takes two. The rest of the batch is padding."""
    router, inner = LinearSpec({"": 3}, 20), LinearSpec({"": 20}, 12)
    spec = ExpertsSpec(router, 2, True, None, inner, Activation.SILU, Stored.APART)
    up = ops.stack(lambda expert: (noise(3, 24, 20)[expert], None), 3, gated=True)
    down = ops.stack(lambda expert: (noise(3, 20, 12)[expert], None), 3, gated=False)
    batch = Batch(layout_of(ops, [], 256), len(logits), 1)
    batch.load([Chunk([0] * live_rows, 0, NO_PAGES)], len(logits))
    x, out = (placed(ops, noise(len(logits), 20), dtype) for dtype in (ops.dtype, torch.float32))
    ops.mix_experts(x, placed(ops, logits), ExpertWeights(spec, up, down), batch, out)
    return out[:live_rows]


@pytest.mark.parametrize("device", [INTERPRETER, CUDA])
def test_experts_give_the_same_bits_in_every_tile(device, monkeypatch):
    ops = shared_ops(device, "bfloat16" if device == "cuda" else "float16")
    wanted = mixed(ops, noise(30, 3), 30)
    monkeypatch.setattr("kvlens.model.ops.cuda.experts.GROUPED_ROWS", 16)  # so that it loops
    for tile in {tile.rows: tile for tile in ops.products.tiles[ops.dtype]}.values():
        monkeypatch.setattr(ops.products, "_choose", mock.Mock(return_value=tile))
        assert mixed(ops, noise(30, 3), 30).equal(wanted)


@pytest.mark.interpreter
def test_an_expert_is_read_once_and_never_for_padding():
    ops, logits = shared_ops("interpreter", "float32"), torch.tensor([[1.0, 1, 0]] * 8)
    one_row = dots(lambda: mixed(ops, logits[:1], 1))
    logits[7, 2] = 2
    assert dots(lambda: mixed(ops, logits, 7)) == one_row < dots(lambda: mixed(ops, logits, 8))


@pytest.mark.interpreter
def test_a_windowed_row_costs_its_window(tmp_path):
    random_model("mistral-window", sliding_window=5, num_hidden_layers=1).save_pretrained(tmp_path)
    bare = Bare(tmp_path, shared_ops("interpreter", "float32"), rows=1)
    bare.frames.fill(slice(None), 0.0)
    text = Text(bare, [0] * 1001)
    assert (
        dots(lambda: bare.run(text.chunk(1000, 1001)))
        == dots(lambda: bare.run(text.chunk(8, 9)))
        > 0
    )


@pytest.mark.interpreter
@pytest.mark.parametrize("sequences", [2, 20], ids=["several lanes", "one lane"])
def test_a_shared_prefix_is_read_once(sequences):
    ops, spec = shared_ops("interpreter", "float32"), AttentionSpec(1, 1, 16, 1.0, None, None)
    batch = Batch(layout_of(ops, [spec], 272), sequences, sequences)
    pages = ops.kv_pages([spec], 16 + sequences, 16).zero_()[0]
    qkv, out = (ops.buffer(sequences, width, torch.float32) for width in (48, 16))

    def attend(chunks):
        batch.load(chunks, sequences)
        plan = ops.plan_attention(batch, sequences, spec, batch.tables[0])
        return dots(lambda: ops.attend(qkv, Heads(spec, None, None, None), pages, plan, out))

    tables = [np.array([*range(16), 16 + own], np.int32)[:, None] for own in range(sequences)]
    chunks = [Chunk([0], 256, [Pages(table)]) for table in tables]
    one_key = attend([Chunk([0], 0, [Pages(tables[0])])])
    assert attend(chunks) == attend(chunks[:1]) + (sequences - 1) * one_key


@pytest.mark.parametrize("device", [INTERPRETER, CUDA])
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        sweep("gemma3", {"sliding_window": 3, "head_dim": 256, "num_attention_heads": 2}),
        ("gpt-oss", {"sliding_window": 3, "num_hidden_layers": 2}),
        sweep("qwen3-moe", {}),
        sweep("granite", {"mamba_expand": 1, "mamba_n_groups": 2}),
        ("deepseek", {"num_hidden_layers": 1, "first_k_dense_replace": 0}),
        sweep("deepseek-lite", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_architecture_matches_the_cpu_and_itself_in_any_batch(device, tmp_path, name, fields):
    random_model(name, **fields).save_pretrained(tmp_path)
    tokens = torch.randint(VOCAB_SIZE, (11,), generator=torch.Generator().manual_seed(0)).tolist()
    bare = Bare(tmp_path, shared_ops(device, "float32"), block_size=4, rows=8)
    text, other = Text(bare, tokens), Text(bare, tokens)
    whole = torch.cat([bare.run(text.chunk(0, 7, [6, 7])), bare.run(text.chunk(7, 11, [10]))])
    on_cpu = Bare(tmp_path, shared_ops("cpu", "float32"))
    assert whole.allclose(on_cpu.run(Text(on_cpu, tokens).chunk(0, 11)), atol=1e-4)

    replayed = [text.chunk(start, end, write_from=11) for start, end in ((10, 11), (6, 9))]
    assert bare.run(*replayed, other.chunk(0, 2, [2])).equal(whole[[10, 6, 7, 8, 0, 1]])
    assert bare.run(other.chunk(2, 3)).equal(whole[2:3])


@pytest.mark.parametrize("device", [INTERPRETER, CUDA])
def test_sampling_a_row_that_is_mostly_minus_infinity(device):
    """As a draft head's is. Every lane but two is empty, and so is the first pass over them."""
    ops, finite = shared_ops(device, "float32"), [8999, 4500, 8596]
    logits = torch.full((9001,), -torch.inf)
    logits[finite] = torch.tensor([0.2, 0.1, 0.0])
    for settings, kept in [((0.0, 0, 1.0), 1), ((1.0, 40, 0.99), 3), ((1.0, 2, 1.0), 2)]:
        draws = [Draw(*settings, 0.0, 0, 0, position, NO_EDITS) for position in range(10)]
        tokens = ops.sample(placed(ops, logits.expand(10, -1)), draws).tolist()
        assert set(tokens) == set(finite[:kept])
    words = ops.score(placed(ops, logits[None]), ops.device.upload(torch.tensor([4500])))
    ((score,),) = words.cpu().numpy().view(SCORE)
    assert (score["rank"], score["top_ids"][:5].tolist()) == (2, [*finite, NO_TOKEN, NO_TOKEN])
    assert score["logprob"] == pytest.approx(logits.log_softmax(0)[4500].item(), abs=1e-5)


def test_the_gpu_tests_and_benchmark_need_no_http_stack():
    script = """
import runpy, sys, pytest
sys.modules.update(dict.fromkeys(["fastapi", "pydantic", "uvicorn", "msgspec", "orjson", "openai"]))
runpy.run_path("bench/gpu.py")
sys.exit(pytest.main(["--collect-only", "-qq", "-m", "cuda"]))
"""
    subprocess.run([sys.executable, "-P", "-c", script], cwd=Path(__file__).parents[2], check=True)
