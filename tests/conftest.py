import importlib.util
import os
from functools import partial

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # as in the engine's process
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    choices = ["off", "auto", "ngram", "eagle"]
    parser.addoption("--speculator", choices=choices, default="off", help="for test_exactness.py")


def pytest_configure():
    import torch

    torch.set_num_threads(1)  # as there too; and the other core has another test
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` needs no HTTP stack."""
    others = ("app", "browser", "cache", "docker")
    if config.option.markexpr == "cuda" and collection_path.name in others:
        return True
    return None


def pytest_collection_modifyitems(items):
    """A step in flight concerns the engine and its groups, so one model of each kind has one."""
    alike = {"llama3", "yarn", "mistral", "qwen2", "qwen3", "qwen3-moe", "gpt2", "odd"}
    alike |= {"qwen2-window", "gemma3", "granite-dense"}

    def repeats(params):
        name = params["case"][0] if "case" in params else params.get("name")
        return params.get("device") == "lagging" and name in alike

    items[:] = [i for i in items if not (hasattr(i, "callspec") and repeats(i.callspec.params))]


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if item.get_closest_marker("interpreter"):
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU instead")
        if importlib.util.find_spec("triton") is None:
            pytest.skip("Triton is not installed")


@pytest.fixture(params=["cpu", "lagging", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def start(device):
    """Builds an engine for a checkpoint's folder, on each device in turn."""
    from support.engines import new_engine

    return partial(new_engine, device=device)
