"""How ranks find each other: as children of rank 0, or through torchrun's store."""

import ipaddress
import logging
import socket
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from kvlens.engine.ranks.lifelines import Lifelines, end_process
from kvlens.engine.ranks.torchrun import Launch
from kvlens.engine.ranks.world import World
from kvlens.errors import ConfigError

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
# torchrun starts all ranks together, but rank 0 may download a model before it comes.
WAIT_FOR_FOLLOWERS, WAIT_FOR_LEADER = timedelta(minutes=2), timedelta(days=1)
WAIT_FOR_STORE = timedelta(seconds=10)  # if torchrun's is gone, so is the first node


def spawn(
    size: int,
    module: str = "kvlens.engine.ranks.process",
    on_loss: Callable[[str], None] = end_process,
) -> World:
    """Starts the other ranks on this host. They end when this process does."""
    listener = socket.create_server((LOOPBACK, 0))  # the store's own would be on every interface
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, timeout=WAIT_FOR_LEADER, master_listen_fd=listener.detach()
    )
    lines = {}
    for rank in range(1, size):
        lines[rank], theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (rank, size, port, theirs.fileno()))
            command = [sys.executable, "-P", "-m", module, *arguments]
            subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    return World(0, 0, [LOOPBACK] * size, store, Lifelines(lines, on_loss))


def join_parent(rank: int, size: int, port: int, lifelines: Lifelines) -> World:
    store = TCPStore(LOOPBACK, port, timeout=WAIT_FOR_LEADER)
    return World(rank, rank, [LOOPBACK] * size, store, lifelines)


def join_torchrun(launch: Launch) -> World:
    log.info("Rank %d of %d is waiting for the others", launch.rank, launch.ranks)
    try:
        return _join_torchrun(launch)
    except (DistError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"Not all ranks came; see the other nodes' logs. ({cause})") from None


def _join_torchrun(launch: Launch) -> World:
    wait = WAIT_FOR_LEADER if launch.rank else WAIT_FOR_FOLLOWERS
    connect = WAIT_FOR_STORE if launch.has_store else wait
    shared, _, _ = next(rendezvous("env://", timeout=connect))
    shared.set_timeout(wait)
    store = PrefixStore(f"kvlens/{launch.restarts}", shared)

    def everyones(name: str, value: str) -> list[str]:
        store.set(f"{name}/{launch.rank}", value)
        return [store.get(f"{name}/{rank}").decode() for rank in range(launch.ranks)]

    several_nodes, own = launch.local_ranks < launch.ranks, LOOPBACK
    if several_nodes:
        # The master's own host may know its name as a loopback address.
        resolved = socket.getaddrinfo(launch.master, launch.master_port)[0][4][0]
        masters = everyones("master", str(resolved))
        own = _facing(min(masters, key=lambda address: ipaddress.ip_address(address).is_loopback))
    addresses = everyones("address", own)
    lines = {}
    if launch.rank:
        lines[0] = socket.create_connection((addresses[0], int(store.get("lifelines"))))
        lines[0].sendall(launch.rank.to_bytes(4))
    else:
        with socket.create_server((own, 0), family=_family(own)) as listener:
            listener.settimeout(wait.total_seconds())
            store.set("lifelines", str(listener.getsockname()[1]))
            while len(lines) < launch.ranks - 1:
                line, _ = listener.accept()
                line.settimeout(wait.total_seconds())
                lines[int.from_bytes(line.recv(4, socket.MSG_WAITALL))] = line
    return World(launch.rank, launch.local_rank, addresses, store, Lifelines(lines), several_nodes)


def _facing(address: str) -> str:
    """This host's address on the way to another."""
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # it only picks a route, and sends nothing
        return str(probe.getsockname()[0])


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
