"""Each op against float64 torch, and each row against the same row in another batch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvlens.model.batch import Batch, Chunk, Pages
from kvlens.model.ops.interface import Heads, Norm
from kvlens.model.spec import Activation, AttentionSpec
from support.devices import OP_DEVICES, shared_ops
from support.ops import check_close, layout_of, noise, placed

ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
}


@pytest.fixture(params=OP_DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["bfloat16", "float32"])
def ops(request, device):
    """The interpreter's bfloat16 is wrong, so there float16 stands in."""
    narrow = device == "interpreter" and request.param == "bfloat16"
    return shared_ops(device, "float16" if narrow else request.param)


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
    matrix = ops.matrix(weight, bias, gated)
    ops.linear(placed(ops, x, ops.operand_dtype), matrix, out, activation, accumulate=True)
    check_close(out, before + wanted, torch.float32)


@pytest.mark.parametrize("width", [3, 75, 4100])
@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
def test_norm(ops, centered, width):
    x, gain, bias = noise(11, width) + 3, noise(width), noise(1, width)[0]
    out = ops.buffer(11, width, ops.dtype)
    weights = Norm(ops.constant(gain), ops.constant(bias) if centered else None, 0.01)
    ops.norm(placed(ops, x), weights, out)
    normalize = functional.layer_norm if centered else functional.rms_norm
    check_close(out, normalize(x.double(), (width,), eps=0.01) * gain + bias * centered, ops.dtype)


def test_embed_and_convert(ops):
    table, ids = noise(131, 75), torch.tensor([130, 0, 64, 130])
    out, narrow = ops.buffer(4, 75, torch.float32), ops.buffer(4, 75, ops.dtype)
    for accumulate in (False, True, True):
        ops.embed(ids.to(out.device), ops.matrix(table, None), out, accumulate)
    ops.convert(out, narrow)
    assert out.cpu().equal(table[ids] * 3)
    assert narrow.cpu().equal((table[ids] * 3).to(ops.dtype))


class Attending:
    """One layer's pages, all NaN at first, and a sequence's projected rows."""

    def __init__(self, ops, heads, kv_heads, dim, length, block_size=16):
        self.ops, self.length, self.block_size = ops, length, block_size
        self.spec = AttentionSpec(heads, kv_heads, dim, dim**-0.5, None, None)
        self.qkv = noise(length, (heads + 2 * kv_heads) * dim)
        angles = noise(length, dim // 2) * 3
        self.rotary = torch.cat([angles.cos(), angles.sin()], 1)
        self.gains = noise(2, dim) / 4 + 1
        norms = (Norm(ops.constant(gain), None, 1e-3) for gain in self.gains)
        self.heads = Heads(self.spec, *norms, ops.constant(self.rotary))
        count = -(-length // block_size)
        self.pages = np.arange(2 * count, 0, -2, dtype=np.int32)[:, None]
        self.storage = ops.kv_pages([self.spec], 2 * count + 1, block_size)
        self.storage.fill_(torch.nan)

    def step(self, *spans, write=True, padding=0):
        """Attend to (start, end) spans in one batch, as sequences that share all their pages."""
        ops, spec = self.ops, self.spec
        qkv = torch.cat([self.qkv[start:end] for start, end in spans])
        size = len(qkv) + padding
        batch = Batch(layout_of(ops, [spec], self.length, self.block_size), size, len(spans))
        frozen = 0 if write else self.length
        batch.load(
            [
                Chunk([0] * (end - start), start, [Pages(self.pages, frozen)])
                for start, end in spans
            ],
            size,
        )
        out = ops.buffer(size, spec.heads * spec.head_dim, ops.operand_dtype)
        plan = ops.plan_attention(batch, size, spec, batch.tables[0])
        padded = torch.cat([qkv, torch.full((padding, qkv.shape[1]), torch.nan)])
        ops.attend(placed(ops, padded), self.heads, self.storage[0], plan, out)
        return out[: len(qkv)].cpu()

    def reference(self):
        spec, dim = self.spec, self.spec.head_dim
        rows = self.qkv.double().view(self.length, -1, dim).transpose(0, 1)
        *compared, values = rows.split([spec.heads, spec.kv_heads, spec.kv_heads])
        cos, sin = self.rotary.chunk(2, 1)
        for index, gain in enumerate(self.gains):
            low, high = (functional.rms_norm(compared[index], (dim,), eps=1e-3) * gain).chunk(2, 2)
            compared[index] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
        mixed = functional.scaled_dot_product_attention(
            *compared, values, is_causal=True, enable_gqa=True
        )
        return mixed.transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    "shape", [(3, 1, 64, 600), (2, 2, 10, 70), (8, 2, 128, 70), (71, 1, 80, 21)], ids=str
)
def test_attention(ops, shape):
    first, length = Attending(ops, *shape), shape[-1]
    whole = first.step((0, length))
    check_close(whole, first.reference(), ops.dtype)

    chunked = Attending(ops, *shape, block_size=64)
    ends = [1, 2, 17, length - 2, length - 1, length]
    assert torch.cat([chunked.step(span) for span in zip([0, *ends], ends, strict=False)]).equal(
        whole
    )

    places = [place for place in (0, 15, 16, 20, 255, 256, 511, 512, 599) if place < length]
    mixed = first.step(*((place, place + 1) for place in places), (3, 19), write=False)
    assert mixed.equal(whole[[*places, *range(3, 19)]])


@pytest.mark.parametrize("padding", [1, 40])
def test_padding_rows_touch_no_page(ops, padding):
    if not ops.batch_sizes(2):
        pytest.skip("these ops pad no batch")
    plain, padded = (Attending(ops, 4, 2, 32, 40) for _ in range(2))
    for span in ((0, 37), (37, 38), (38, 40)):
        assert padded.step(span, padding=padding).equal(plain.step(span))
        assert padded.storage.view(torch.uint8).equal(plain.storage.view(torch.uint8))
