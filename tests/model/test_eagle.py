"""EAGLE-3 heads against the `speculators` package, which defines their format."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvlens.errors import ConfigError
from kvlens.model.architectures import read_spec
from kvlens.model.batch import Chunk, Pages
from kvlens.model.checkpoint import SafetensorsCheckpoint
from kvlens.model.decoder import Weights
from kvlens.model.eagle import Head
from support.checkpoints import HYBRID, MAX_TOKENS, VOCAB_SIZE, tiny
from support.devices import OP_DEVICES, shared_ops
from support.heads import DRAFT_VOCAB_SIZE, speculators_logits, speculators_model, tiny_head
from support.ops import noise

pytestmark = pytest.mark.filterwarnings("ignore:--target-layer-ids", "ignore:`past_key_values`")
BLOCK, PAGES, DEPTHS = 16, 100, 3
WINDOW = {"sliding_window": 21, "layer_types": ["sliding_attention"]}
# name: (target, the arguments of tiny_head)
VARIANTS = {
    "norm before residual": ("llama", {}),
    "norm after residual": ("llama", {"norm_before_residual": False}),
    "whole vocabulary": ("llama", {"draft_vocab_size": VOCAB_SIZE}),
    "norm_before_fc": ("llama", {"norm_before_fc": True, "norm_output": True}),
    "fc_norm": ("odd", {"fc_norm": True, "layer": {"attention_bias": True, "mlp_bias": True}}),
    "two taps": ("llama", {"eagle_aux_hidden_state_layer_ids": [0, 2]}),
    "default taps": ("llama", {"eagle_aux_hidden_state_layer_ids": None}),
    "two qwen3 layers": ("qwen3", {"layer": {"model_type": "qwen3", "num_hidden_layers": 2}}),
    "scaled rotary": (
        "llama",
        {"layer": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}},
    ),
    "the target's embedding": ("qwen2", {"without": ["embed_tokens.weight"]}),
    "part of the target's output layer": ("qwen2", {"without": ["lm_head.weight"]}),
    "the target's output layer": (
        "llama",
        {"without": ["lm_head.weight"], "draft_vocab_size": VOCAB_SIZE},
    ),
}


def new_head(folder, target=None, device="cpu", dtype="float32", max_rows=640):
    target = target or tiny("llama")
    ops = shared_ops(device, dtype)
    weights = Weights(read_spec(target), SafetensorsCheckpoint(target), ops, MAX_TOKENS)
    head = Head(folder, weights, max_rows, 4, BLOCK)
    head.attach(PAGES)
    head.frames.fill(slice(None), torch.nan)
    return head


def inputs(length, taps=3, width=96):
    """Tokens from position 0, and the target's states for them."""
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(VOCAB_SIZE, (length,), generator=generator).tolist()
    return tokens, noise(length, taps * width)


