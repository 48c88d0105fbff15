"""The report of what ``accelerate`` swaps and leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

from flax_xla_ops import accelerate
from tests.rewrite.helpers import W, X, conv


def test_report():
    def kernel(x, y):
        y[...] = jnp.sort(x[...])

    def f(x, w):
        jax.debug.callback(lambda: pytest.fail("it ran"))
        for _ in range(2):
            x = conv(x, w)
        x = jnp.sort(x)
        x = jnp.sort(x)
        x = lax.reduce_window(x, 1.0, lax.mul, (1, 1, 1), (1, 1, 1), "VALID")
        x = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
        return jax.pure_callback(np.sort, x, x)

    def line(function, offset):
        return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + offset}"

    report = accelerate(f).report(jax.ShapeDtypeStruct(X.shape, X.dtype), w=W)
    assert [(e.op, e.shapes, e.count, e.source, e.algorithm) for e in report.swapped] == [
        ("conv_general_dilated", (X.shape, W.shape), 2, line(conv, 2), "shifted products"),
        ("sort", (X.shape,), 1, line(f, 4), None),
        ("sort", (X.shape,), 1, line(f, 5), None),
    ]
    assert [e.op for e in report.left] == ["reduce_window", "sort", "pure_callback"]
    assert "inside pallas_call" in report.left[1].reason
    assert "conv_general_dilated      2  4x6x4 3x1x4  helpers.py" in str(report)
