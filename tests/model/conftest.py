import pytest
import torch

from support.devices import shared_ops


def pytest_configure(config):
    config.addinivalue_line("markers", "variation: the interpreter runs it only with --sweep")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("variation") and item.get_closest_marker("interpreter"):
            item.add_marker("sweep")


@pytest.fixture(params=["bfloat16", "float32"])
def ops(request, device):
    """The interpreter's bfloat16 is wrong, so there float16 stands in."""
    narrow = device == "interpreter" and request.param == "bfloat16"
    return shared_ops(device, "float16" if narrow else request.param)


@pytest.fixture
def costly(ops, device):
    """For a case that takes the interpreter seconds, which runs it in one dtype."""
    if device == "interpreter" and ops.dtype != torch.float16:
        pytest.skip("the interpreter runs this in float16 only")
