import pytest

from support.tiers import valkey_server


@pytest.fixture
def valkey():
    with valkey_server() as server:
        yield server


@pytest.fixture(params=["host", "disk", "remote"])
def tier(request, tmp_path):
    """Its name, and the settings that turn it on."""
    if request.param == "remote":
        return "remote", {"remote_cache": request.getfixturevalue("valkey").url}
    if request.param == "disk":
        return "disk", {"disk_cache": str(tmp_path / "cache")}
    return "host", {"host_cache_memory": 64 << 20}
