"""Primitives that differ from one of lax's only in how the CPU runs them.

A twin takes its stock primitive's parameters and borrows its rules: each rule
traces what JAX would do and puts the twin back wherever the stock primitive
appears. So types, gradients and batching are stock's by construction, and every
derivative of any order reaches the tuned lowering.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flax_xla_ops._core.lowering import Algorithm, Lanes
from flax_xla_ops._core.primitive import define


def swapping(
    stock: Primitive, replacement: Callable[..., Any], code: Callable[..., Any], *arguments: Any
) -> Any:
    """``code(*arguments)``, calling ``replacement`` wherever it binds ``stock`` directly."""
    traced, shapes = jax.make_jaxpr(code, return_shape=True)(*arguments)
    stand_in = Primitive(stock.name)
    stand_in.multiple_results = stock.multiple_results
    stand_in.bind = replacement  # type: ignore[method-assign]
    equations = [
        eqn.replace(primitive=stand_in) if eqn.primitive is stock else eqn
        for eqn in traced.jaxpr.eqns
    ]
    swapped = traced.jaxpr.replace(eqns=equations)
    results = jax.core.eval_jaxpr(swapped, traced.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class BilinearTwin:
    """The twin of a primitive that is linear in each of its two operands.

    It has one more parameter, ``mapped``, which is true once ``vmap`` has folded
    independent pairs of operands into one call.
    """

    def __init__(self, stock: Primitive, algorithm: Algorithm, lanes: Lanes) -> None:
        self._stock = stock
        self.primitive = define(
            f"tuned_{stock.name}", result_type=self._result_type, algorithm=algorithm, lanes=lanes
        )
        off_cpu = mlir.lower_fun(self._bind_stock, multiple_results=False)
        mlir.register_lowering(self.primitive, off_cpu)
        bind = self.primitive.bind
        ad.defjvp(
            self.primitive,
            lambda tangent, _, rhs, **params: bind(tangent, rhs, **params),
            lambda tangent, lhs, _, **params: bind(lhs, tangent, **params),
        )
        ad.primitive_transposes[self.primitive] = self._transpose
        batching.fancy_primitive_batchers[self.primitive] = self._batch

    def call(
        self, stock_code: Callable[..., Any], *operands: jax.Array, mapped: bool = False
    ) -> jax.Array:
        """Calls ``stock_code`` with the twin swapped in."""
        twin = partial(self.primitive.bind, mapped=mapped)
        return swapping(self._stock, twin, stock_code, *operands)

    def _bind_stock(self, *operands: jax.Array, mapped: bool, **params: Any) -> jax.Array:
        return self._stock.bind(*operands, **params)

    def _result_type(self, *types: Any, mapped: bool, **params: Any) -> Any:
        result, _effects = self._stock.abstract_eval(*types, **params)
        return result

    def _transpose(
        self, cotangent: Any, lhs: Any, rhs: Any, **params: Any
    ) -> tuple[jax.Array | None, jax.Array | None]:
        if isinstance(cotangent, ad.Zero):
            return None, None
        by_lhs = ad.is_undefined_primal(lhs)
        linear, known = (lhs, rhs) if by_lhs else (rhs, lhs)

        def transposed(cotangent: jax.Array, known: jax.Array) -> Any:
            def apply(x: jax.Array) -> jax.Array:
                return self._bind_stock(*((x, known) if by_lhs else (known, x)), **params)

            return jax.linear_transpose(apply, linear.aval)(cotangent)[0]

        result = self.call(transposed, cotangent, known, mapped=params["mapped"])
        return (result, None) if by_lhs else (None, result)

    def _batch(
        self, _: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any
    ) -> tuple[jax.Array, int | None]:
        if all(dim is None for dim in dims):
            return self.primitive.bind(*operands, **params), None
        batched = jax.vmap(partial(self._bind_stock, **params), tuple(dims))
        return self.call(batched, *operands, mapped=params["mapped"] or None not in dims), 0
