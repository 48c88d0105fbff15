"""Primitives inside custom rules are swapped too."""

from functools import partial

import jax

from flax_xla_ops import accelerate
from tests.helpers import with_gradients
from tests.rewrite.helpers import W, X, assert_swapped, conv, with_vjp


def test_custom_vmap_linear_call_and_optimize_remat():
    mapped = jax.custom_batching.custom_vmap(partial(conv, w=W))
    mapped.def_vmap(lambda _size, _flags, x: (2 * conv(x[0], W)[None], True))
    recomputed = jax.custom_vjp(conv)
    recomputed.defvjp(with_vjp.fwd, with_vjp.bwd, optimize_remat=True)

    def linear(x):
        return jax.custom_derivatives.linear_call(*[lambda w, x: conv(x, w)] * 2, W, x)

    def uses(wrap, x):
        gradients = (with_gradients(wrap(f))(x) for f in (linear, lambda x: recomputed(x, W)))
        return jax.vmap(wrap(mapped))(x[None]), *gradients

    assert_swapped(partial(uses, accelerate), partial(uses, lambda f: f), X)


def test_a_rewritten_rule_leaks_no_tracer():
    with jax.checking_leaks():
        jax.eval_shape(with_gradients(accelerate(with_vjp)), X, W)
