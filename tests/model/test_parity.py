"""The decoder against transformers."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from kvlens.engine.request import HiddenQuery
from support.checkpoints import (
    GPT2,
    HYBRID,
    MAX_TOKENS,
    SMOL,
    TINY,
    edited,
    random_model,
    real,
    tiny,
)
from support.decoders import Bare
from support.devices import CUDA, shared_ops
from support.engines import LONG, as_tensor, new_engine, plain, run, tokens


def reference(folder, prompt, dtype):
    """Every hidden state, then the logits."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    for module in model.modules():
        if isinstance(module, Conv1D):  # stored by column, its bfloat16 product is 20 times faster
            module.weight.data = module.weight.data.T.contiguous().T
    with torch.no_grad():
        output = model(torch.tensor([prompt]), output_hidden_states=True)
    return [values[0].float() for values in (*output.hidden_states, output.logits)]


def ours(engine, prompt):
    if isinstance(engine, Bare):
        return engine.everything(prompt)
    decoder = engine.runner.decoder
    layers = tuple(range(engine.info.layers + 1))
    (update,) = run(engine, plain(prompt, 0, hidden=HiddenQuery(layers)))
    states = [as_tensor(update.hidden[layer]) for layer in layers]
    parts = states[-1].to(decoder.ops.device.place).split(decoder.ops.logit_rows)
    logits = torch.cat([decoder.logits(part).cpu().clone() for part in parts])
    return [values.float() for values in (*states, logits)]


def row_errors(values, exact):
    return (values - exact).norm(dim=1) / exact.norm(dim=1)


def bare(device):
    return lambda folder, dtype: Bare(folder, shared_ops(device, dtype))


def check_parity(start, folder, *prompts):
    def joined(outputs):
        return [torch.cat(parts) for parts in zip(*map(outputs, prompts), strict=True)]

    exact = joined(partial(reference, folder, dtype=torch.float32))
    wide = joined(partial(ours, start(folder, dtype="float32")))
    for values, wanted in zip(wide, exact, strict=True):
        assert row_errors(values, wanted).max() < 1e-4
    theirs = joined(partial(reference, folder, dtype=torch.bfloat16))
    narrow = joined(partial(ours, start(folder, dtype="bfloat16")))
    for values, rival, wanted in zip(narrow, theirs, exact, strict=True):
        assert row_errors(values, wanted).mean() <= row_errors(rival, wanted).mean()


@pytest.mark.parametrize("name", TINY)
def test_tiny_checkpoints(start, name):
    check_parity(start, tiny(name), tokens(LONG, 1))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", HYBRID)
def test_tiny_hybrids(device, name):
    check_parity(bare(device), tiny(name), tokens(MAX_TOKENS, 1))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("qwen3", {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 2}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 16, "norm_topk_prob": True}),
        ("qwen3-moe", {"mlp_only_layers": [], "decoder_sparse_step": 2, "attention_bias": True}),
        ("gemma3", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gpt-oss", {"attention_bias": False, "swiglu_limit": 2.0, "swiglu_alpha": 1.0}),
        ("granite", {"time_step_limit": (0.3, 0.9), "mamba_d_conv": 2, "attention_bias": True}),
        ("granite", {"mamba_n_groups": 3}),
        ("deepseek", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
        ("deepseek", {"first_k_dense_replace": 0, "topk_method": "greedy", "n_shared_experts": 1}),
        ("deepseek-lite", {"kv_lora_rank": 22, "qk_nope_head_dim": 6, "v_head_dim": 9}),
    ],
    ids=str,
)
def test_options(tmp_path, name, fields):
    model = random_model(name, **fields)
    if "mamba_n_groups" in fields and not hasattr(model.model.layers[0].mamba.norm, "group_size"):
        pytest.skip("this transformers norms all groups together")
    if "swiglu_alpha" in fields and model.model.layers[0].mlp.experts.alpha != 1.0:
        pytest.skip("this transformers ignores the gate's options")
    model.save_pretrained(tmp_path)
    # Rounding sends a few rows to another expert, on either side, so one prompt is too few.
    check_parity(bare("cpu"), tmp_path, *(tokens(130, seed) for seed in range(1, 5)))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("mistral-window", {"sliding_window": 41}),
        ("qwen2-window", {"sliding_window": 299}),
        ("gemma3", {"sliding_window": 101}),
        ("gpt-oss", {"sliding_window": 23}),
        ("gpt-oss", {"swiglu_limit": 1e9}),
        ("granite", {"num_experts_per_tok": 3}),
        ("qwen3-moe", {"norm_topk_prob": True}),
        ("deepseek", {"topk_group": 3}),
    ],
    ids=str,
)
def test_parity_would_notice_a_small_mistake(tmp_path, name, fields):
    folders, prompt = (edited(tmp_path, name, **fields), tiny(name)), tokens(LONG, 1)
    wrong, right = (ours(bare("cpu")(folder, "float32"), prompt)[-1] for folder in folders)
    assert row_errors(wrong, right).max() > 1e-2


@pytest.mark.parametrize("length", [270, pytest.param(LONG, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_checkpoints(name, length):
    from pydoc_data.topics import topics

    folder = real(name)
    prompt = AutoTokenizer.from_pretrained(folder).encode(topics["assignment"][:4000])[:length]
    assert len(prompt) == length
    check_parity(new_engine, folder, prompt)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_generated_tokens_and_logprobs(start, name):
    prompt = tokens(LONG, 2)
    request = plain(prompt, 12, logprobs=4, prompt_logprobs=4)
    (update,) = run(start(tiny(name), dtype="float32"), request)
    sequence = prompt + update.tokens
    logprobs = reference(tiny(name), sequence[:-1], torch.float32)[-1].log_softmax(-1)
    assert update.tokens == logprobs[LONG - 1 :].argmax(-1).tolist()
    scores = update.prefill.scores + update.scores
    for row, token, score in zip(logprobs, sequence[1:], scores, strict=True):
        assert score.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert score.top_logprobs == pytest.approx(row.topk(4).values.tolist(), abs=1e-4)
        assert score.top_logprobs == pytest.approx(row[score.top_ids].tolist(), abs=1e-4)
        assert (row > row[token] + 1e-4).sum() < score.rank <= (row > row[token] - 1e-4).sum()
