"""Replacing equations throughout a traced function."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

Rule: TypeAlias = Callable[[JaxprEqn], JaxprEqn | None]
"""Gives an equation's replacement, or ``None`` to look into the functions that it holds."""


def call_rewritten(rule: Rule, f: Callable[..., Any], *args: Any) -> Any:
    """``f(*args)``, with ``rule`` applied at any depth."""
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    leaves = jax.tree.leaves(args)
    results = jax.core.eval_jaxpr(rewritten(rule, traced.jaxpr), traced.consts, *leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def rewritten(rule: Rule, part: Any) -> Any:
    """A jaxpr, an equation or its parameter. What does not change stays the same object."""
    if isinstance(part, JaxprEqn):
        if (replacement := rule(part)) is not None:
            return replacement
        values = tuple(part.params.values())
        if (new := rewritten(rule, values)) is not values:
            return part.replace(params=dict(zip(part.params, new, strict=True)))
    elif isinstance(part, Jaxpr):
        if (new := rewritten(rule, part.eqns)) is not part.eqns:
            return part.replace(eqns=new)
    elif isinstance(part, ClosedJaxpr):
        if (new := rewritten(rule, part.jaxpr)) is not part.jaxpr:
            return part.replace(jaxpr=new)
    elif type(part) in (tuple, list):
        new = type(part)(rewritten(rule, item) for item in part)
        if any(a is not b for a, b in zip(new, part, strict=True)):
            return new
    return part


def calling(f: Callable[..., Any], eqn: JaxprEqn) -> JaxprEqn:
    """An equation that gets ``eqn``'s results from ``f``, which closes over no array."""
    (call,) = jax.make_jaxpr(jax.jit(f))(*(x.aval for x in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
