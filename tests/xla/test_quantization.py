"""The derivatives of ``xla_reduce_precision``."""

from flax_xla_ops import xla
from tests.helpers import assert_matches_finite_differences
from tests.xla.op_arguments import X


def test_reduce_precision_has_derivatives():
    assert_matches_finite_differences(lambda x: xla.xla_reduce_precision(x, 11, 50), X)
