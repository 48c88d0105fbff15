"""Primitives that differ from one of lax's only in how they are lowered.

An override takes its stock primitive's parameters and borrows its rules: each rule traces what
JAX would do, then puts the override back wherever the stock primitive appears. So types,
gradients and batching are stock's by construction, and derivatives of any order reach the
override's lowering. The stock primitive itself is never modified.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.jaxprs import call_replacing_primitive, call_rewritten
from flax_xla_ops._core.primitives.rules import Tangent, jvp_wrt, make_primitive
from flax_xla_ops._core.types import Aval, PyTree


class LoweringOverride:
    """A copy of a lax primitive that can be given a lowering of its own.

    It has no transpose rule, so it suits a primitive such as ``sort``, whose JVP never applies
    the primitive to tangents alone. It takes one more parameter than stock's, ``mapped``, which is
    true once ``vmap`` has merged calls that share no operand into one.

    Args:
        stock: The primitive to copy.
        prefix: Goes before stock's name, to name the copy in jaxprs.

    Attributes:
        primitive: The copy, whose lowering is yet to be registered.
    """

    def __init__(self, stock: Primitive, prefix: str = "tuned") -> None:
        self._stock = stock
        self.primitive = make_primitive(f"{prefix}_{stock.name}", self._abstract_eval)
        self.primitive.multiple_results = stock.multiple_results
        compat.primitive_jvps[self.primitive] = self._jvp
        compat.fancy_primitive_batchers[self.primitive] = self._batch

    def call(self, f: Callable[..., PyTree], *operands: PyTree, mapped: bool = False) -> PyTree:
        """Returns ``f(*operands)``, overriding the stock primitive at the top level of ``f``."""
        bind = partial(self.primitive.bind, mapped=mapped)
        return call_replacing_primitive(self._stock, bind, f, *operands)

    def wrap(self, f: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Returns ``f``, with the stock primitive overridden at any depth.

        Positional arguments are traced, and keyword arguments are static.
        """

        def rule(eqn: JaxprEqn) -> JaxprEqn | None:
            return self.replace_eqn(eqn) if eqn.primitive is self._stock else None

        return lambda *arrays, **static: call_rewritten(rule, partial(f, **static), *arrays)

    def replace_eqn(self, eqn: JaxprEqn, mapped: bool = False) -> JaxprEqn:
        """Converts an equation of the stock primitive to one of the override."""
        return eqn.replace(primitive=self.primitive, params=eqn.params | {"mapped": mapped})

    def bind_stock(self, *operands: jax.Array, mapped: bool, **params: Any) -> PyTree:
        """Applies the stock primitive, given the override's parameters."""
        return self._stock.bind(*operands, **params)

    def _abstract_eval(self, *avals: Aval, mapped: bool, **params: Any) -> Aval | Sequence[Aval]:
        result, _effects = self._stock.abstract_eval(*avals, **params)
        return result

    def _jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Tangent], **params: Any
    ) -> tuple[PyTree, PyTree]:
        nonzero = [not isinstance(tangent, compat.Zero) for tangent in tangents]

        def stock_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
            return jvp_wrt(partial(self.bind_stock, **params), primals, nonzero, tangents)

        results, out_tangents = self.call(
            stock_jvp, primals, list(compress(tangents, nonzero)), mapped=params["mapped"]
        )
        return results, jax.tree.map(_replace_float0_with_zero, results, out_tangents)

    def _batch(
        self,
        _: compat.BatchAxis,
        operands: Sequence[jax.Array],
        dims: Sequence[int | None],
        **params: Any,
    ) -> tuple[PyTree, PyTree]:
        if all(dim is None for dim in dims):
            results, out_dim = self.primitive.bind(*operands, **params), None
        else:
            batched = jax.vmap(partial(self.bind_stock, **params), tuple(dims))
            mapped = params["mapped"] or None not in dims
            results, out_dim = self.call(batched, *operands, mapped=mapped), 0
        return results, [out_dim] * len(results) if self._stock.multiple_results else out_dim


class BilinearOverride(LoweringOverride):
    """The override of a primitive that is linear in each of two operands, as a matmul is.

    It adds a transpose rule, so that both gradients use the override too.
    """

    def __init__(self, stock: Primitive, prefix: str = "tuned") -> None:
        super().__init__(stock, prefix)
        compat.primitive_transposes[self.primitive] = self._transpose

    def _jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Tangent], **params: Any
    ) -> tuple[jax.Array, Tangent]:
        bind, (lhs, rhs) = partial(self.primitive.bind, **params), primals
        pairs = (tangents[0], rhs), (lhs, tangents[1])
        terms = [bind(*pair) for pair in pairs if not any(isinstance(x, compat.Zero) for x in pair)]
        result = bind(lhs, rhs)
        zero = compat.Zero(jax.typeof(result).to_tangent_aval())
        return result, reduce(compat.add_tangents, terms, zero)

    def _transpose(
        self,
        cotangent: Tangent,
        lhs: jax.Array | compat.UndefinedPrimal,
        rhs: jax.Array | compat.UndefinedPrimal,
        **params: Any,
    ) -> tuple[jax.Array | None, jax.Array | None]:
        if isinstance(cotangent, compat.Zero):
            return None, None
        wrt_lhs = compat.is_undefined_primal(lhs)
        linear, known = (lhs, rhs) if wrt_lhs else (rhs, lhs)

        def stock_transpose(cotangent: jax.Array, known: jax.Array) -> jax.Array:
            def apply(x: jax.Array) -> jax.Array:
                return self.bind_stock(*((x, known) if wrt_lhs else (known, x)), **params)

            return jax.linear_transpose(apply, linear.aval)(cotangent)[0]

        result = self.call(stock_transpose, cotangent, known, mapped=params["mapped"])
        return (result, None) if wrt_lhs else (None, result)


def _replace_float0_with_zero(result: jax.Array, tangent: jax.Array) -> Tangent:
    """Returns ``tangent``, or the symbolic zero that JAX expects for an integer ``result``."""
    aval = jax.typeof(result).to_tangent_aval()
    return compat.Zero(aval) if aval.dtype == jax.dtypes.float0 else tangent
