"""The tensors behind the cache's pages."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlens.model.host import allocate
from kvlens.model.layout import Layout
from kvlens.model.ops.interface import SCORE, Ops
from kvlens.model.spec import ModelSpec


def hidden_token_bytes(spec: ModelSpec, ops: Ops, layers: Sequence[int]) -> int:
    return len(layers) * spec.width * ops.dtype.itemsize + SCORE.itemsize


def indices(values: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # torch.tensor is slow on lists


class Frames:
    """Keys, values and recurrent states, as [layer of a frame, KV head, frame, entry]."""

    def __init__(self, layout: Layout, count: int) -> None:
        layers = [layout.heads] * layout.frame_layers
        self.tensor = layout.ops.kv_pages(layers, count, layout.block_size)
        self.stored_bytes = layout.frame_bytes  # what `read` gives for a frame
        self._device = layout.ops.device
        # [plane * frame, word]. Indexing moves one element at a time, so they are wide.
        self._pieces = self.tensor.flatten(0, 2).view(torch.int64)
        self._plane_starts = np.arange(0, len(self._pieces), count)

    def read(self, frames: NDArray[np.int32]) -> Tensor:
        """A copy of one or more, as [frame, byte], on its way to the host."""
        data = self.take(frames)
        return self._device.download(data) if self._device.asynchronous else data

    def write(self, frames: NDArray[np.int32], data: Tensor) -> None:
        """`data` is as `read` gives it, and must not be written to afterwards."""
        self.put(frames, self._device.upload(data))

    def copy(self, source: NDArray[np.int32], target: NDArray[np.int32]) -> None:
        for old, new in zip(source.tolist(), target.tolist(), strict=True):
            self.tensor[:, :, new] = self.tensor[:, :, old]

    def fill(self, frames: slice, value: float) -> None:
        self.tensor[:, :, frames] = value

    def take(self, frames: NDArray[np.int32]) -> Tensor:
        """As `read`, but it stays on the device."""
        pieces, places = self._pieces, self._places(frames)
        # Huge pages fault in four times as fast as the allocator's.
        out = allocate((len(places), pieces.shape[1]), pieces.dtype) if pieces.is_cpu else None
        taken = torch.index_select(pieces, 0, places, out=out)
        return taken.view(torch.uint8).view(len(frames), -1)

    def put(self, frames: NDArray[np.int32], data: Tensor) -> None:
        """As `write`, from the device."""
        words = data.contiguous().view(torch.int64).view(-1, self._pieces.shape[1])
        self._pieces.index_copy_(0, self._places(frames), words)

    def _places(self, frames: NDArray[np.int32]) -> Tensor:
        places = frames[:, None] + self._plane_starts
        return self._device.upload(torch.from_numpy(places.ravel()))


class HiddenPages:
    """In host memory, for each token: its hidden states, and its score once asked for.

    A token's score is kept in its own slot, though it comes from the row before: the slot before
    is shared with every other token that may follow it.
    """

    def __init__(
        self, spec: ModelSpec, ops: Ops, pages: int, block_size: int, layers: Sequence[int]
    ) -> None:
        self.block_size, slots = block_size, pages * block_size
        self.rows = {layer: allocate((slots, spec.width), ops.dtype) for layer in layers}
        self.final = self.rows[max(layers)]
        # A rank of 0 means that the token has not been scored.
        self.scores = allocate((slots * SCORE.itemsize,), torch.uint8).numpy().view(SCORE)

    def slots(self, pages: list[int], start: int, end: int) -> list[int]:
        """Where positions `start` to `end` are, in a sequence that has these pages."""
        size = self.block_size
        return [pages[position // size] * size + position % size for position in range(start, end)]

    def copy(self, source: int, target: int) -> None:
        size = self.block_size
        old, new = (slice(page * size, (page + 1) * size) for page in (source, target))
        self.scores[new] = self.scores[old]
        for rows in self.rows.values():
            rows[new] = rows[old]

    def fill(self, pages: slice, value: float) -> None:
        for rows in self.rows.values():
            rows.view(-1, self.block_size, rows.shape[1])[pages] = value
