"""Inputs for the tests of ops, and how close their outputs must be."""

from functools import partial

import numpy as np
import pytest
import torch

from kvlens.model.batch import Pages
from kvlens.model.layout import Layout
from kvlens.model.spec import AttentionSpec, LayerSpec, ModelSpec

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
NO_PAGES = [Pages(np.zeros((16, 1), np.int32))]  # for a chunk that no attention op sees
sweep = partial(pytest.param, marks=pytest.mark.sweep)


def variation(*values):
    """A case that the interpreter runs only with --sweep."""
    return pytest.param(*values, marks=pytest.mark.variation)


def noise(*shape):
    """Seeded by its shape. Every dtype holds its values exactly."""
    generator = torch.Generator().manual_seed(hash(shape) % 2**32)
    return (torch.randn(shape, generator=generator) * 32).round().clamp(-127, 127) / 32


def placed(ops, rows, dtype=torch.float32):
    return ops.buffer(*rows.shape, dtype).copy_(rows)


def layout_of(ops, mixers, max_tokens, block_size=16):
    """Every model has attention, whose heads give the frames their shape."""
    if not any(isinstance(mixer, AttentionSpec) for mixer in mixers):
        mixers = [*mixers, AttentionSpec(3, 3, 10, 1.0, None, None)]
    layers = tuple(LayerSpec(None, mixer, None, None) for mixer in mixers)
    return Layout(ModelSpec(None, layers, None, None, max_tokens), ops, block_size, max_tokens)


def check_close(rows, wanted, dtype):
    errors = (rows.cpu().double() - wanted).norm(dim=1)
    assert (errors <= TOLERANCE[dtype] * wanted.norm(dim=1)).all()
