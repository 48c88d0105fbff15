from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import expm

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, assert_matches_finite_differences, normal, with_gradients


def basis(size, seed=0, kind=float):
    parts = normal(2, size, size, seed=seed, dtype="float64")
    return np.linalg.qr(parts[0] + (1j * parts[1] if kind is complex else 0))[0]


def with_spectrum(values, rows=None, columns=None, kind=float, rotated=True):
    """Hermitian with these eigenvalues, or if a shape is given, with these singular values."""
    size = len(values)
    if rows is None:
        u = v = basis(size, kind=kind) if rotated else np.eye(size)
    else:
        u, v = (
            basis(n, seed, kind) if rotated else np.eye(n) for seed, n in enumerate((rows, columns))
        )
    return u[:, :size] * np.array(values) @ v[:, :size].conj().T


def numerical_gradient(f, a, step=1e-6):
    with jax.enable_x64(True):
        nudges = step * np.eye(a.size).reshape(-1, *a.shape)
        rises = [
            jax.vmap(f)(a + d) - jax.vmap(f)(a - d)
            for d in (nudges, 1j * nudges)[: 1 + np.iscomplexobj(a)]
        ]
        return np.reshape(rises[0] if len(rises) == 1 else rises[0] - 1j * rises[1], a.shape) / (
            2 * step
        )


def assert_exact_gradient(loss, a, scale=1.0):
    """``loss(library, a)`` in single precision, against differences of jnp's in double."""
    want = numerical_gradient(partial(loss, jnp.linalg), a)
    narrow = (a * scale).astype("complex64" if np.iscomplexobj(a) else "float32")
    got = np.asarray(jax.jit(jax.grad(partial(loss, ops)))(narrow), want.dtype) * scale
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * max(1, abs(want).max()))


def weighed(matrix):
    return (matrix * normal(*matrix.shape, seed=3)).sum().real + matrix.imag.ravel()[1]


def projector(columns):
    return columns @ columns.conj().T


def top_vector(library, a):
    return weighed(projector(library.eigh(a)[1][:, -1:]))


def top_pair(library, a):
    w, v = library.eigh(a)
    return w[-1] * weighed(projector(v[:, -1:])) + (w**2).sum()


def tied_subspace(library, a):
    return weighed(projector(library.eigh(a)[1][:, :2]))


def eigenvalues_alone(library, a):
    return jnp.exp(library.eigh(a)[0]).sum()


@pytest.mark.parametrize("loss", [top_vector, top_pair, tied_subspace, eigenvalues_alone])
@pytest.mark.parametrize("values", [(1, 1, 2, 4), (0, 0, 1, 3), (1, 1.00001, 2, 4), (-1, 1, 2, 4)])
@pytest.mark.parametrize("options", [{"rotated": False}, {}, {"kind": complex}], ids=str)
def test_eigh_at_ties(loss, values, options):
    assert_exact_gradient(loss, with_spectrum(values, **options))


def polar(library, a):
    u, _, vh = library.svd(a, full_matrices=False)
    return weighed(u @ vh)


def best_of_rank_one(library, a):
    u, s, vh = library.svd(a)
    return s[0] * weighed(u[:, :1] @ vh[:1])


def null_spaces(library, a):
    u, _, vh = library.svd(a)
    return weighed(projector(u[:, 1:])) + weighed(projector(vh[1:].conj().T))


def singular_values_alone(library, a):
    return (library.svd(a)[1] ** 2).sum()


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
)
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 4)], ids=str)
@pytest.mark.parametrize("options", [{"rotated": False}, {}, {"kind": complex}], ids=str)
def test_svd_at_ties_and_zeros(loss, values, shape, options):
    assert_exact_gradient(loss, with_spectrum(values, *shape, **options))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_any_scale(scale):
    assert_exact_gradient(polar, with_spectrum((2, 1, 1), 4, 3), scale)
    assert_exact_gradient(tied_subspace, with_spectrum((1, 1, 2)), scale)


def test_values_that_jax_gives_as_nan_or_refuses():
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
        return weighed(v * f(w) @ v.T)

    return loss


def rebuilt_corner(a):
    """Its cotangent for the values is zero, though it uses them."""
    w, v = ops.eigh(a)
    return (v * w @ v.T)[0, 1]


def rebuilt_by_svd(a):
    u, s, vh = ops.svd(a, full_matrices=False)
    return weighed(u * s @ vh)


