"""Convolutions and dot products of mixed dtypes."""

import jax.numpy as jnp
import pytest

from flax_xla_ops import xla
from tests.helpers import assert_close
from tests.xla.op_arguments import INTS, MATMUL, NCW


@pytest.mark.slow(except_for=["int8-uint8-int32"])
@pytest.mark.parametrize(
    ("lhs", "rhs", "result"),
    [
        ("int8", "uint8", "int32"),
        ("int32", "int32", "int8"),
        ("uint8", "uint8", "int16"),
        ("uint32", "int8", "int32"),
        ("int8", "int8", "float32"),
        ("int32", "bfloat16", "float32"),
        ("float32", "float32", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float32", "int32"),
        ("float32", "int8", "complex64"),
    ],
)
def test_any_dtypes_in_v2(lhs, rhs, result):
    a, b = ((INTS * 23 - 99).astype(jnp.dtype(dtype)) for dtype in (lhs, rhs))
    want = (a.astype("int64") @ b.astype("int64").T).astype(jnp.dtype(result))
    assert_close(xla.xla_dot_v2(a, b.T, MATMUL, b"", result), want, 0)
    geometry = [1], [[0, 0]], [], [], 1, NCW, b""
    assert_close(xla.xla_conv_v2(a[..., None], b[..., None], *geometry, result)[..., 0], want, 0)
