"""Fixtures that every operator's tests share."""

import os
from importlib.util import find_spec

import hypothesis
import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa

ON_A_GPU = bool(os.environ.get("ATTNKIT_TEST_GPU"))
os.environ["TRITON_INTERPRET"] = "0" if ON_A_GPU else "1"  # read when Triton is imported
pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile(
    "attnkit",
    derandomize=True,
    database=None,
    deadline=None,  # the first call of a kernel compiles it
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("attnkit")

HAS_TRITON = find_spec("triton") is not None  # it is made only for Linux
collect_ignore_glob = [] if HAS_TRITON else ["backends/triton", "cli/test_triton_*"]
BACKENDS = {name: {"name": name} for name in ("reference", "torch", "triton") if name != "triton" or HAS_TRITON} | {
    name: {"name": "cpu", "isa": name} for name in (*isa.native_names(), *isa.twin_names())
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test on each backend and ISA. A test without it runs once, on the default backend."""
    with attnkit.backend(**BACKENDS[request.param]):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["float32", "float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def compile_only_once():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every combination, and compile every GPU shape")


def pytest_configure():
    if ON_A_GPU:
        from tests.support import mirrored_gpu

        mirrored_gpu.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_A_GPU:
        pytest.skip("ATTNKIT_TEST_GPU is not set")


def pytest_collection_modifyitems(config, items):
    from tests.support.sampling import left_out

    if not config.getoption("--exhaustive"):
        dropped = left_out(items)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
