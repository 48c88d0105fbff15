import pytest

from flax_xla_ops._lowering.codegen.target import override_target


@pytest.fixture(autouse=True)
def checked():
    """Checks every load and store of these tests' kernels against its buffer."""
    with override_target(checked=True):
        yield
