"""Every op under every JAX transformation, against a plain reference.

The ops and their references are in ``cases.py``.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.helpers import (
    assert_close,
    assert_matches_finite_differences,
    mesh_of,
    normal,
    with_gradients,
)
from tests.ops.cases import CASES


def loss_of(f):
    return lambda *operands: jnp.sin(f(*operands)).sum()


def gradient_of(f):
    return lambda *operands: jax.grad(loss_of(f), range(len(operands)))(*operands)


def eager(f, case):
    return with_gradients(f)(*case.operands())


def eager_with_jit_disabled(f, case):
    with jax.disable_jit():
        return f(*case.operands())


def jit(f, case):
    return jax.jit(with_gradients(f))(*case.operands())


def jvp(f, case):
    return jax.jit(partial(jax.jvp, f))(case.operands(), case.operands(seed=7))


def linearize_and_transpose(f, case):
    def run(*operands):
        y, linear = jax.linearize(f, *operands)
        return linear(*operands), jax.linear_transpose(linear, *operands)(normal(*y.shape, seed=1))

    return jax.jit(run)(*case.operands())


def forward_over_reverse(f, case):
    return jax.jit(partial(jax.jvp, gradient_of(f)))(case.operands(), case.operands(seed=7))


def reverse_over_reverse(f, case):
    def penalty(*operands):
        return sum((g**2).sum() for g in gradient_of(f)(*operands))

    return jax.jit(jax.grad(penalty, range(len(case.shapes))))(*case.operands())


def hessian(f, case):
    def along_directions(amounts):
        pairs = zip(case.operands(), case.operands(2, seed=7), strict=True)
        return loss_of(f)(*(x + jnp.tensordot(amounts, step, 1) for x, step in pairs))

    return jax.jit(jax.hessian(along_directions))(jnp.zeros(2))


def vmap_over_each_operand(f, case):
    plain, stacked = case.operands(), case.operands(3)
    results = []
    for mapped in range(len(plain)):
        operands = [
            jnp.moveaxis(stacked[i], 0, min(1, x.ndim)) if i == mapped else x
            for i, x in enumerate(plain)
        ]
        axes = [min(1, x.ndim) if i == mapped else None for i, x in enumerate(plain)]
        results.append(jax.jit(with_gradients(jax.vmap(f, axes)))(*operands))
    return results


def vmap_of_gradient(f, case):
    return jax.jit(jax.vmap(gradient_of(f)))(*case.operands(3))


def checkpoint(f, case):
    return jax.jit(gradient_of(jax.checkpoint(f)))(*case.operands())


def scan(f, case):
    def looped(xs, *shared):
        return lax.scan(lambda total, x: (total + f(x, *shared).sum(), f(x, *shared)), 0.0, xs)[1]

    return jax.jit(with_gradients(looped))(case.operands(2)[0], *case.operands()[1:])


def shard_map(f, case, kind="auto", **options):
    """Shards the batch, and replicates every other operand."""
    specs = (jax.P("d"), *[jax.P()] * (len(case.shapes) - 1))
    with mesh_of(kind, d=2, e=2):
        mapped = jax.shard_map(f, in_specs=specs, out_specs=jax.P("d"), **options)
        return jax.jit(with_gradients(mapped))(*jax.device_put(case.operands(), specs))


def shard_map_over_one_axis(f, case):
    return shard_map(f, case, axis_names={"d"})


def shard_map_over_one_explicit_axis(f, case):
    return shard_map(f, case, "explicit", axis_names={"d"})


def shard_map_unchecked(f, case):
    return shard_map(f, case, check_vma=False)


def vmap_over_a_mesh_axis_of_shard_map(f, case):
    xs, *shared = case.operands(2)[0], *case.operands()[1:]
    specs = (jax.P("d"), *[jax.P()] * len(shared))
    with mesh_of(d=2, e=2):
        # Here JAX mistypes control flow, its own lax.cond included.
        checked = not case.has_control_flow
        per_shard = jax.shard_map(f, in_specs=specs, out_specs=jax.P("d"), check_vma=checked)
        mapped = jax.vmap(lambda x: per_shard(x, *shared), spmd_axis_name="e")
        return jax.jit(with_gradients(mapped))(xs)


def export(f, case):
    exported = jax.export.export(jax.jit(f))(*case.operands())
    return with_gradients(jax.export.deserialize(exported.serialize(vjp_order=1)).call)(
        *case.operands()
    )


def export_with_symbolic_batch(f, case):
    operands = case.operands()
    specs = jax.export.symbolic_args_specs(operands, ("b, ...", *[None] * (len(operands) - 1)))
    return jax.export.export(jax.jit(gradient_of(f)))(*specs).call(*operands)


def export_for_every_platform(f, case):
    platforms = ("cpu", "cuda", "tpu")
    return jax.export.export(jax.jit(gradient_of(f)), platforms=platforms)(*case.operands()).call(
        *case.operands()
    )


TRANSFORMATIONS = [
    eager,
    eager_with_jit_disabled,
    jit,
    jvp,
    linearize_and_transpose,
    forward_over_reverse,
    reverse_over_reverse,
    hessian,
    vmap_over_each_operand,
    vmap_of_gradient,
    checkpoint,
    scan,
    shard_map,
    shard_map_over_one_axis,
    shard_map_over_one_explicit_axis,
    shard_map_unchecked,
    vmap_over_a_mesh_axis_of_shard_map,
    export,
    export_with_symbolic_batch,
    export_for_every_platform,
]

# These give what a simpler transformation gives, so the reference is run only under that.
SAME_AS = {
    eager: jit,
    export: jit,
    export_with_symbolic_batch: checkpoint,
    export_for_every_platform: checkpoint,
    shard_map_over_one_axis: shard_map,
    shard_map_over_one_explicit_axis: shard_map,
    shard_map_unchecked: shard_map,
}

# By default, every op goes through jit, and one goes through every transformation.
QUICK_CASES = [f"{name}-jit" for name in CASES]
QUICK_CASES += [f"depthwise-{transform.__name__}" for transform in TRANSFORMATIONS]

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@cache
def expected(transform, case):
    return jax.device_get(transform(case.reference, case))


@pytest.mark.slow(except_for=QUICK_CASES)
@pytest.mark.parametrize("transform", TRANSFORMATIONS)
@each_case
def test_transformation(transform, case):
    want = expected(SAME_AS.get(transform, transform), case)
    assert_close(transform(case.ours, case), want, 2e-5)


@pytest.mark.slow(except_for=["mixed-P('d', 'e')-depthwise"])
@each_case
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("auto", jax.P("d", "e")),
        ("explicit", jax.P(("d", "e"))),
        ("explicit", jax.P("d", "e")),
        ("mixed", jax.P("d", "e")),
    ],
    ids=str,
)
def test_on_a_mesh(kind, spec, case):
    x, *rest = case.operands()
    want = expected(jit, case)
    with mesh_of(kind, d=2, e=2):
        assert_close(jax.jit(with_gradients(case.ours))(jax.device_put(x, spec), *rest), want, 2e-5)


@pytest.mark.slow(except_for=["depthwise"])
@each_case
def test_against_finite_differences(case):
    assert_matches_finite_differences(case.ours, *case.operands(dtype="float64"))
