"""What several test files share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.test_util import check_grads

from flax_xla_ops import spmd
from flax_xla_ops.spmd._report.report import report

AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


def normal(*shape, seed=0, dtype="float32"):
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    return values.astype(jnp.dtype(dtype))


def drawn(key, shape, dtype):
    """An initialiser that compiles quickly, and exposes what zeros and ones would hide."""
    return jax.random.uniform(key, (256,), dtype, -1, 1)[: np.prod(shape)].reshape(shape)


def mesh_of(kind="auto", **sizes):
    types = tuple(AXIS_TYPES.values()) if kind == "mixed" else AXIS_TYPES[kind]
    return jax.set_mesh(spmd.make_mesh(axis_types=types, **(sizes or {"d": 4})))


def assert_close(got, want, tolerance=1e-5):
    """Same structure, shapes and dtypes; errors are relative to each array's largest value."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, "complex128"), np.asarray(b, "complex128")
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest)


def with_gradients(f):
    """``f``'s output and its gradients, under a cotangent that differs at every position."""

    def run(*args):
        y, pull_back = jax.vjp(f, *args)
        noise = normal(*y.shape, seed=1, dtype=y.dtype)
        return y, pull_back(jnp.zeros_like(y) + noise)

    return run


def traffic(function, *args):
    """Bytes that each kind of collective yields on one device, counting every loop trip."""
    totals = {}
    for collective in report(function, *args).collectives:
        totals[collective.op] = totals.get(collective.op, 0) + collective.total_bytes
    return totals


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile()


def temporary_bytes(f, *shapes):
    """The scratch memory of ``f``'s forward and backward pass, on float32 arrays."""
    step = compiled(with_gradients(f), *(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    return step.memory_analysis().temp_size_in_bytes


def assert_matches_finite_differences(function, *args, order=1):
    """Forward and reverse mode, in float64."""
    with jax.enable_x64(True):
        wide = [jnp.asarray(x, "complex128" if np.iscomplexobj(x) else "float64") for x in args]
        check_grads(jax.jit(function), wide, order, eps=1e-6, atol=1e-6, rtol=1e-6)