@pytest.mark.parametrize(
    ("loss", "a"),
    [
        (through_eigh(jnp.exp), np.eye(3)),
        (through_eigh(jnp.log), np.eye(3)),
        (through_eigh(jnp.exp), with_spectrum((1, 1, 4))),
        (through_eigh(jnp.exp), with_spectrum((0, 0, 4))),
        (rebuilt_corner, np.eye(2)),
        (lambda a: ops.eigh(a)[1][0, 1], np.eye(3)),
        (rebuilt_by_svd, np.eye(3)),
        (rebuilt_by_svd, with_spectrum((2, 1, 0), 4, 3, rotated=False)),
        (lambda a: weighed(ops.svd(a).U), normal(4, 2)),
    ],
)
def test_an_undetermined_gradient_is_nan(loss, a):
    assert np.isnan(jax.grad(loss)(a.astype("float32"))).any()


def test_forward_mode_is_nan_in_tied_vectors_alone():
    w, v = jax.jvp(ops.eigh, (np.diag([1.0, 1, 4]),), (np.ones((3, 3)),))[1]
    assert np.isfinite(w).all()
    assert np.isnan(v).any(0).tolist() == [True, True, False]


def test_a_masked_out_example_adds_no_nan():
    def loss(a):
        return (jax.vmap(rebuilt_by_svd)(a) * jnp.array([1, 0])).sum()

    assert np.isfinite(jax.grad(loss)(np.stack([normal(3, 3), np.zeros((3, 3))]))).all()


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
    want = jax.grad(lambda a: weighed(ops.matrix_function(a, whiten)))(a)
    assert_close(jax.grad(through_eigh(whiten))(a), want, 1e-2)


@pytest.mark.parametrize("lower", [False, True])
def test_only_the_named_triangle_is_read(lower):
    def values(a):
        return xla.xla_self_adjoint_eig(jnp.where(named, a, np.nan), lower, 1, 1.0).w

    named = np.tri(3, dtype=bool) if lower else np.tri(3, dtype=bool).T
    want = np.linalg.eigvalsh(normal(3, 3), "L" if lower else "U")
    assert_close(values(normal(3, 3)), want)
    assert_matches_finite_differences(values, normal(3, 3))


@pytest.mark.parametrize("options", [{"hermitian": True}, {"compute_uv": False}])
def test_svd_options(options):
    def run(a):
        result = ops.svd(a, **options)
        return result if "compute_uv" in options else result.U * jnp.sin(result.S) @ result.Vh

    a = with_spectrum((-3, 1, 2)).astype("float32")
    assert_close(*(jax.tree.leaves(m.svd(a, **options)) for m in (ops, jnp.linalg)))
    assert_matches_finite_differences(run, a)


def test_bfloat16():
    a = with_spectrum((1, 1, 4), rotated=False).astype(jnp.bfloat16)
    results = [*xla.xla_svd(a, 1, 1.0, b""), *ops.eigh(a), ops.matrix_function(a, jnp.sqrt)]
    assert {result.dtype for result in results} == {a.dtype}
    for loss in polar, tied_subspace:
        want = numerical_gradient(partial(loss, jnp.linalg), a.astype(float))
        np.testing.assert_allclose(jax.grad(partial(loss, ops))(a).astype(float), want, atol=0.02)


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5, 1e-3, 1e-2, 0.1, 1])
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_matrix_function_at_any_gap(gap, kind, differentiate):
    if kind is complex and differentiate is jax.jacfwd:
        differentiate = lambda f: lambda a: jax.linear_transpose(jax.linearize(f, a)[1], a)(1.0)[0]  # noqa: E731
    a = with_spectrum((0, gap, 1, 1 + gap), kind=kind)
    with jax.enable_x64(True):
        want = np.asarray(jax.grad(lambda a: weighed(expm((a + a.conj().T) / 2)))(a))
    narrow = a.astype("complex64" if kind is complex else "float32")
    for f in jnp.exp, lambda w: jnp.exp(w) - 1:
        got = differentiate(lambda a, f=f: weighed(ops.matrix_function(a, f)))(narrow)
        assert_close(got, want.astype(narrow.dtype))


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
)
def test_divided_differences_at_steps_and_small_scales(f, values, slope):
    a, ones = np.diag([*values, 1.0]), np.ones((3, 3))
    _, tangent = jax.jvp(lambda a: ops.matrix_function(a, f), (a,), (ones,))
    np.testing.assert_allclose(tangent[0, 1], slope, 1e-5)
