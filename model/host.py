"""The host: how much memory and how many cores may be used, and large allocations."""

import contextlib
import math
import mmap
from pathlib import Path

import psutil
import torch
from torch import Tensor

CGROUP = Path("/sys/fs/cgroup")


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that start on a page boundary, and take memory only once written."""
    size = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Arena:
    """Lays permanent tensors end to end, so that small ones share huge pages too."""

    SLAB_BYTES = 256 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = allocate((max(size, self.SLAB_BYTES),), torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        return taken.view(dtype).view(shape)


def available_bytes(cgroup: Path = CGROUP, ranks: int = 1) -> int:
    """Free memory, or if it is less, what the container's limit leaves beside so many ranks."""
    free = psutil.virtual_memory().available
    for limit_file in (cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes"):
        if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
            # The cgroup's own usage figure includes file cache, which gives way under pressure.
            free = min(free, int(limit) - ranks * psutil.Process().memory_info().rss)
    return max(int(free), 0)


def usable_cores(cgroup: Path = CGROUP) -> int:
    """Physical cores, or the container's quota if that is less."""
    cores = psutil.cpu_count(logical=False) or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():
                cores = min(cores, max(1, int(quota) // int(period)))
    return cores
