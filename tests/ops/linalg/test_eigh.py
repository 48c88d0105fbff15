"""``eigh`` and its derivatives at tied eigenvalues."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, assert_matches_finite_differences, normal
from tests.ops.linalg.helpers import (
    assert_exact_gradient,
    projector,
    tied_subspace,
    weighted_sum,
    with_spectrum,
)


def top_vector(library, a):
    return weighted_sum(projector(library.eigh(a)[1][:, -1:]))


def top_pair(library, a):
    w, v = library.eigh(a)
    return w[-1] * weighted_sum(projector(v[:, -1:])) + (w**2).sum()


def eigenvalues_alone(library, a):
    return jnp.exp(library.eigh(a)[0]).sum()


@pytest.mark.slow(except_for=["real-(1, 1, 2, 4)-tied_subspace", "complex-(0, 0, 1, 3)-top_pair"])
@pytest.mark.parametrize("loss", [top_vector, top_pair, tied_subspace, eigenvalues_alone])
@pytest.mark.parametrize(
    "values", [(1, 1, 2, 4), (0, 0, 1, 3), (1, 1.00001, 2, 4), (-1, 1, 2, 4)], ids=str
)
@pytest.mark.parametrize(
    "options", [{"rotated": False}, {}, {"kind": complex}], ids=["diagonal", "real", "complex"]
)
def test_eigh_at_ties(loss, values, options):
    assert_exact_gradient(loss, with_spectrum(values, **options))


def test_forward_mode_is_nan_in_tied_vectors_alone():
    w, v = jax.jvp(ops.eigh, (np.diag([1.0, 1, 4]),), (np.ones((3, 3)),))[1]
    assert np.isfinite(w).all()
    assert np.isnan(v).any(0).tolist() == [True, True, False]


@pytest.mark.parametrize("lower", [False, True])
def test_only_the_named_triangle_is_read(lower):
    def values(a):
        return xla.xla_self_adjoint_eig(jnp.where(triangle, a, np.nan), lower, 1, 1.0).w

    triangle = np.tri(3, dtype=bool) if lower else np.tri(3, dtype=bool).T
    want = np.linalg.eigvalsh(normal(3, 3), "L" if lower else "U")
    assert_close(values(normal(3, 3)), want)
    assert_matches_finite_differences(values, normal(3, 3))
