"""Rewriting traced functions, by turning each sine into a cosine."""

import jax
import numpy as np
import pytest
from jax import lax

from flax_xla_ops._core.jaxprs import (
    JaxprRewriter,
    call_replacing_primitive,
    call_rewritten,
    collect_primitives,
    make_call_eqn,
)
from tests.helpers import assert_close, normal

X = normal(3)


def sin_to_cos(eqn):
    return make_call_eqn(lambda x: lax.cos(x), eqn) if eqn.primitive is lax.sin_p else None


NESTINGS = {
    "top level": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "cond": lambda f, x: lax.cond(x[0] < 100, f, lax.neg, x),
    "scan": lambda f, x: lax.map(f, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_rule_applies_at_any_depth(nesting):
    def f(tree):
        return {"y": NESTINGS[nesting](lambda x: lax.sin(x), tree["x"]) + X}

    assert_close(call_rewritten(sin_to_cos, f, {"x": X}), {"y": np.cos(X) + X})


def test_an_unchanged_jaxpr_stays_the_same_object():
    jaxpr = jax.make_jaxpr(jax.jit(lambda x: x + 1))(X)
    assert JaxprRewriter(sin_to_cos)(jaxpr) is jaxpr


def test_a_jaxpr_is_rewritten_only_once():
    jaxpr, rewrite = jax.make_jaxpr(lambda x: lax.sin(x))(X), JaxprRewriter(sin_to_cos)
    assert rewrite(jaxpr) is not jaxpr
    assert rewrite(jaxpr) is rewrite(jaxpr)


def test_call_replacing_primitive_leaves_nested_jaxprs_alone():
    def f(x):
        return lax.sin(x), jax.jit(lambda x: lax.sin(x))(x)

    got = call_replacing_primitive(lax.sin_p, lambda x, **_: lax.cos(x), f, X)
    assert_close(got, (np.cos(X), np.sin(X)))


def test_collect_primitives_looks_into_nested_jaxprs():
    jaxpr = jax.make_jaxpr(lambda x: lax.map(lambda y: lax.sin(y), lax.neg(x)))(X).jaxpr
    assert collect_primitives(jaxpr) == {lax.neg_p, lax.scan_p, lax.sin_p}
