"""The ops that ``test_transformations.py`` runs, each beside a plain reference.

To cover a new op, add a ``Case``. Its first operand and its result have the batch first.
An ``xla_*`` function stands for the op behind it too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops import ops, xla
from tests.helpers import normal

NHWC = ("NHWC", "HWIO", "NHWC")


@dataclass(frozen=True)
class Case:
    ours: Callable
    reference: Callable
    shapes: tuple
    has_control_flow: bool = False
    """Whether it holds a loop, a branch or a ``vmap``."""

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


def conv_transpose(inputs, outputs):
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


def causal_attention(x, bias):
    scores = jnp.einsum("bqhd,bkhd->bhqk", x, jnp.sin(x)) / 2**0.5 + bias
    weights = jax.nn.softmax(jnp.where(np.tri(130, dtype=bool), scores, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, x)


def fused_cross_entropy(x, kernel, bias):
    labels = (x[..., 0] > 0) * 3
    mean = ops.linear_cross_entropy(x, kernel, labels, bias, reduction="mean")
    return ops.linear_cross_entropy(x, kernel, labels, bias) + mean


def cross_entropy(x, kernel, bias):
    logs = jax.nn.log_softmax(x @ kernel + bias)
    losses = -jnp.where(x[..., 0] > 0, logs[..., 3], logs[..., 0])
    return losses + losses.mean()


def columns_of(x):
    return [x[:, i] for i in range(x.shape[1])]


def blend(weight):
    """Returns an associative reducer that closes over an array."""
    return lambda a, b: a + b + weight * a * b


def reduce_by_blending(x, start, weight):
    return xla.xla_reduce(x / 8, start, [1], blend(weight))


def reduce_by_scan(x, start, weight):
    first = blend(weight)(start, x[:, 0] / 8)
    return lax.scan(lambda a, b: (blend(weight)(a, b), None), first, x.T[1:] / 8)[0]


def value_at_maximum(x):
    def larger(a, u, b, v):
        return jnp.where(a >= b, a, b), jnp.where(a >= b, u, v)

    return sum(xla.xla_variadic_reduce([x, x * x], [-jnp.inf, 0.0], [1], larger))


def bounded_sum(x):
    bounded = xla.xla_set_dynamic_dimension_size(x, 1, 5)
    unbounded = xla.xla_remove_dynamic_dimension_size(bounded, 1)
    return xla.xla_reduce(bounded, 0.0, [1], jnp.add) + (unbounded**2).sum(1)


def window(size, reducer, has_control_flow=True):
    def ours(x, start, weight):
        geometry = [1, size], [1, 2], [1, 1], [1, 2], [[0, 0], [2, 1]]
        return xla.xla_reduce_window(x, start, *geometry, reducer(weight))

    def reference(x, start, weight):
        def fold(at):
            inside = [i for i in range(at, at + 2 * size, 2) if 0 <= i < x.shape[1]]
            return reduce(reducer(weight), (x[:, i] for i in inside), start)

        return jnp.stack([fold(at) for at in (-2, 0, 2)], 1)

    return Case(ours, reference, ((4, 2 * size), (), ()), has_control_flow)


def select_and_scatter(x, start):
    source, padding = x**2, [[0, 0], [0, 1]]
    return xla.xla_select_and_scatter(
        x, [1, 2], [1, 1], padding, source, start, jnp.greater, jnp.add
    )


def scatter_to_larger_neighbour(x, start):
    stays = jnp.pad(x[:, :-1] > x[:, 1:], [(0, 0), (0, 1)], constant_values=True)
    return start + x**2 * stays + jnp.roll(x**2 * ~stays, 1, 1)


COLUMNS = np.array([[2], [0], [2], [9], [2], [4]], "int32")


def scatter(function):
    def ours(x, weight):
        numbers = lax.ScatterDimensionNumbers((0,), (1,), (1,))
        return xla.xla_scatter(x, COLUMNS, jnp.cos(x), function(weight), numbers, False)

    def reference(x, weight):
        columns = columns_of(x)
        for (at,), update in zip(COLUMNS, columns_of(jnp.cos(x)), strict=True):
            if at < len(columns):
                columns[at] = function(weight)(columns[at], update)
        return jnp.stack(columns, 1)

    return Case(ours, reference, ((4, 6), ()), True)


def gather(x):
    numbers = lax.GatherDimensionNumbers((0,), (1,), (1,))
    return xla.xla_gather(x, COLUMNS, [x.shape[0], 1], numbers, False)


def sort_by_rank(key):
    """Sorts without a sort: each element's position is the number of smaller keys."""

    def reference(x):
        ranks = (key(x)[:, :, None] > key(x)[:, None, :]).sum(-1)
        return ((ranks[:, None, :] == np.arange(x.shape[1])[:, None]) * x[:, None, :]).sum(-1)

    return reference


