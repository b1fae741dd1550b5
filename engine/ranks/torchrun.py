"""What torchrun tells the processes that it starts."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int  # on this node
    master: str
    master_port: int
    restarts: int
    has_store: bool  # torchrun's own, which is up before any rank starts; or else rank 0 hosts one


def launched() -> Launch | None:
    """None unless torchrun started this process as one of several."""
    given = os.environ
    if "TORCHELASTIC_RUN_ID" not in given or given["WORLD_SIZE"] == "1":
        return None
    return Launch(
        rank=int(given["RANK"]),
        ranks=int(given["WORLD_SIZE"]),
        local_rank=int(given["LOCAL_RANK"]),
        local_ranks=int(given["LOCAL_WORLD_SIZE"]),
        master=given["MASTER_ADDR"],
        master_port=int(given["MASTER_PORT"]),
        restarts=int(given["TORCHELASTIC_RESTART_COUNT"]),
        has_store=given.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )
