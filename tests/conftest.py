import os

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
    parser.addoption("--every-case", action="store_true", help="run the tests marked slow too")


def pytest_collection_modifyitems(config, items):
    """Leaves out the slow tests, unless the command line names any path, keyword or marker."""
    named = config.args_source is pytest.Config.ArgsSource.ARGS
    if named or any(map(config.getoption, ("--every-case", "keyword", "markexpr"))):
        return
    _check_exceptions_exist(items)
    config.hook.pytest_deselected(items=list(filter(_is_slow, items)))
    items[:] = [item for item in items if not _is_slow(item)]


def _is_slow(item):
    marker = item.get_closest_marker("slow")
    return marker is not None and _case_id(item) not in marker.kwargs.get("except_for", ())


def _check_exceptions_exist(items):
    """A renamed case would otherwise drop out of the default run unnoticed."""
    found = {(item.function, _case_id(item)) for item in items}
    for item in items:
        marker = item.get_closest_marker("slow")
        for case in marker.kwargs.get("except_for", ()) if marker else ():
            if (item.function, case) not in found:
                raise pytest.UsageError(f"{item.path}::{item.originalname} has no case {case!r}.")


def _case_id(item):
    return item.callspec.id if hasattr(item, "callspec") else None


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
