"""The GPU itself: its limits, transfers and graphs. No other module calls `torch.cuda`."""

import importlib.util
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from kvlens.errors import ConfigError
from kvlens.model.device import Device, Memory


class Card(Device, Protocol):
    name: str
    processors: int
    shared_bytes: int  # the most shared memory that one program may use

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Note the kernels that `work` launches, without running them. The result runs them."""


class CudaCard:
    asynchronous = True

    def __init__(self, index: int | None = None) -> None:
        """`index` is a rank's GPU among its host's."""
        if not torch.cuda.is_available() or torch.version.cuda is None:
            raise ConfigError(
                f"torch {torch.__version__} finds no NVIDIA GPU. "
                "Check the driver, that torch is a CUDA build, and that Docker has --gpus all. "
                "Or use --device cpu."
            )
        if importlib.util.find_spec("triton") is None:
            raise ConfigError("The GPU kernels need Triton. Install it, or use --device cpu.")
        if index is not None:
            if index >= (count := torch.cuda.device_count()):
                raise ConfigError(
                    f"Each rank needs a GPU of its own, but this host has {count}. "
                    "Lower --tensor-parallel-size, or span hosts with torchrun."
                )
            torch.cuda.set_device(index)
        self.place = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.place)
        self.name: str = properties.name
        if properties.major < 8:
            raise ConfigError(
                f"The {self.name} has compute capability {properties.major}.{properties.minor}; "
                "the kernels need 8.0 or more. Use --device cpu."
            )
        self.processors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._downloads = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def upload(self, values: Tensor) -> Tensor:
        # A copy from pageable memory would wait for the step in flight. torch does not hand the
        # pinned block out again until the copy is done.
        return values.pin_memory().to(self.place, non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        snapshot = values.clone(memory_format=torch.contiguous_format)
        host = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        self._downloads.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._downloads):
            host.copy_(snapshot, non_blocking=True)
        snapshot.record_stream(self._downloads)  # or the next step could be given its memory
        return host

    def fence(self) -> Callable[[], None]:
        wait: Callable[[], None] = self._downloads.record_event().synchronize
        return wait

    def memory(self) -> Memory | None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return Memory(*torch.cuda.mem_get_info())

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Or NCCL's watchdog, or a tier's writer, would spoil it by waiting for an event.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
        return graph.replay
