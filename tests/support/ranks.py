"""Follower processes that serve one engine after another, since each takes seconds to start."""

import contextlib
import gc
import os
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from kvlens.errors import ConfigError

_worlds = []  # the last one lives: torch.distributed has one in a process
_lost = set()


def shared_world(size):
    """Building an engine on it makes the one before unusable."""
    import torch.distributed as dist

    from kvlens.engine.ranks import meeting

    if _worlds and _worlds[-1].size == size and len(_worlds) not in _lost:
        return _worlds[-1]
    if _worlds:
        _worlds[-1].lifelines.cut("")
        dist.destroy_process_group()
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    number = len(_worlds) + 1
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        _worlds.append(meeting.spawn(size, __name__, on_loss=lambda _: _lost.add(number)))
    return _worlds[-1]


@cache
def divisible(name, ranks, context_ranks=1):
    """A tiny checkpoint, with other numbers of heads if this layout needs them."""
    from support.checkpoints import HYBRID, TINY, random_model, tiny

    kind, fields = (TINY | HYBRID)[name]
    changes = {}
    if kind == "gpt2" and context_ranks > 1:
        pytest.skip("gpt2 has a KV head for each query head, so no rank holds a copy")
    for field in fields.keys() & {"n_head", "num_attention_heads", "mamba_n_heads"}:
        if fields[field] % ranks:
            changes[field] = 4 if kind == "gpt2" or name == "odd" else 12
    if name == "odd":
        changes |= {"hidden_size": 76, "num_key_value_heads": 4}
    if context_ranks > 1 and not kind.startswith("deepseek"):
        changes["num_key_value_heads"] = ranks // context_ranks
    if kind == "gpt_oss" and ranks > 2:
        changes["intermediate_size"] = 160
    if not changes:
        return tiny(name)
    folder = tiny(name).with_name(f"{name}-{ranks}-{context_ranks}")
    random_model(name, **changes).save_pretrained(folder)
    return folder


def in_layout(folder, ranks, context_ranks=1, **settings):
    """As `new_engine`, for the folder of a tiny checkpoint."""
    from support.engines import new_engine

    sizes = {"tensor_parallel_size": ranks, "decode_context_parallel_size": context_ranks}
    return new_engine(divisible(folder.name, ranks, context_ranks), **sizes, **settings)


def main():
    from kvlens.engine.ranks.process import join_parent

    world = join_parent()
    from kvlens.engine import loading
    from kvlens.engine.ranks.follower import Follower
    from support.devices import new_ops

    def own_ops(config, *place):
        gc.collect()  # earlier models
        if config.device == "cuda" and os.getenv("TRITON_INTERPRET"):
            return new_ops("interpreter", config.dtype)
        return loading.new_ops(config, *place)

    gc.freeze()
    while True:
        with contextlib.suppress(ConfigError):
            Follower(world, new_ops=own_ops).run()


if __name__ == "__main__":
    main()
