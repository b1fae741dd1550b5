"""Collectives. They only move bytes: no sum is left to a library, whose order would be its own."""

from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

# With more bytes than this in a term, it pays to have each rank sum a part of it.
LARGE_TERM = 128 << 10


class Group:
    """Ranks that all make the same calls, in the same order. On a GPU, none of them waits."""

    def __init__(self, members: dist.ProcessGroup, place: torch.device) -> None:
        self.rank, self.size = members.rank(), members.size()
        self._members = members
        # Each is [sent or received, byte]. None is freed, since a CUDA graph may hold its address.
        self._rooms = [torch.empty(2, 0, dtype=torch.uint8, device=place)]

    def exchange(self, parts: Tensor) -> Tensor:
        """parts[r] goes to rank r, and result[r] is from it. It is valid until the next call."""
        size = prod(parts.shape) * parts.itemsize
        if size > self._rooms[-1].shape[1]:
            self._rooms.append(self._rooms[-1].new_empty(2, 1 << (size - 1).bit_length()))
        sent, received = self._rooms[-1][:, :size].unbind()
        sent.view(parts.dtype).view(parts.shape).copy_(parts)
        dist.all_to_all_single(received, sent, group=self._members)
        return received.view(parts.dtype).view(parts.shape)

    def share(self, own: Tensor) -> Tensor:
        """Every rank's, as [rank, ...], valid until the next call."""
        return self.exchange(own.expand(self.size, *own.shape))

    def sum(self, term: Tensor, out: Tensor, accumulate: bool) -> None:
        """out (+)= the sum of the ranks' terms of [row, width], added from rank 0 up.

        Both ways of sharing the work make the same additions.
        """
        if self.size > 2 and term.nbytes > LARGE_TERM and term.shape[1] % self.size == 0:
            total = self.share(_added(self.exchange(by_rank(term, self.size))))
            out = by_rank(out, self.size)
        else:
            total = _added(self.share(term))
        (out.add_ if accumulate else out.copy_)(total)

    def broadcast(self, values: Tensor) -> Tensor:
        """Overwrites them with rank 0's, and returns them."""
        dist.broadcast(values.view(torch.uint8), group=self._members, group_src=0)
        return values

    def gather(self, own: Tensor) -> Tensor | None:
        """On rank 0 alone: every rank's, as [rank, ...]."""
        parts = None if self.rank else own.new_empty(self.size, *own.shape)
        targets = None if parts is None else list(parts)
        dist.gather(own.contiguous(), targets, group=self._members, group_dst=0)
        return parts

    def scatter(self, parts: Tensor | None, own: Tensor) -> Tensor:
        """Fills `own` with parts[rank], and returns it. Only rank 0 has the parts."""
        sources = None if parts is None else list(parts.contiguous())
        dist.scatter(own, sources, group=self._members, group_src=0)
        return own


def by_rank(rows: Tensor, ranks: int) -> Tensor:
    """A view of [row, rank * column] as [rank, row, column]."""
    return torch.unflatten(rows, 1, (ranks, -1)).transpose(0, 1)


def _added(terms: Tensor) -> Tensor:
    """It overwrites the first."""
    total, *rest = terms.unbind()
    for term in rest:
        total.add_(term)
    return total
