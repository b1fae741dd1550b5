"""Each op against float64 torch, and each row against the same row in another batch."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from kvlens.model.ops.interface import Norm
from kvlens.model.spec import Activation
from support.devices import OP_DEVICES
from support.ops import check_close, noise, placed

ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
}


pytestmark = pytest.mark.parametrize("device", OP_DEVICES)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (7, 77, 75), (150, 130, 2101)])
def test_linear(ops, rows, outputs, inputs):
    x, weight = noise(rows, inputs), noise(outputs, inputs)
    matrix = ops.matrix(weight, None)

    def product(x):
        out = ops.buffer(len(x), outputs, torch.float32)
        ops.linear(placed(ops, x, ops.operand_dtype), matrix, out)
        return out.cpu()

    whole = product(x)
    check_close(whole, x.double() @ weight.double().T, torch.float32)
    for count in {min(rows, count) for count in (1, 2, 5, 17, 70)}:
        assert product(x[-count:]).equal(whole[-count:])


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("activation", Activation, ids=lambda kind: kind.name)
def test_linear_with_bias_activation_and_accumulation(ops, activation, gated):
    x, weight, bias = noise(5, 33), noise(140, 33) / 2, noise(140)
    x[0] *= 64  # far into the activation's tails
    sums = x.double() @ weight.double().T + bias
    wanted = ACTIVATIONS[activation](sums)
    if gated:
        wanted = wanted[:, :70] * sums[:, 70:]
    out = placed(ops, before := noise(*wanted.shape))
    matrix = replace(ops.matrix(weight, bias, gated), scale=0.22)
    ops.linear(placed(ops, x, ops.operand_dtype), matrix, out, activation, accumulate=True)
    check_close(out, before + 0.22 * wanted, torch.float32)


@pytest.mark.parametrize(("rows", "heads", "outputs", "inputs"), [(3, 1, 5, 8), (150, 3, 70, 21)])
def test_linear_by_head_writes_only_its_own_columns(ops, rows, heads, outputs, inputs):
    x, weights = noise(rows, heads, inputs), noise(heads, outputs, inputs)
    matrices = ops.stack(lambda head: (weights[head], None), heads, False)

    def product(x):
        out = ops.buffer(len(x), heads * outputs + 1, torch.float32).fill_(7)
        ops.linear_by_head(placed(ops, x.flatten(1), ops.operand_dtype), matrices, out[:, :-1])
        assert (out[:, -1] == 7).all()
        return out[:, :-1].cpu()

    whole, wanted = product(x), torch.einsum("rhi,hoi->rho", x.double(), weights.double())
    check_close(whole, wanted.flatten(1), torch.float32)
    assert product(x[-2:]).equal(whole[-2:])


@pytest.mark.parametrize("width", [3, 75, 4100])
@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
def test_norm(ops, centered, width):
    x, gain, bias = noise(11, width) + 3, noise(width), noise(1, width)[0]
    out = ops.buffer(11, width, ops.dtype)
    weights = Norm(ops.constant(gain), ops.constant(bias) if centered else None, 0.01)
    ops.norm(placed(ops, x), weights, out)
    normalize = functional.layer_norm if centered else functional.rms_norm
    check_close(out, normalize(x.double(), (width,), eps=0.01) * gain + bias * centered, ops.dtype)


def test_norm_accumulates(ops):
    x, gain, before = noise(11, 75), noise(75), noise(12, 75)[1:]
    out = placed(ops, before)
    ops.norm(placed(ops, x), Norm(ops.constant(gain), None, 0.01), out, accumulate=True)
    check_close(
        out, before + functional.rms_norm(x.double(), (75,), eps=0.01) * gain, torch.float32
    )


def test_norm_takes_groups_of_columns(ops):
    x, gains = noise(11, 3 * 21), noise(3, 21)
    rows, out = placed(ops, x), ops.buffer(*x.shape, ops.operand_dtype)
    for part, gain, target in zip(rows.chunk(3, 1), gains, out.chunk(3, 1), strict=True):
        ops.norm(part, Norm(ops.constant(gain), None, 0.01), target)
    wanted = functional.rms_norm(x.double().view(11, 3, 21), (21,), eps=0.01) * gains
    check_close(out, wanted.flatten(1), ops.operand_dtype)


def test_embed_and_convert(ops):
    table, ids = noise(131, 75), torch.tensor([130, 0, 64, 130])
    out, narrow = ops.buffer(4, 75, torch.float32), ops.buffer(4, 75, ops.dtype)
    for accumulate in (False, True, True):
        ops.embed(ids.to(out.device), replace(ops.matrix(table, None), scale=12.0), out, accumulate)
    ops.convert(out, narrow)
    assert out.cpu().equal(table[ids] * 36)
    assert narrow.cpu().equal((table[ids] * 36).to(ops.dtype))


def test_a_recording_calls_python_between_kernels(ops, device):
    if device == "interpreter":
        pytest.skip("its captures keep Triton's launches alone")
    first, second, third = (ops.buffer(5, 20, torch.float32) for _ in range(3))

    def forward(rows):
        ops.convert(first[:rows], second[:rows])
        ops.call(lambda rows: second[:rows].mul_(2), rows)
        ops.call(lambda rows: second[:rows].add_(rows), rows)
        ops.convert(second[:rows], third[:rows])

    program = ops.record(forward, 5)
    for turn, rows in enumerate((5, 2, 2, 5)):
        first.copy_(x := noise(5, 20) + turn)
        program(rows)
        assert third[:rows].cpu().equal(x[:rows] * 2 + rows)
