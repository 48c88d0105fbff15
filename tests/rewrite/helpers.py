"""Functions to accelerate, and checks against their stock forms."""

import jax
from jax import lax
from jax.extend.core import subjaxprs

from flax_xla_ops import accelerate
from tests.helpers import assert_close, normal, with_gradients

STOCK_PRIMITIVES = {
    "conv_general_dilated",
    "sort",
    "top_k",
    "select_and_scatter_add",
    "select_and_gather_add",
    *(f"reduce_window_{op}" for op in ("max", "min", "sum")),
}
X, W = normal(4, 6, 4), normal(3, 1, 4)


def conv(x, w):
    groups = x.shape[-1] // w.shape[1]
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), groups)


@jax.custom_jvp
def with_jvp(x, w):
    return conv(x, w)


with_jvp.defjvp(lambda primals, tangents: (conv(*primals), 2 * conv(tangents[0], primals[1])))


@jax.custom_vjp
def with_vjp(x, w):
    return conv(x, w)


with_vjp.defvjp(lambda x, w: (conv(x, w), w), lambda w, g: (3 * conv(g, w), None))


NESTED_CONVS = {
    "jit": jax.jit(conv),
    "scan": lambda x, w: lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() > 100, lambda x, _: x, conv, x, w),
    "checkpoint": jax.checkpoint(conv),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}


def primitive_names(jaxpr):
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*map(primitive_names, subjaxprs(jaxpr)))


def assert_swapped(fast, stock, *args):
    """Checks that ``fast`` gives the results of ``stock``, with none of its stock primitives."""
    ours, theirs = (jax.jit(f).trace(*args) for f in (fast, stock))
    assert primitive_names(theirs.jaxpr.jaxpr) & STOCK_PRIMITIVES
    assert not primitive_names(ours.jaxpr.jaxpr) & STOCK_PRIMITIVES
    got, want = (traced.lower().compile()(*args) for traced in (ours, theirs))
    assert_close(got, want)
    return got, want


def assert_swapped_with_gradients(f, *args):
    """Checks ``f``, differentiated both before and after it is accelerated."""

    def both(*args):
        return accelerate(with_gradients(f))(*args), with_gradients(accelerate(f))(*args)

    return assert_swapped(both, lambda *args: (with_gradients(f)(*args),) * 2, *args)
