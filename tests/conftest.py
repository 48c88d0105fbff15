import os
import sys
import zlib

import jax
import pytest
from hypothesis import HealthCheck, settings

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=300
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run all of each matrix, not half")


def pytest_collection_modifyitems(config, items):
    """Halves each matrix. Neighbouring Pythons, as in CI, take opposite halves."""
    if config.getoption("--every-case") or config.getoption("keyword"):
        return
    other_half = [item for item in items if item.get_closest_marker("matrix") and _is_odd(item)]
    config.hook.pytest_deselected(items=other_half)
    items[:] = [item for item in items if item not in other_half]


def _is_odd(item):
    return (zlib.crc32(item.name.encode()) // 16 + sys.version_info.minor) % 2


@pytest.fixture(autouse=True, scope="module")
def _compiling(request):
    """Most suites test rules, not machine code, and skip LLVM's optimisations."""
    quickly = request.node.get_closest_marker("optimised") is None
    jax.config.update("jax_disable_most_optimizations", quickly)
    yield
    jax.clear_caches()  # thousands of executables would exhaust the process's memory mappings


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