def chunk(tokens, start, end, first_page=0):
    frames = np.arange(first_page, first_page + -(-end // BLOCK), dtype=np.int32)
    return Chunk(tokens[start:end], start, [Pages(frames[:, None])])


def all_logits(head, output):
    return torch.cat([head.logits(p).cpu().clone() for p in output.split(head.ops.logit_rows)])


def our_logits(head, tokens, states, depths=DEPTHS):
    """Of each row that comes from the target's states, then of those that follow on from the last,
    each made from the head's own output."""
    known = len(tokens) - depths + 1
    states = states[: known - 1].to(head.ops.device.place, head.ops.dtype)
    output = head.forward([chunk(tokens, 1, known)], states)
    logits = [all_logits(head, output)]
    for position in range(known, len(tokens)):
        output = head.forward([chunk(tokens, position, position + 1)], output[-1:])
        logits.append(all_logits(head, output))
    return torch.cat(logits)


def their_logits(model, tokens, states, depths=DEPTHS):
    """The same rows."""
    first, *later = speculators_logits(model, tokens, states, depths)
    rows = len(tokens) - depths
    return torch.cat([first[:rows], *(logits[rows - 1 : rows] for logits in later)])


def check_close(ours, theirs, tolerance=1e-4):
    assert ours.isneginf().equal(theirs.isneginf())
    ours, theirs = (logits.masked_fill(logits.isneginf(), 0) for logits in (ours, theirs))
    assert ((ours - theirs).norm(dim=1) < tolerance * theirs.norm(dim=1)).all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_at_each_depth(variant):
    name, arguments = VARIANTS[variant]
    folder = tiny_head(name, **arguments)
    head, model = new_head(folder, tiny(name)), speculators_model(folder)
    assert head.layers == tuple(sorted(model.target_layer_ids))
    tokens, states = inputs(300, len(head.layers), head.width)
    check_close(our_logits(head, tokens, states), their_logits(model, tokens, states))


@pytest.mark.parametrize("name", HYBRID)
def test_a_hybrid_target_lends_its_weights_unscaled(name):
    folder = tiny_head(name, without=["embed_tokens.weight", "lm_head.weight"])
    head = new_head(folder, tiny(name))
    tokens, states = inputs(20, width=head.width)
    wanted = their_logits(speculators_model(folder), tokens, states)
    check_close(our_logits(head, tokens, states), wanted)


def test_a_window():
    """At the first depth only: in training, a later one keeps the window of the first."""
    folder, (tokens, states) = tiny_head("llama", layer=WINDOW), inputs(300)
    wanted = their_logits(speculators_model(folder), tokens, states, 1)
    check_close(our_logits(new_head(folder), tokens, states, 1), wanted)
    unlimited = our_logits(new_head(tiny_head("llama")), tokens, states, 1)
    assert not unlimited[-1].allclose(wanted[-1], atol=0.1)


@pytest.mark.parametrize("device", OP_DEVICES)
def test_logits_match_on_each_device(device):
    name, arguments = VARIANTS["fc_norm"]
    folder = tiny_head(name, without=["lm_head.weight"], **arguments)
    dtype = "float16" if device == "interpreter" else "bfloat16"  # NumPy has no bfloat16
    head = new_head(folder, tiny(name), device, dtype, max_rows=8)
    tokens, states = inputs(9, width=head.width)
    wanted = their_logits(speculators_model(folder), tokens, states)
    check_close(our_logits(head, tokens, states), wanted, 2e-2)


def test_a_folder_saved_by_speculators(tmp_path):
    model = speculators_model(tiny_head("llama", norm_before_residual=False, norm_output=True))
    model.save_pretrained(tmp_path)
    tokens, states = inputs(40)
    check_close(our_logits(new_head(tmp_path), tokens, states), their_logits(model, tokens, states))


def test_a_head_narrower_than_its_target():
    """The package cannot load one, so its twin for a narrow target gets what `fc` would give."""
    narrow = tiny_head("llama", target_hidden_size=96, layer={"hidden_size": 64})
    same = tiny_head("gpt2")
    weights = load_file(narrow / "model.safetensors")
    combine = weights["fc.weight"].float()
    save_file(weights | {"fc.weight": torch.eye(64, 192)}, same / "model.safetensors")
    tokens, states = inputs(40)
    combined = torch.nn.functional.pad(states @ combine.T, (0, 128))
    wanted = our_logits(new_head(same, tiny("gpt2")), tokens, combined)
    check_close(our_logits(new_head(narrow), tokens, states), wanted)


@pytest.mark.parametrize("layer", [{}, WINDOW], ids=["full", "window"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_are_the_same_bits_however_they_are_batched(device, dtype, layer):
    head = new_head(tiny_head("llama", layer=layer), device=device, dtype=dtype)
    (tokens, states), (others, other_states) = inputs(600), inputs(601)
    states, other_states = (
        s.to(head.ops.device.place, head.ops.dtype) for s in (states, other_states)
    )
    whole = our_logits(head, tokens, states, 1)
    assert whole.isfinite().sum(1).tolist() == [DRAFT_VOCAB_SIZE] * 599
    head.frames.fill(slice(None), torch.nan)
    start, parts = 1, []
    for end in (2, 3, 16, 17, 255, 257, 258, 513, 599, 600):
        chunks = [chunk(others, start, end), chunk(tokens, start, end, first_page=50)]
        before = slice(start - 1, end - 1)
        output = head.forward(chunks, torch.cat([other_states[before], states[before]]))
        parts.append(all_logits(head, output[end - start :]))
        start = end
    assert torch.cat(parts).equal(whole)


def test_a_page_is_one_frame():
    head = new_head(tiny_head("llama", layer={"num_hidden_layers": 2}))
    assert head.frames.tensor.nbytes == PAGES * head.page_bytes


def refusal(folder, target=None):
    with pytest.raises(ConfigError, match="Cannot use the speculator in") as caught:
        new_head(folder, target)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"speculators_model_type": "dflash"}, "speculators_model_type is dflash"),
        ({"target_hidden_size": 128}, "hidden_size of 128; the model's is 96"),
        ({"draft_vocab_size": 400}, "draft_vocab_size must be from 1 to 331"),
        ({"draft_vocab_size": 100}, "d2t has shape (200,)"),
        ({"draft_vocab_size": "many"}, "draft_vocab_size"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, "from 0 to 2"),
        ({"eagle_aux_hidden_state_layer_ids": [-1, 1, 2]}, "from 0 to 2"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 1, 2]}, "must differ"),
        ({"eagle_aux_hidden_state_layer_ids": [1]}, "eagle_aux_hidden_state_layer_ids"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight has shape"),
        ({"norm_before_fc": True, "fc_norm": True}, "exclude each other"),
        ({"norm_before_fc": True}, "no weight input_norm.weight"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"transformer_layer_config": None}, "transformer_layer_config"),
        ({"layer": {"vocab_size": 500}}, "vocab_size of 500; the model's is 331"),
        ({"layer": {"model_type": "gpt2"}}, "Unknown model_type gpt2"),
        ({"layer": {"hidden_size": "wide"}}, "transformers refuses"),
        ({"layer": {"num_hidden_layers": 0}}, "num_hidden_layers"),
        ({"layer": {"hidden_act": "mish"}}, "Unknown activation mish"),
        ({"layer": {"logit_scale": 0.5}}, "logit_scale"),
        ({"layer": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}}, "dynamic"),
        (
            {
                "layer": {
                    "num_hidden_layers": 2,
                    "layer_types": ["sliding_attention", "full_attention"],
                }
            },
            "layer_types",
        ),
    ],
)
def test_a_config_that_cannot_be_honoured(changes, words):
    path = tiny_head("llama") / "config.json"
    config = json.loads(path.read_text())
    config["transformer_layer_config"] |= changes.get("layer", {})
    path.write_text(json.dumps(config | changes))
    assert words in refusal(path.parent)