def slice_and_update(x, update):
    part = xla.xla_dynamic_slice(x, [0, 7], [x.shape[0], 2])
    return xla.xla_dynamic_update_slice(x, part * update, [0, 1])


def pad_split_concat(x, value):
    (x,) = xla.xla_optimization_barrier([xla.xla_pad(x, value, [0, -1], [0, 1], [0, 1])])
    x = xla.xla_concat_nd(xla.xla_split_nd(x, 2, [1, 2], [0, 1])[::-1], [1, 2], [0, 2])
    return jnp.multiply(*xla.xla_broadcast_helper(x, x.sum(1), [0]))


def pad_split_concat_by_jnp(x, value):
    a, b, _, d = columns_of(x)
    gap = value + 0 * a
    x = jnp.stack([gap, d, gap, 0 * a, gap, b], 1)
    return x * x.sum(1, keepdims=True)


def grow(row, weight):
    return row + 0.4 + 0.2 * jnp.sin(row @ weight)


def loop_until_large(x, weight):
    """Loops for a different number of steps on each example."""
    small, step = lambda row: row.sum() < 4, lambda row: grow(row, weight)
    return jax.vmap(lambda row: xla.xla_while([row], small, step)[0])(x)


def bounded_loop(x, weight):
    def step(x, _):
        return jnp.where(x.sum(1, keepdims=True) < 4, grow(x, weight), x), None

    return lax.scan(step, x, length=20)[0]


def counted_loop(x, weight):
    def step(state):
        return state[0] + 1, grow(state[1], weight)

    return ops.while_loop(lambda state: state[0] < 7, step, (0, x), checkpoints=4)[1]


def branch(x, weight):
    return xla.xla_if(weight[0] > 0, [x], lambda x: x * weight, jnp.sin, [x.dtype])[0]


def with_separated_spectrum(x):
    """Returns matrices whose eigenvalues and singular values are far apart."""
    return x / 4 + np.eye(*x.shape[1:], dtype=x.dtype) * np.arange(1, x.shape[2] + 1, dtype=x.dtype)


def lower_eig(x):
    w, v = xla.xla_self_adjoint_eig(with_separated_spectrum(x), True, 100, 1e-7)
    return v * v * w[:, None]


def lower_eig_by_jnp(x):
    w, v = jnp.linalg.eigh(jnp.tril(with_separated_spectrum(x)) + jnp.tril(x / 4, -1).mT)
    return v * v * w[:, None]


def full_svd(x):
    s, u, v = xla.xla_svd(with_separated_spectrum(x), 100, 1e-7, b"")
    return (u[..., :2] * jnp.sin(s)[:, None]) @ v.mT + (u[..., 2:] @ u[..., 2:].mT)[..., :2]


def thin_svd_by_jnp(x):
    u, s, vt = jnp.linalg.svd(with_separated_spectrum(x), full_matrices=False)
    return (u * jnp.sin(s)[:, None]) @ vt + (np.eye(4, dtype=x.dtype) - u @ u.mT)[..., :2]


def cubic(x, weight):
    a = (x + x.mT) / 2
    return a @ a @ a + weight * a


def contractions(x, w):
    numbers = (([2], [1]), ([], []))
    y = xla.xla_conv(x, w, [1], [[1, 0]], [], [], 1, ("NWC", "WIO", "NWC"), b"")
    return xla.xla_einsum(xla.xla_dot_v2(y, w, numbers, b"", x.dtype), w, "nwab,abc->nwc")


def contractions_by_jnp(x, w):
    y = jnp.pad(x[:, :-1], [(0, 0), (1, 0), (0, 0)]) @ w[0] + x @ w[1]
    return jnp.einsum("nwi,aib,abc->nwc", y, w, w)


IDS = np.array([3, 0, 3, -1], "int32")

