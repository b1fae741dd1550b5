import importlib.util
import os
from functools import partial

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # as in the engine's process
os.environ.setdefault("KVLENS_THREADS", "1")  # for servers; the other core has another test
pytest.register_assert_rewrite("support")

# To the engine and its groups, each of these models is like one that is not listed.
ALIKE = {"llama3", "yarn", "mistral", "qwen2", "qwen3", "qwen3-moe", "gpt2", "odd"}
ALIKE |= {"qwen2-window", "gemma3", "granite-dense", "deepseek-lite"}


def pytest_addoption(parser):
    choices = ["off", "auto", "ngram", "eagle"]
    parser.addoption("--speculator", choices=choices, default="off", help="for test_exactness.py")
    parser.addoption("--layout", help="TENSOR,CONTEXT parallel sizes, for test_exactness.py")
    parser.addoption("--quantization", choices=["int8"], help="for test_exactness.py")
    parser.addoption("--sweep", action="store_true", help="also run the cases that CI leaves out")


def pytest_configure():
    import torch

    torch.set_num_threads(1)  # as there too; and the other core has another test
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` needs no HTTP stack."""
    others = ("app", "browser", "cache", "docker", "tiers")
    if config.option.markexpr == "cuda" and collection_path.name in others:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    """Without --sweep, a case runs only if it is no small variation on another. A GPU runs all."""

    def repeats(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        name = params["case"][0] if "case" in params else params.get("name")
        per_kind = params.get("device") == "lagging" or item.get_closest_marker("per_kind")
        return item.get_closest_marker("sweep") or (per_kind and name in ALIKE)

    if not config.getoption("sweep"):
        items[:] = [item for item in items if item.get_closest_marker("cuda") or not repeats(item)]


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
def start(request, device):
    """Builds an engine for a checkpoint's folder, on each device in turn."""
    from support.engines import new_engine

    settings = {"device": device, "quantization": request.config.getoption("quantization")}
    if layout := request.config.getoption("layout"):
        from support.ranks import in_layout

        ranks, context_ranks = map(int, layout.split(","))
        return partial(in_layout, ranks=ranks, context_ranks=context_ranks, **settings)
    return partial(new_engine, threads=1, **settings)  # the other core has another test
