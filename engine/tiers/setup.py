"""Gives an engine the tiers that its config asks for."""

import logging
from pathlib import Path

from kvlens.cache.prefix_cache import Reuse
from kvlens.engine.config import EngineConfig
from kvlens.engine.engine import Engine
from kvlens.engine.identity import stored_identity
from kvlens.engine.sizing import GIB
from kvlens.engine.tiers.disk import DiskStore
from kvlens.engine.tiers.entries import build_prefix
from kvlens.engine.tiers.host import HostStore
from kvlens.engine.tiers.remote import RemoteStore
from kvlens.engine.tiers.store import Store
from kvlens.engine.tiers.tiers import Tiers
from kvlens.errors import ConfigError
from kvlens.model import host

log = logging.getLogger(__name__)

DISK_BYTES = 10 * GIB
PATIENCE, ALWAYS_LOAD_PATIENCE = 2.0, 30.0  # seconds


def attach_tiers(engine: Engine, config: EngineConfig) -> None:
    """Before any request: it uses the first frames."""
    cache, runner = engine.cache, engine.runner
    if cache.reuse is Reuse.NONE:
        log.warning("Prefix caching is off, so the lower tiers are not used")
        return
    patience = ALWAYS_LOAD_PATIENCE if config.always_load else PATIENCE
    # A store gives up first, so that what the others found still counts.
    stores = _stores(config, patience / 2)
    lasting = config.disk_cache or config.remote_cache
    build = build_prefix(
        stored_identity(config, runner.decoder.ops) if lasting else None,
        cache.block_size,
        sorted(runner.cached_layers),
        [(group.name, group.page_bytes) for group in cache.geometry.groups],
    )
    counters, row_seconds = engine.scheduler.counters, engine.info.step_seconds
    row_seconds /= engine.scheduler.max_rows
    engine.scheduler.tiers = Tiers(
        stores, build, cache, runner, counters, row_seconds, patience, config.always_load
    )
    log.info("Lower tiers: %s%s", ", ".join(stores), f"; keys start {build}" if lasting else "")


def _stores(config: EngineConfig, timeout: float) -> dict[str, Store]:
    stores: dict[str, Store] = {}
    if size := config.host_cache_memory:
        if size > (free := host.available_bytes()):
            raise ConfigError(f"--host-cache-memory is more than the {free / GIB:.2f} GiB free.")
        stores["host"] = HostStore(size)
    if config.disk_cache:
        size = DISK_BYTES if config.disk_cache_size is None else config.disk_cache_size
        stores["disk"] = DiskStore(Path(config.disk_cache).expanduser().absolute(), size, timeout)
    if config.remote_cache:
        stores["remote"] = RemoteStore(config.remote_cache, timeout)
    return stores
