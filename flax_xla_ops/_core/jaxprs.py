"""Replacing equations throughout a traced function."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, subjaxprs

Rule: TypeAlias = Callable[[JaxprEqn], JaxprEqn | None]
"""Gives an equation's replacement, or ``None`` to look into the functions that it holds."""


class JaxprRewriter:
    """Applies ``rule`` at any depth, once ``prepare`` has seen each function's equations.

    A function is rewritten only once, so JAX's caches recognise the result.
    """

    def __init__(
        self, rule: Rule, prepare: Callable[[Sequence[JaxprEqn]], Sequence[JaxprEqn]] = list
    ) -> None:
        self._rule, self._prepare = rule, prepare
        self._done: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def call(self, f: Callable[..., Any], *args: Any) -> Any:
        """``f(*args)``, rewritten."""
        traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
        results = jax.core.eval_jaxpr(self(traced.jaxpr), traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def __call__(self, part: Any) -> Any:
        """A jaxpr, an equation or its parameter. What does not change stays the same object."""
        if isinstance(part, JaxprEqn):
            return self._rule(part) or self.within(part)
        if isinstance(part, Jaxpr | ClosedJaxpr):
            if part not in self._done:
                self._done[part] = self._changed(part)
            return self._done[part] or part
        if type(part) in (tuple, list) or hasattr(type(part), "_make"):
            new = list(map(self, part))
            if _differ(new, part):
                return getattr(part, "_make", type(part))(new)
        return part

    def within(self, eqn: JaxprEqn) -> JaxprEqn:
        """``eqn``, with the functions that it holds rewritten."""
        values = tuple(eqn.params.values())
        if (new := self(values)) is values:
            return eqn
        return eqn.replace(params=dict(zip(eqn.params, new, strict=True)))

    def _changed(self, function: Any) -> Any:
        """``None`` if it stays as it is: an entry that held its own key would never be freed."""
        if isinstance(function, Jaxpr):
            eqns = list(map(self, self._prepare(function.eqns)))
            return function.replace(eqns=eqns) if _differ(eqns, function.eqns) else None
        jaxpr = self(function.jaxpr)
        return None if jaxpr is function.jaxpr else function.replace(jaxpr=jaxpr)


def _differ(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return list(map(id, new)) != list(map(id, old))


def call_rewritten(rule: Rule, f: Callable[..., Any], *args: Any) -> Any:
    """``f(*args)``, with ``rule`` applied at any depth."""
    return JaxprRewriter(rule).call(f, *args)


def make_call_eqn(f: Callable[..., Any], eqn: JaxprEqn) -> JaxprEqn:
    """An equation that gets ``eqn``'s results from ``f``, which closes over no array."""
    (call,) = jax.make_jaxpr(jax.jit(f))(*(x.aval for x in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def collect_primitives(jaxpr: Jaxpr) -> set[Primitive]:
    """At any depth."""
    return {eqn.primitive for eqn in jaxpr.eqns}.union(*map(collect_primitives, subjaxprs(jaxpr)))


def call_replacing_primitive(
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