@pytest.mark.parametrize(
    ("d2t", "words"),
    [
        (torch.full((DRAFT_VOCAB_SIZE,), VOCAB_SIZE - DRAFT_VOCAB_SIZE + 1), "points outside"),
        (torch.full((DRAFT_VOCAB_SIZE,), -1), "points outside"),
        (-torch.arange(DRAFT_VOCAB_SIZE), "one token twice"),
        (torch.zeros(DRAFT_VOCAB_SIZE), "integers"),
    ],
)
def test_a_bad_d2t(d2t, words):
    path = tiny_head("llama") / "model.safetensors"
    save_file(load_file(path) | {"d2t": d2t}, path)
    assert words in refusal(path.parent)


def test_a_folder_that_is_not_a_head_for_this_model(tmp_path):
    assert "hidden_size of 96; the model's is 64" in refusal(tiny_head("llama"), tiny("gpt2"))
    assert "speculators_model_type is missing" in refusal(tiny("llama"))
    assert "no weight d2t" in refusal(tiny_head("llama", without=["d2t"]))
    assert "Cannot read config.json" in refusal(tmp_path)
    for text in (b"{", b"[]", b'{"\xff": 1}'):
        (tmp_path / "config.json").write_bytes(text)
        assert "Cannot read config.json" in refusal(tmp_path)
    folder = tiny_head("llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Cannot read safetensors weights" in refusal(folder)
