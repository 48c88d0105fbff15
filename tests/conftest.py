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


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of cached executables would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def compile_quickly():
    """For suites that test rules, not generated code."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
