"""``matrix_function``'s derivative at any gap between eigenvalues."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import expm

from flax_xla_ops import ops
from tests.helpers import assert_close
from tests.ops.linalg.helpers import weighted_sum, with_spectrum


@pytest.mark.slow(except_for=["grad-float-1e-07"])
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5, 1e-3, 1e-2, 0.1, 1])
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_gradient_at_any_gap(gap, kind, differentiate):
    if kind is complex and differentiate is jax.jacfwd:
        differentiate = lambda f: lambda a: jax.linear_transpose(jax.linearize(f, a)[1], a)(1.0)[0]  # noqa: E731
    a = with_spectrum((0, gap, 1, 1 + gap), kind=kind)
    with jax.enable_x64(True):
        want = np.asarray(jax.grad(lambda a: weighted_sum(expm((a + a.conj().T) / 2)))(a))
    single = a.astype("complex64" if kind is complex else "float32")
    for f in jnp.exp, lambda w: jnp.exp(w) - 1:
        got = differentiate(lambda a, f=f: weighted_sum(ops.matrix_function(a, f)))(single)
        assert_close(got, want.astype(single.dtype))


@pytest.mark.parametrize(
    ("f", "values", "slope"),
    [
        (jnp.sign, (-1e-4, 1e-4), 1e4),
        (jax.nn.relu, (-1e-6, 3e-6), 0.75),
        (jnp.log, (1e-8, 2e-8), np.log(2) * 1e8),
        (jnp.sqrt, (1e-20, 1e-20), 5e9),
        (lambda w: jnp.exp(1j * w), (0, 0), 1j),
        (lambda _: 2.0, (1, 1), 0),
    ],
    ids=["sign", "relu", "log", "sqrt", "complex", "constant"],
)
def test_divided_differences_at_steps_and_small_scales(f, values, slope):
    a, ones = np.diag([*values, 1.0]), np.ones((3, 3))
    _, tangent = jax.jvp(lambda a: ops.matrix_function(a, f), (a,), (ones,))
    np.testing.assert_allclose(tangent[0, 1], slope, 1e-5)
