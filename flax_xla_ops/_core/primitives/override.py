"""Primitives that differ from one of lax's only in how the CPU runs them.

A twin takes its stock primitive's parameters and borrows its rules: each rule
traces what JAX would do and puts the twin back wherever the stock primitive
appears. So types, gradients and batching are stock's by construction, and every
derivative of any order reaches the tuned lowering.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching

from flax_xla_ops._core.jaxprs import call_replacing_primitive, call_rewritten
from flax_xla_ops._core.primitives.rules import jvp_wrt, make_primitive


class LoweringOverride:
    """The twin of a primitive whose gradients JAX can derive from its forward mode.

    It has one more parameter, ``mapped``, which is true once ``vmap`` has folded
    calls that share no operand into one.
    """

    def __init__(self, stock: Primitive, prefix: str = "tuned") -> None:
        self._stock = stock
        self.primitive = make_primitive(f"{prefix}_{stock.name}", self._result_type)
        self.primitive.multiple_results = stock.multiple_results
        ad.primitive_jvps[self.primitive] = self._jvp
        batching.fancy_primitive_batchers[self.primitive] = self._batch

    def call(self, stock_code: Callable[..., Any], *operands: Any, mapped: bool = False) -> Any:
        """Calls ``stock_code`` with the twin swapped in."""
        twin = partial(self.primitive.bind, mapped=mapped)
        return call_replacing_primitive(self._stock, twin, stock_code, *operands)

    def replace_eqn(self, eqn: JaxprEqn, mapped: bool = False) -> JaxprEqn:
        """An equation of the stock primitive, on the twin."""
        return eqn.replace(primitive=self.primitive, params=eqn.params | {"mapped": mapped})

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function``, with the twin swapped in at any depth. Its keywords are static."""

        def swap(eqn: Any) -> Any:
            return self.replace_eqn(eqn) if eqn.primitive is self._stock else None

        return lambda *arrays, **static: call_rewritten(swap, partial(function, **static), *arrays)

    def bind_stock(self, *operands: jax.Array, mapped: bool, **params: Any) -> Any:
        return self._stock.bind(*operands, **params)

    def _result_type(self, *types: Any, mapped: bool, **params: Any) -> Any:
        result, _effects = self._stock.abstract_eval(*types, **params)
        return result

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]

        def stock_jvp(primals: Any, given: Any) -> Any:
            return jvp_wrt(partial(self.bind_stock, **params), primals, moving, given)

        given = list(compress(tangents, moving))
        results, pushed = self.call(stock_jvp, primals, given, mapped=params["mapped"])
        return results, jax.tree.map(_symbolic_if_integer, results, pushed)

    def _batch(self, _: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results, dim = self.primitive.bind(*operands, **params), None
        else:
            batched = jax.vmap(partial(self.bind_stock, **params), tuple(dims))
            mapped = params["mapped"] or None not in dims
            results, dim = self.call(batched, *operands, mapped=mapped), 0
        return results, [dim] * len(results) if self._stock.multiple_results else dim


def _symbolic_if_integer(result: jax.Array, tangent: Any) -> Any:
    kind = jax.typeof(result).to_tangent_aval()
    return ad.Zero(kind) if kind.dtype == jax.dtypes.float0 else tangent


class BilinearOverride(LoweringOverride):
    """The twin of a primitive that is linear in each of its two operands."""

    def __init__(self, stock: Primitive, prefix: str = "tuned") -> None:
        super().__init__(stock, prefix)
        ad.primitive_transposes[self.primitive] = self._transpose

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        bind, (lhs, rhs) = partial(self.primitive.bind, **params), primals
        pairs = (tangents[0], rhs), (lhs, tangents[1])
        terms = [bind(*pair) for pair in pairs if not any(isinstance(x, ad.Zero) for x in pair)]
        result = bind(lhs, rhs)
        zero = ad.Zero(jax.typeof(result).to_tangent_aval())
        return result, reduce(ad.add_tangents, terms, zero)

    def _transpose(
        self, cotangent: Any, lhs: Any, rhs: Any, **params: Any
    ) -> tuple[jax.Array | None, jax.Array | None]:
        if isinstance(cotangent, ad.Zero):
            return None, None
        by_lhs = ad.is_undefined_primal(lhs)
        linear, known = (lhs, rhs) if by_lhs else (rhs, lhs)

        def transposed(cotangent: jax.Array, known: jax.Array) -> Any:
            def apply(x: jax.Array) -> jax.Array:
                return self.bind_stock(*((x, known) if by_lhs else (known, x)), **params)

            return jax.linear_transpose(apply, linear.aval)(cotangent)[0]

        result = self.call(transposed, cotangent, known, mapped=params["mapped"])
        return (result, None) if by_lhs else (None, result)
