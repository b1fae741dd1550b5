"""The CPU kernels cut their work by the number of threads: try more than a test machine has."""

import itertools
from unittest import mock

import numba
import pytest
import torch

from support.checkpoints import tiny
from support.decoders import Bare
from support.devices import new_ops
from support.engines import tokens
from support.ops import noise, placed


def team_of(workers):
    """Real threads take these workers' parts in turn."""
    with (
        mock.patch.object(numba, "set_num_threads"),
        mock.patch.object(numba.config, "NUMBA_NUM_THREADS", workers),
    ):
        ops = new_ops("cpu", "bfloat16", workers)
    assert len(ops._threads.workers) == workers
    return ops


@pytest.mark.parametrize("workers", [3, 7, 16])
def test_a_product_adds_to_each_cell_once(workers):
    def product(ops, rows, panels):
        x, out = placed(ops, noise(rows, 9), ops.operand_dtype), noise(rows, 64 * panels)
        out = placed(ops, out)
        ops.linear(x, ops.matrix(noise(64 * panels, 9), None), out, accumulate=True)
        return out

    alone, team = team_of(1), team_of(workers)
    for shape in itertools.product([1, 2, 5, 150], range(1, 18)):
        assert product(team, *shape).equal(product(alone, *shape)), shape


@pytest.mark.parametrize("quantized", [False, True], ids=["bfloat16", "int8"])
def test_a_model_with_experts_gives_the_same_bits(quantized):
    alone, team = (
        Bare(tiny("qwen3-moe"), team_of(workers), quantized=quantized).everything(tokens(60, 1))
        for workers in (1, 5)
    )
    assert all(map(torch.equal, alone, team))
