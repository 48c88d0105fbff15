"""Overrides of ``dot_general`` and ``top_k``, against the stock primitives."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.interpreters import mlir

from flax_xla_ops._core.jaxprs import collect_primitives
from flax_xla_ops._core.primitives.override import BilinearOverride, LoweringOverride
from tests.core.primitives.transformations import TRANSFORMATIONS
from tests.helpers import assert_close, normal

DOT = BilinearOverride(lax.dot_general_p, "test")
TOP_K = LoweringOverride(lax.top_k_p, "test")
mlir.register_lowering(DOT.primitive, mlir.lower_fun(DOT.bind_stock, multiple_results=False))
mlir.register_lowering(TOP_K.primitive, mlir.lower_fun(TOP_K.bind_stock))

CASES = {
    "dot_general": (DOT, lambda x: lax.dot(x, jnp.sin(x).T)),
    "top_k": (TOP_K, lambda x: jnp.add(*lax.top_k(x, 2))),
}


def list_primitive_names(f, *args):
    return {primitive.name for primitive in collect_primitives(jax.make_jaxpr(f)(*args).jaxpr)}


@pytest.mark.parametrize("stock_name", CASES)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_matches_stock_without_using_it(stock_name, name):
    (override, f), transform, x = CASES[stock_name], TRANSFORMATIONS[name], normal(2, 3)
    overridden = jax.jit(transform(lambda x: override.call(f, x)))
    assert_close(overridden(x), jax.jit(transform(f))(x))
    names = list_primitive_names(overridden, x)
    assert f"test_{stock_name}" in names
    assert stock_name not in names


@pytest.mark.parametrize("disable_jit", [False, True])
def test_runs_eagerly(disable_jit):
    x = normal(3, 3)
    with jax.disable_jit(disable_jit):
        assert_close(DOT.call(lax.dot, x, x), x @ x)


def test_only_wrap_reaches_into_nested_calls():
    nested, x = jax.jit(lambda x: lax.dot(x, x)), normal(3, 3)
    assert "dot_general" in list_primitive_names(lambda x: DOT.call(nested, x), x)
    assert "dot_general" not in list_primitive_names(DOT.wrap(nested), x)


@pytest.mark.parametrize(("in_axes", "mapped"), [((0, 0), True), ((0, None), False)], ids=repr)
def test_mapped_is_true_only_if_vmap_shares_no_operand(in_axes, mapped):
    operands = [normal(3, 3) if axis is None else normal(2, 3, 3) for axis in in_axes]
    traced = jax.make_jaxpr(jax.vmap(lambda a, b: DOT.call(lax.dot, a, b), in_axes))(*operands)
    (eqn,) = [eqn for eqn in traced.eqns if eqn.primitive is DOT.primitive]
    assert eqn.params["mapped"] is mapped
