"""Rewrites traced functions by replacing their equations."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, subjaxprs

from flax_xla_ops._core import compat
from flax_xla_ops._core.types import Aval, PyTree

Rule: TypeAlias = Callable[[JaxprEqn], JaxprEqn | None]
"""Returns an equation's replacement, or ``None`` to keep it and rewrite its nested jaxprs."""


class JaxprRewriter:
    """Applies a rule to every equation of a jaxpr, and of the jaxprs nested in it.

    Each jaxpr is rewritten only once, and whatever does not change stays the same object, so
    that JAX's compilation caches recognise the result.

    Args:
        rule: Chooses each equation's replacement.
        prepare: Transforms each jaxpr's list of equations before ``rule`` sees them.
    """

    def __init__(
        self, rule: Rule, prepare: Callable[[Sequence[JaxprEqn]], Sequence[JaxprEqn]] = list
    ) -> None:
        self._rule, self._prepare = rule, prepare
        # An unchanged jaxpr maps to None: an entry that held its own key would never be freed.
        self._cache: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def call(self, f: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Traces ``f``, rewrites it, and evaluates the result on ``args``."""
        return _call_transformed(self, f, *args)

    def __call__(self, node: Any) -> Any:
        """Rewrites a jaxpr, an equation, or the value of an equation's parameter."""
        if isinstance(node, JaxprEqn):
            return self._rule(node) or self.rewrite_nested(node)
        if isinstance(node, Jaxpr | ClosedJaxpr):
            if node not in self._cache:
                self._cache[node] = self._rewrite_jaxpr(node)
            return self._cache[node] or node
        if type(node) in (tuple, list) or hasattr(type(node), "_make"):
            items = list(map(self, node))
            if _has_changed(items, node):
                return getattr(node, "_make", type(node))(items)
        return node

    def rewrite_nested(self, eqn: JaxprEqn) -> JaxprEqn:
        """Rewrites the jaxprs nested in ``eqn``, without applying the rule to ``eqn`` itself."""
        values = tuple(eqn.params.values())
        if (rewritten := self(values)) is values:
            return eqn
        return eqn.replace(params=dict(zip(eqn.params, rewritten, strict=True)))

    def _rewrite_jaxpr(self, jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr | None:
        """Returns the rewritten jaxpr, or ``None`` if nothing in it changes."""
        if isinstance(jaxpr, Jaxpr):
            eqns = list(map(self, self._prepare(jaxpr.eqns)))
            return jaxpr.replace(eqns=eqns) if _has_changed(eqns, jaxpr.eqns) else None
        inner = self(jaxpr.jaxpr)
        return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)


def call_rewritten(rule: Rule, f: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Returns ``f(*args)``, with ``rule`` applied to its equations at any depth."""
    return JaxprRewriter(rule).call(f, *args)


def call_replacing_primitive(
    stock: Primitive, replacement: Callable[..., PyTree], f: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """Returns ``f(*args)``, calling ``replacement`` in place of ``stock.bind``.

    Only the top level of ``f`` changes: nested jaxprs, such as an inner ``jit``, keep ``stock``.
    """
    stand_in = compat.make_stand_in(stock, replacement)

    def replace_primitive(jaxpr: Jaxpr) -> Jaxpr:
        eqns = [
            eqn.replace(primitive=stand_in) if eqn.primitive is stock else eqn for eqn in jaxpr.eqns
        ]
        return jaxpr.replace(eqns=eqns)

    return _call_transformed(replace_primitive, f, *args)


def make_call_eqn(f: Callable[..., PyTree], eqn: JaxprEqn) -> JaxprEqn:
    """Returns a replacement for ``eqn`` that calls ``f``, which must close over no array."""
    (call,) = jax.make_jaxpr(jax.jit(f))(*(x.aval for x in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def collect_primitives(jaxpr: Jaxpr) -> set[Primitive]:
    """Returns the primitives that ``jaxpr`` uses, at any depth."""
    return {eqn.primitive for eqn in jaxpr.eqns}.union(*map(collect_primitives, subjaxprs(jaxpr)))


def _call_transformed(
    transform: Callable[[Jaxpr], Jaxpr], f: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """Traces ``f``, and evaluates ``transform`` of its jaxpr on ``args``."""
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    results = compat.eval_jaxpr(transform(traced.jaxpr), traced.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _has_changed(new: Sequence[object], old: Sequence[object]) -> bool:
    return list(map(id, new)) != list(map(id, old))


def get_avals(variables: Iterable[Var | Literal]) -> list[Aval]:
    """Returns the abstract values of ``variables``, which are all arrays."""
    return [cast(Aval, x.aval) for x in variables]
