"""Every op under every JAX transformation, against a plain reference.

To cover a new op, add a ``Case``. Its first operand and its result have the batch first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.test_util import check_grads

from flax_xla_ops import ops
from tests.helpers import assert_close, mesh_of, normal, with_gradients

NHWC = ("NHWC", "HWIO", "NHWC")


@dataclass(frozen=True)
class Case:
    ours: Callable
    reference: Callable
    shapes: tuple

    def operands(self, *leading, seed=0, dtype="float32"):
        return tuple(
            normal(*leading, *shape, seed=seed + index, dtype=dtype) / 2
            for index, shape in enumerate(self.shapes)
        )


def conv(inputs, outputs, window=3, stride=1, groups=1, side=8):
    options = {"dimension_numbers": NHWC, "feature_group_count": groups}
    options |= {"window_strides": (stride, stride), "padding": "SAME"}
    shapes = ((4, side, side, inputs), (window, window, inputs // groups, outputs))
    return Case(*(partial(m.conv_general_dilated, **options) for m in (ops, lax)), shapes)


def transposed(inputs, outputs):
    functions = (partial(m.conv_transpose, strides=(2, 2), padding="SAME") for m in (ops, lax))
    return Case(*functions, ((4, 4, 3, inputs), (4, 4, inputs, outputs)))


def pool(name, reduce, fill):
    def reference(x):
        x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill)
        taps = [x[:, i : i + 7 : 2, j : j + 5 : 2] for i in range(3) for j in range(3)]
        return reduce(jnp.stack(taps), axis=0)

    ours = partial(getattr(ops, name), window_shape=(3, 3), strides=(2, 2), padding=1)
    return Case(ours, reference, ((4, 8, 6, 4),))


def norm(ours, dims, epsilon):
    def reference(x, scale, bias):
        mean, variance = x.mean(dims, keepdims=True), x.var(dims, keepdims=True)
        return (x - mean) / jnp.sqrt(variance + epsilon) * scale + bias

    return Case(ours, reference, ((4, 8, 4), (4,), (4,)))


CASES = {
    "depthwise": conv(4, 4, stride=2, groups=4),
    "multiplier": conv(4, 8, groups=4),
    "grouped": conv(32, 32, groups=8, side=4),
    "pointwise": conv(4, 8, window=1),
    "dense": conv(4, 8, stride=2),
    "transposed": transposed(4, 8),
    "max_pool": pool("max_pool", jnp.max, -jnp.inf),
    "min_pool": pool("min_pool", jnp.min, jnp.inf),
    "avg_pool": pool("avg_pool", jnp.mean, 0),
    "batch_norm": norm(lambda *a: ops.batch_norm(*a)[0], (0, 1), 1e-5),
    "layer_norm": norm(ops.layer_norm, -1, 1e-6),
    "gelu": Case(ops.gelu, jax.nn.gelu, ((4, 8),)),
}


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
            jnp.moveaxis(stacked[i], 0, 1) if i == mapped else x for i, x in enumerate(plain)
        ]
        axes = [1 if i == mapped else None for i in range(len(plain))]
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
    """The batch is split and every other operand is replicated."""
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
        per_shard = jax.shard_map(f, in_specs=specs, out_specs=jax.P("d"))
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

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@pytest.mark.parametrize("transform", TRANSFORMATIONS)
def test_transformation(transform, case):
    assert_close(transform(case.ours, case), transform(case.reference, case), 2e-5)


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
    want = jit(case.reference, case)
    with mesh_of(kind, d=2, e=2):
        assert_close(jax.jit(with_gradients(case.ours))(jax.device_put(x, spec), *rest), want, 2e-5)


@each_case
@pytest.mark.usefixtures("float64")
def test_against_finite_differences(case):
    operands = tuple(map(jnp.asarray, case.operands(dtype="float64")))
    check_grads(jax.jit(case.ours), operands, order=1, eps=1e-6, atol=1e-6, rtol=1e-6)