CASES = {
    "depthwise": conv(4, 4, stride=2, groups=4),
    "multiplier": conv(4, 8, groups=4),
    "grouped": conv(32, 32, groups=8, side=4),
    "pointwise": conv(4, 8, window=1),
    "dense": conv(4, 8, stride=2),
    "transposed": conv_transpose(4, 8),
    "max_pool": pool("max_pool", jnp.max, -jnp.inf),
    "min_pool": pool("min_pool", jnp.min, jnp.inf),
    "avg_pool": pool("avg_pool", jnp.mean, 0),
    "batch_norm": norm(lambda *a: ops.batch_norm(*a)[0], (0, 1), 1e-5),
    "layer_norm": norm(ops.layer_norm, -1, 1e-6),
    "gelu": Case(ops.gelu, jax.nn.gelu, ((4, 8),)),
    "contractions": Case(contractions, contractions_by_jnp, ((4, 4, 3), (2, 3, 3))),
    "slices": Case(
        slice_and_update,
        lambda x, u: jnp.hstack([x[:, :1], x[:, 4:] * u, x[:, 3:]]),
        ((4, 6), (2,)),
    ),
    "rearranged": Case(pad_split_concat, pad_split_concat_by_jnp, ((4, 4), ())),
    "gather": Case(gather, lambda x: x[:, np.array([2, 0, 2, 5, 2, 4])], ((4, 6),)),
    "embed": Case(
        lambda x, t: x @ ops.embed(t, IDS), lambda x, t: x @ jnp.asarray(t)[IDS], ((4, 4), (5, 3))
    ),
    "reduce": Case(reduce_by_blending, reduce_by_scan, ((4, 38), (), ()), True),
    "variadic_reduce": Case(value_at_maximum, lambda x: x.max(1) + x.max(1) ** 2, ((4, 6),), True),
    "bounded": Case(bounded_sum, lambda x: x[:, :5].sum(1) + (x**2).sum(1), ((4, 8),), True),
    "window": window(3, blend),
    "long_window": window(18, lambda weight: lambda a, b: a / 2 + weight * b),
    "window_max": window(3, lambda _: jnp.maximum, False),
    "select_and_scatter": Case(select_and_scatter, scatter_to_larger_neighbour, ((4, 6), ()), True),
    "scatter": scatter(lambda weight: lambda a, b: jnp.sin(a) + weight * b),
    "scatter_mul": scatter(lambda _: lax.mul),
    "sort": Case(ops.sort, sort_by_rank(jnp.positive), ((4, 6),)),
    "total_order": Case(
        lambda x: xla.xla_key_value_sort(-x, x)[1], sort_by_rank(jnp.negative), ((4, 6),)
    ),
    "comparator": Case(
        lambda x: xla.xla_variadic_sort([x], 1, lambda a, b: abs(a) < abs(b), True)[0],
        sort_by_rank(jnp.abs),
        ((4, 6),),
        True,
    ),
    "top_k": Case(
        lambda x: ops.top_k(x, 2)[0], lambda x: sort_by_rank(jnp.negative)(x)[:, :2], ((4, 32),)
    ),
    "while": Case(counted_loop, lambda x, w: reduce(grow, [w] * 7, x), ((4, 4), (4, 4)), True),
    "while_by_example": Case(loop_until_large, bounded_loop, ((4, 4), (4, 4)), True),
    "if": Case(branch, lambda x, w: jnp.where(w[0] > 0, x * w, jnp.sin(x)), ((4, 4), (4,)), True),
    "attention": Case(
        lambda x, b: ops.dot_product_attention(x, jnp.sin(x), x, b, is_causal=True),
        causal_attention,
        ((4, 130, 2, 2), (2, 1, 130)),
        True,
    ),
    "cross_entropy": Case(
        fused_cross_entropy, cross_entropy, ((4, 66, 3), (3, 4096), (4096,)), True
    ),
    "tiny_matmul": Case(
        *(partial(m.einsum, "nbij,bkj->nbik") for m in (ops, jnp)), ((4, 32, 2, 4), (32, 3, 4))
    ),
    "eigh": Case(lower_eig, lower_eig_by_jnp, ((4, 4, 4),)),
    "svd": Case(full_svd, thin_svd_by_jnp, ((4, 4, 2),)),
    "matrix_function": Case(
        lambda x, w: ops.matrix_function(x, lambda s: s**3 + w * s), cubic, ((4, 4, 4), ()), True
    ),
}
