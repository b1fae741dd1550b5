"""Which token each word of a page belongs to.

A page's other words hold whatever was there before, perhaps another tenant's, and must not be
stored. The layout is the ops' own, so it is found by trial: mark a page, run one token, and see
what changed. It overwrites the first frames, so it runs before any request.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from kvlens.engine.runner import Runner
from kvlens.model.batch import Chunk, Pages, States
from kvlens.model.device import Device
from kvlens.model.eagle import Head
from kvlens.model.storage import Frames

WORD = np.uint16  # no value is narrower
NOBODY = np.iinfo(np.int16).max  # padding
MARK = 1  # in every byte: about 1e-38, which no layer gives
Owners = NDArray[np.int16]  # by word: the token's place in its block


def decoder_owners(runner: Runner) -> dict[str, Owners]:
    """By group. A state belongs to the first token."""
    decoder, layout = runner.decoder, runner.decoder.batch.layout
    counts = [group.frames for group in layout.attention]
    frames = np.arange(sum(counts) + layout.state_frames, dtype=np.int32)
    *pages, state = np.split(frames, np.cumsum(counts))

    def run(position: int) -> None:
        states = States(None, {} if position else {1: state})
        tables = [Pages(page[None]) for page in pages]
        decoder.forward([Chunk([0], position, tables, states)], runner.cached_layers)

    watched = [(page, decoder.ops.dtype.itemsize) for page in pages]
    watched += [(state, torch.float32.itemsize)] if len(state) else []
    positions = range(min(layout.block_size, layout.max_tokens))
    owners = _try(runner.frames, decoder.ops.device, watched, positions, layout.block_size, run)
    names = [*(group.name for group in layout.attention), "recurrent"]
    return dict(zip(names, owners, strict=False))


def draft_owners(runner: Runner, head: Head) -> Owners:
    layout, ops = runner.decoder.batch.layout, head.ops
    page, size = np.zeros(1, np.int32), layout.block_size

    def run(position: int) -> None:
        width = len(head.layers) * runner.decoder.spec.width
        states = ops.device.upload(torch.ones(1, width, dtype=ops.dtype))
        table = Pages(np.tile(page, (position // size + 1, 1)))
        head.forward([Chunk([0], position, [table])], states)

    positions = range(1, min(size + 1, layout.max_tokens))  # it has no entry at 0
    return _try(head.frames, ops.device, [(page, ops.dtype.itemsize)], positions, size, run)[0]


def _try(
    frames: Frames,
    device: Device,
    pages: list[tuple[NDArray[np.int32], int]],
    positions: Iterable[int],
    block_size: int,
    run: Callable[[int], None],
) -> list[Owners]:
    """`pages` has each one's frames, and the size of its values."""
    owners = []
    for page, value_bytes in pages:
        shape = len(page), frames.stored_bytes
        frames.write(page, torch.full(shape, MARK, dtype=torch.uint8))
        owners.append(np.full(len(page) * frames.stored_bytes // value_bytes, NOBODY, np.int16))
    for position in positions:
        run(position)
        copies = [frames.read(page) for page, _ in pages]
        device.fence()()
        for (_, value_bytes), copy, owner in zip(pages, copies, owners, strict=True):
            values = copy.numpy().ravel().view(f"u{value_bytes}")
            changed = values != int.from_bytes(bytes([MARK]) * value_bytes)
            owner[changed & (owner == NOBODY)] = position % block_size
    return [
        np.repeat(owner, value_bytes // WORD().itemsize)
        for owner, (_, value_bytes) in zip(owners, pages, strict=True)
    ]
