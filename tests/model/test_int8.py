"""Weights in int8: what `quantize` makes, products against integers, and whole models."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from kvlens.errors import ConfigError
from kvlens.model.int8 import MAX_DEPTH, Quantized, quantize
from kvlens.model.spec import Activation
from support.checkpoints import HYBRID, TINY, random_model, tiny
from support.decoders import Bare
from support.devices import CUDA, INTERPRETER, OP_DEVICES, shared_ops
from support.engines import tokens
from support.ops import check_close, noise, placed

SIGNS = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
on_each_device = pytest.mark.parametrize("device", OP_DEVICES)


def blocks(rows):
    return functional.pad(rows, (0, -rows.shape[1] % 64)).unflatten(1, (-1, 64))


def reference(x, weight):
    x = blocks(x.double()).flatten(1) * (1 if weight.input_scales is None else weight.input_scales)
    rotated = (blocks(x) @ SIGNS.double()).flatten(1)
    units = rotated.abs().amax(1, keepdim=True) / 127
    return (
        ((rotated / units).round().long() @ weight.values.long().T) * units * weight.output_scales
    )


def untied(rows, inputs):
    """Each block's sum is an odd number of 32nds. So is each rotated value: none is near a tie."""
    x = noise(rows, inputs)
    x[:, ::64] += (1 - (blocks(x).sum(2) * 32) % 2) / 32
    return x


def integers(outputs, inputs, input_scales=False):
    depth = inputs + -inputs % 64
    values = (noise(outputs, depth) * 96).clamp(-127, 127).to(torch.int8)
    odd = 1 + 2 * (noise(depth) > 0).float() if input_scales else None
    return Quantized(values, (noise(outputs).abs() + 1) / 4096, odd)


def product(ops, x, matrix, outputs):
    """The columns beside x hold NaN, as another view's may."""
    wider = placed(ops, functional.pad(x, (0, 64), value=torch.nan), ops.operand_dtype)
    out = ops.buffer(len(x), outputs, torch.float32)
    ops.linear(wider[:, :-64], matrix, out)
    assert wider[:, :-64].cpu().float().allclose(x, 0, 0, equal_nan=True)
    return out.cpu()


def error(values, wanted):
    """A typical row's: in a random model, some rows are so near a tie that they change experts."""
    return ((values - wanted).norm(dim=1) / wanted.norm(dim=1)).median()


def test_outliers_cost_little():
    x, weight = noise(40, 500), noise(30, 500)
    x[:, 7], weight[:, 300] = 60 * x[:, 7], 60 * weight[:, 300]
    units = [side.abs().amax(1, keepdim=True) / 127 for side in (x, weight)]
    unrotated = (x / units[0]).round() @ (weight / units[1]).round().T * units[0] * units[1].T
    assert error(reference(x, quantize(weight)), x @ weight.T) < error(unrotated, x @ weight.T) / 2


def test_a_norms_gain_is_shared_between_the_sides():
    gain = torch.ones(256).index_fill(0, torch.tensor([3, 100]), 200)
    x, weight = noise(40, 256) * gain, noise(30, 256) / gain
    plain, shared = (error(reference(x, quantize(weight, g)), x @ weight.T) for g in (None, gain))
    assert shared < plain / 4


def test_zeros_stay_zeros():
    for gain in (None, torch.zeros(70)):
        weight = quantize(torch.zeros(3, 70), gain)
        assert not weight.values.any() and not reference(noise(2, 70), weight).any()


def test_a_rows_integers_depend_on_that_row_alone(monkeypatch):
    weight = torch.randn(700, 1000, generator=torch.Generator().manual_seed(0)) ** 3
    wanted = quantize(weight)
    assert wanted.values.abs().amax(1).eq(127).all() and wanted.values.min() == -127
    monkeypatch.setattr("kvlens.model.int8.CPU_PIECE", 1024 * 101)
    torch.set_num_threads(3)
    try:
        again = quantize(weight.T.contiguous().T[5:])
    finally:
        torch.set_num_threads(1)
    assert again.values.equal(wanted.values[5:])
    assert again.output_scales.equal(wanted.output_scales[5:])


def test_a_sum_that_could_overflow_is_refused():
    with pytest.raises(ConfigError, match="--quantization int8"):
        quantize(torch.zeros(1, MAX_DEPTH + 1))


@on_each_device
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "input_scales"),
    [(1, 1, 1, False), (7, 77, 75, True), (7, 64, 192, True), (150, 130, 4201, False)],
)
def test_linear(ops, costly, rows, outputs, inputs, input_scales):
    x, weight = untied(rows, inputs), integers(outputs, inputs, input_scales)
    matrix = ops.matrix(weight, None)
    whole = product(ops, x, matrix, outputs)
    check_close(whole, reference(x, weight), torch.float32)
    for count in {min(rows, count) for count in (1, 2, 5, 17)}:
        assert product(ops, x[-count:], matrix, outputs).equal(whole[-count:])


@on_each_device
def test_the_largest_terms_do_not_saturate(ops):
    """A block with only a first value is that value throughout, once rotated."""
    signs = torch.tensor([[1], [-1]])
    x = signs * (torch.arange(8192) % 64 == 0).float()
    weight = Quantized((127 * signs).repeat(1, 8192).to(torch.int8), torch.ones(2), None)
    out = product(ops, x, ops.matrix(weight, None), 2)
    check_close(out, (signs * signs.T * 127 * 8192).double(), torch.float32)


@on_each_device
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_linear_with_bias_activation_and_accumulation(ops, gated):
    x, weight, bias = untied(5, 133), integers(140, 133), noise(140)
    sums = reference(x, weight) + bias
    wanted = functional.silu(sums[:, :70]) * sums[:, 70:] if gated else functional.silu(sums)
    out = placed(ops, before := noise(*wanted.shape))
    matrix = replace(ops.matrix(weight, bias, gated), scale=0.22)
    ops.linear(placed(ops, x, ops.operand_dtype), matrix, out, Activation.SILU, accumulate=True)
    check_close(out, before + 0.22 * wanted, torch.float32)


@on_each_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, from NumPy
def test_rows_of_zeros_nans_and_infinities(ops):
    x, bias = untied(6, 150), noise(20)
    matrix = ops.matrix(integers(20, 150), bias)
    clean = product(ops, x, matrix, 20)
    x[1], x[2, 70], x[3, 149], x[4] = 0, torch.nan, -torch.inf, torch.nan
    out = product(ops, x, matrix, 20)
    assert out[::5].equal(clean[::5]) and out[1].equal(bias)
    assert not out[2:5].isfinite().any()


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", TINY | HYBRID)
def test_every_architecture_is_close_to_its_16_bit_self(device, name):
    ops, prompt = shared_ops(device, "bfloat16"), tokens(60, 1)
    wide, narrow = (Bare(tiny(name), ops, quantized=on).everything(prompt) for on in (False, True))
    assert narrow[0].equal(wide[0])  # the embedding
    assert 0.005 < error(narrow[1], wide[1]) < 0.04
    assert error(narrow[-1], wide[-1]) < 0.1


@pytest.mark.parametrize("device", [INTERPRETER, CUDA])
def test_the_gpus_recorded_steps_match_the_cpus(device, tmp_path):
    random_model("qwen3-moe", num_hidden_layers=1, mlp_only_layers=[]).save_pretrained(tmp_path)
    ours, theirs = (
        Bare(tmp_path, shared_ops(each, "float32"), rows=2, quantized=True).everything([5, 6])
        for each in (device, "cpu")
    )
    assert error(ours[-1], theirs[-1]) < 0.005  # a value near a tie may round the other way
