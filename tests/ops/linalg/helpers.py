"""Matrices with a chosen spectrum, and losses of their decompositions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops import ops
from tests.helpers import normal


def random_basis(size, seed=0, kind=float):
    parts = normal(2, size, size, seed=seed, dtype="float64")
    return np.linalg.qr(parts[0] + (1j * parts[1] if kind is complex else 0))[0]


def with_spectrum(values, rows=None, columns=None, kind=float, rotated=True):
    """Returns a matrix with these eigenvalues, or if a shape is given, these singular values."""
    size = len(values)
    if rows is None:
        u = v = random_basis(size, kind=kind) if rotated else np.eye(size)
    else:
        u, v = (
            random_basis(n, seed, kind) if rotated else np.eye(n)
            for seed, n in enumerate((rows, columns))
        )
    return u[:, :size] * np.array(values) @ v[:, :size].conj().T


def numerical_gradient(f, a, step=1e-6):
    with jax.enable_x64(True):
        steps = step * np.eye(a.size).reshape(-1, *a.shape)
        differences = [
            jax.vmap(f)(a + d) - jax.vmap(f)(a - d)
            for d in (steps, 1j * steps)[: 1 + np.iscomplexobj(a)]
        ]
        return np.reshape(
            differences[0] if len(differences) == 1 else differences[0] - 1j * differences[1],
            a.shape,
        ) / (2 * step)


def assert_exact_gradient(loss, a, scale=1.0):
    """Compares our single-precision gradient with finite differences of jnp's loss in double."""
    want = np.asarray(numerical_gradient(partial(loss, jnp.linalg), a))
    single = (a * scale).astype("complex64" if np.iscomplexobj(a) else "float32")
    got = np.asarray(jax.jit(jax.grad(partial(loss, ops)))(single), want.dtype) * scale
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * max(1, abs(want).max()))


def weighted_sum(matrix):
    return (matrix * normal(*matrix.shape, seed=3)).sum().real + matrix.imag.ravel()[1]


def projector(columns):
    return columns @ columns.conj().T


def tied_subspace(library, a):
    return weighted_sum(projector(library.eigh(a)[1][:, :2]))


def polar(library, a):
    u, _, vh = library.svd(a, full_matrices=False)
    return weighted_sum(u @ vh)
