"""A server's start, and its memory.

    python bench/server.py [MODEL]

It prints Markdown for docs/performance.md. Nothing else should be running.
"""

import sys
import tempfile

from serving import SMOL, Server, print_table, serving

from kvlens.app.hub import model_folder

MODEL = sys.argv[1] if sys.argv[1:] else SMOL
POOL_BYTES, MIB = 1 << 30, 1 << 20


def overhead_mib(server: Server) -> float:
    """Proportional set sizes, so that libraries which both processes map count once."""
    used = sum(process.memory_full_info().pss for process in server.processes)
    files = model_folder(MODEL, with_weights=True).glob("model*.safetensors")
    return (used - POOL_BYTES - sum(file.stat().st_size for file in files)) / MIB


def start(label: str, kernels: str) -> list[str | float]:
    with serving(MODEL, "--cache-memory", str(POOL_BYTES), NUMBA_CACHE_DIR=kernels) as server:
        return [label, server.start_seconds, overhead_mib(server)]


def main() -> None:
    model_folder(MODEL, with_weights=True)  # a download is no part of the start
    with tempfile.TemporaryDirectory() as kernels:
        labels = "First start, which compiles the kernels", "Later starts"
        head = ["", "Ready in, s", "Memory beyond weights and pool, MiB"]
        print_table(head, (start(label, kernels) for label in labels))


if __name__ == "__main__":
    main()
