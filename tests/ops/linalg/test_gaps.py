"""What ``eigh`` and ``svd`` share: derivatives at, near and away from ties."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, normal, with_gradients
from tests.ops.linalg.helpers import (
    assert_exact_gradient,
    numerical_gradient,
    polar,
    tied_subspace,
    weighted_sum,
    with_spectrum,
)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_any_scale(scale):
    assert_exact_gradient(polar, with_spectrum((2, 1, 1), 4, 3), scale)
    assert_exact_gradient(tied_subspace, with_spectrum((1, 1, 2)), scale)


def test_gradients_that_jax_gives_as_nan_or_refuses():
    def top(a):
        v = ops.eigh(a).eigenvectors[:, -1]
        return v[0] * v[1]

    def corner(a):
        u, _, vh = ops.svd(a)
        return (u @ vh)[0, 1]

    for differentiate in jax.grad, jax.jacfwd:
        np.testing.assert_allclose(differentiate(top)(np.diag([4.0, 1, 1]))[0], [0, 1 / 6, 0], 1e-6)
        total = differentiate(lambda a: ops.svd(a).S.sum())(np.array([[2.0, 0], [0, 1], [0, 0]]))
        np.testing.assert_array_equal(total, np.eye(3, 2))
    np.testing.assert_array_equal(jax.grad(corner)(np.eye(2)), [[0, 0.5], [-0.5, 0]])
    tiny = jax.grad(corner)(np.diag([3e-30, 1e-30]))
    np.testing.assert_allclose(tiny, [[0, 2.5e29], [-2.5e29, 0]], 1e-6)


def through_eigh(f):
    def loss(a):
        w, v = ops.eigh(a)
        return weighted_sum(v * f(w) @ v.T)

    return loss


def reconstructed_corner(a):
    """Its cotangent for the values is zero, though it uses them."""
    w, v = ops.eigh(a)
    return (v * w @ v.T)[0, 1]


def reconstruction_by_svd(a):
    u, s, vh = ops.svd(a, full_matrices=False)
    return weighted_sum(u * s @ vh)


@pytest.mark.slow(except_for=["log at identity"])
@pytest.mark.parametrize(
    ("loss", "a"),
    [
        (through_eigh(jnp.exp), np.eye(3)),
        (through_eigh(jnp.log), np.eye(3)),
        (through_eigh(jnp.exp), with_spectrum((1, 1, 4))),
        (through_eigh(jnp.exp), with_spectrum((0, 0, 4))),
        (reconstructed_corner, np.eye(2)),
        (lambda a: ops.eigh(a)[1][0, 1], np.eye(3)),
        (reconstruction_by_svd, np.eye(3)),
        (reconstruction_by_svd, with_spectrum((2, 1, 0), 4, 3, rotated=False)),
        (lambda a: weighted_sum(ops.svd(a).U), normal(4, 2)),
    ],
    ids=[
        "exp at identity",
        "log at identity",
        "exp at a tie",
        "exp at tied zeros",
        "reconstructed corner",
        "one tied vector",
        "svd at identity",
        "svd at a zero value",
        "extra columns of U",
    ],
)
def test_an_undetermined_gradient_is_nan(loss, a):
    assert np.isnan(jax.grad(loss)(a.astype("float32"))).any()


def test_a_masked_out_example_adds_no_nan():
    def loss(a):
        return (jax.vmap(reconstruction_by_svd)(a) * jnp.array([1, 0])).sum()

    assert np.isfinite(jax.grad(loss)(np.stack([normal(3, 3), np.zeros((3, 3))]))).all()


@pytest.mark.slow(except_for=["(4, 4)-float"])
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("shape", [(4, 4), (5, 3), (3, 5)], ids=str)
def test_away_from_ties_both_modes_match_jnp(kind, shape):
    def parts(library, a):
        u, s, vh = library.svd(a, full_matrices=False)
        w, v = library.eigh(a[:3, :3])
        return jnp.concatenate([x.ravel() for x in (u, s, vh, w, v)])

    a = normal(*shape) + (1j * normal(*shape, seed=1) if kind is complex else 0)
    ours, stock = (partial(parts, library) for library in (ops, jnp.linalg))
    assert_close(with_gradients(ours)(a), with_gradients(stock)(a), 1e-4)
    assert_close(*(jax.jvp(f, (a,), (a[::-1],)) for f in (ours, stock)), 1e-4)


def test_close_but_distinct_eigenvalues_stay_finite():
    def whiten(w):
        return (w + 1e-4) ** -0.5

    a = with_spectrum(np.logspace(0, -6, 100)).astype("float32")
    want = jax.grad(lambda a: weighted_sum(ops.matrix_function(a, whiten)))(a)
    assert_close(jax.grad(through_eigh(whiten))(a), want, 1e-2)


@pytest.mark.slow
def test_bfloat16():
    a = with_spectrum((1, 1, 4), rotated=False).astype(jnp.bfloat16)
    results = [*xla.xla_svd(a, 1, 1.0, b""), *ops.eigh(a), ops.matrix_function(a, jnp.sqrt)]
    assert {result.dtype for result in results} == {a.dtype}
    for loss in polar, tied_subspace:
        want = numerical_gradient(partial(loss, jnp.linalg), a.astype(float))
        np.testing.assert_allclose(jax.grad(partial(loss, ops))(a).astype(float), want, atol=0.02)
