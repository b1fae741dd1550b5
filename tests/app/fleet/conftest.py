import contextlib
import json
from types import SimpleNamespace

import pytest

from support.server import byte_model, serving

ADMIN, TENANT = "key-of-the-admin", "key-of-the-tenant"
ANY_PORT = "tcp://127.0.0.1:0"
EVENTS = {"enable_kv_cache_events": True, "endpoint": ANY_PORT, "replay_endpoint": ANY_PORT}


@pytest.fixture(scope="session")
def two_servers(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(f'[tenants.acme]\nkey = "{TENANT}"\n')
    flags = "--served-model-name", "tiny", "--api-keys-file", keys, "--cache-tokens", "1024"
    flags += "--kv-events-config", json.dumps(EVENTS), "--threads", "1"
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(byte_model(), *flags, key=ADMIN)) for _ in "ab"]
        yield servers
        assert not any("Traceback" in server.log for server in servers)


@pytest.fixture
def replicas(two_servers):
    """Each has an empty pool of 64 blocks, and publishes events."""
    for server in two_servers:
        server.post("/reset_prefix_cache")
    return two_servers


@pytest.fixture(scope="session")
def keys():
    return SimpleNamespace(admin=ADMIN, tenant=TENANT)
