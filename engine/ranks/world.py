"""The ranks of one engine, as one of them sees them, and what they say to each other."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from kvlens.engine.messages import HEADER
from kvlens.engine.ranks.lifelines import Lifelines
from kvlens.engine.sizing import NO_GPU_MEMORY
from kvlens.errors import ConfigError
from kvlens.model.parallel.group import Group

Value = TypeVar("Value")
NO_LIMIT = timedelta(days=36500)  # an idle rank waits in a collective; lifelines notice a dead one
PACKET_BYTES = 4096  # most messages fit, and so take one collective
HOST = torch.device("cpu")


class World:
    def __init__(
        self,
        rank: int,
        local_rank: int,
        addresses: list[str],
        store: Store,
        lifelines: Lifelines,
        several_nodes: bool = False,
    ) -> None:
        """Each rank listens at its own entry of `addresses`, unless the variables below say."""
        self.rank, self.size, self.local_rank = rank, len(addresses), local_rank
        self.host_ranks = addresses.count(addresses[rank])
        self.lifelines, self.several_nodes = lifelines, several_nodes
        self.groups = cache(self._new_groups)
        for interface, own in psutil.net_if_addrs().items():
            if any(entry.address == addresses[rank] for entry in own):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        with lifelines.in_step(), _patient_threads():
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=self.size, timeout=NO_LIMIT
            )
        assert dist.group.WORLD is not None
        self._everyone = Group(dist.group.WORLD, HOST)

    def announce(self, message: bytes) -> None:
        """From rank 0, to the others' `listen`."""
        data = _packets(message)
        for part in (data[:PACKET_BYTES], data[PACKET_BYTES:]):
            if len(part):
                self._everyone.broadcast(part)

    def listen(self) -> bytes:
        data = self._everyone.broadcast(_packets(b"")).numpy().tobytes()
        if (rest := HEADER.size + HEADER.unpack_from(data)[0] - len(data)) > 0:
            data += self._everyone.broadcast(torch.empty(rest, dtype=torch.uint8)).numpy().tobytes()
        return _message(data)

    def share(self, value: Value, kind: Any) -> list[Value]:
        """Every rank's value, which must fit in a packet."""
        with self.lifelines.in_step():
            packets = self._everyone.share(_packets(msgspec.msgpack.encode(value))).numpy()
        return [msgspec.msgpack.decode(_message(row.tobytes()), type=kind) for row in packets]

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Around work with no collective in it. If any rank refuses, they all raise its reason."""
        refusal = ""
        with self.lifelines.in_step():
            try:
                yield
            except ConfigError as error:
                refusal = str(error)[: PACKET_BYTES // 5]
            except torch.OutOfMemoryError:
                refusal = NO_GPU_MEMORY
        for rank, reason in enumerate(self.share(refusal, str)):
            if reason:
                raise ConfigError(f"Rank {rank}: {reason}" if rank else reason)

    def _new_groups(self, place: torch.device, size: int) -> Group:
        """All ranks ask together, and each gets the run of `size` ranks that it is in."""
        backend = "gloo" if place == HOST else "nccl"
        with self.lifelines.in_step(), _patient_threads():
            own, _ = dist.new_subgroups(size, timeout=NO_LIMIT, backend=backend)  # type: ignore[no-untyped-call]
        return Group(own, place)


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start in this do not take a core from another when they wake.

    gloo's would, and then spin on a lock that the other holds. A small collective takes
    three times as long that way.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # the policy is Linux's, and optional
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, *before)
        yield


def _packets(message: bytes) -> torch.Tensor:
    data = bytearray(HEADER.pack(len(message)) + message).ljust(PACKET_BYTES, b"\0")
    return torch.frombuffer(data, dtype=torch.uint8)


def _message(data: bytes) -> bytes:
    return data[HEADER.size :][: HEADER.unpack_from(data)[0]]
