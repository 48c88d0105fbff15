"""``svd`` and its derivatives at tied and zero singular values."""

import jax
import jax.numpy as jnp
import pytest

from flax_xla_ops import ops
from tests.helpers import assert_close, assert_matches_finite_differences
from tests.ops.linalg.helpers import (
    assert_exact_gradient,
    polar,
    projector,
    weighted_sum,
    with_spectrum,
)


def best_of_rank_one(library, a):
    u, s, vh = library.svd(a)
    return s[0] * weighted_sum(u[:, :1] @ vh[:1])


def null_spaces(library, a):
    u, _, vh = library.svd(a)
    return weighted_sum(projector(u[:, 1:])) + weighted_sum(projector(vh[1:].conj().T))


def singular_values_alone(library, a):
    return (library.svd(a)[1] ** 2).sum()


@pytest.mark.slow(
    except_for=["real-(5, 3)-polar-(3, 1, 1)", "complex-(3, 4)-null_spaces-(2, 0, 0)"]
)
@pytest.mark.parametrize(
    ("loss", "values"),
    [
        (polar, (1, 1, 1)),
        (polar, (3, 1, 1)),
        (polar, (3, 2, 1)),
        (best_of_rank_one, (2, 1, 1)),
        (best_of_rank_one, (2, 0, 0)),
        (null_spaces, (2, 0, 0)),
        (null_spaces, (2, 1, 0.5)),
        (singular_values_alone, (1, 1, 0)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 4)], ids=str)
@pytest.mark.parametrize(
    "options", [{"rotated": False}, {}, {"kind": complex}], ids=["diagonal", "real", "complex"]
)
def test_svd_at_ties_and_zeros(loss, values, shape, options):
    assert_exact_gradient(loss, with_spectrum(values, *shape, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"hermitian": True}, {"compute_uv": False}], ids=["hermitian", "values only"]
)
def test_svd_options(options):
    def run(a):
        result = ops.svd(a, **options)
        return result if "compute_uv" in options else result.U * jnp.sin(result.S) @ result.Vh

    a = with_spectrum((-3, 1, 2)).astype("float32")
    assert_close(*(jax.tree.leaves(m.svd(a, **options)) for m in (ops, jnp.linalg)))
    assert_matches_finite_differences(run, a)
