"""Rewriting the rules that ``custom_jvp``, ``custom_vjp`` and similar primitives carry.

These rules are Python functions, which JAX traces only on demand. So each is wrapped, and rewritten
when it is called.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress, repeat
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from flax_xla_ops._core import compat
from flax_xla_ops._core.jaxprs import JaxprRewriter
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.types import PyTree


def rewrite_custom_rules(rewriter: JaxprRewriter, eqn: JaxprEqn) -> JaxprEqn:
    """Returns ``eqn``, with ``rewriter`` applied to each of its rules whenever that is called."""
    rules = {
        name: compat.wrap_custom_rule(partial(call_rule, rewriter), eqn.params[name])
        for primitive, name, call_rule in _RULES
        if primitive == eqn.primitive.name
    }
    return eqn.replace(params=eqn.params | rules) if rules else eqn


def _call_jaxpr_rule(
    rewriter: JaxprRewriter, rule: Callable[..., Any], *args: Any
) -> tuple[Any, ...]:
    """Calls a rule whose first result is a jaxpr, and rewrites that jaxpr."""
    jaxpr, *rest = rule(*args)
    return rewriter(jaxpr), *rest


def _call_array_rule(rewriter: JaxprRewriter, rule: Callable[..., PyTree], *args: Any) -> PyTree:
    """Traces, rewrites and runs a rule that computes arrays.

    Its results may include symbolic zeros, which a traced function cannot return. They bypass it.
    """
    side_output: list[Any] = []

    def compute_arrays() -> list[jax.Array]:
        leaves, treedef = jax.tree.flatten(rule(*args))
        is_array = [isinstance(x, jax.Array) for x in leaves]
        side_output[:] = replace_where(leaves, is_array, repeat(None)), is_array, treedef
        return list(compress(leaves, is_array))

    arrays = rewriter.call(compute_arrays)
    leaves, is_array, treedef = side_output
    return treedef.unflatten(replace_where(leaves, is_array, arrays))


_RULES = [
    *((*item, _call_jaxpr_rule) for item in compat.JAXPR_RULE_PARAMS.items()),
    *((*item, _call_array_rule) for item in compat.ARRAY_RULE_PARAMS.items()),
    ("linear_map", "forward", _call_array_rule),
    ("linear_map", "backward", _call_array_rule),
]
"""For each rule: its primitive's name, the parameter that holds it, and how to call it."""

PRIMITIVES_WITH_RULES = {primitive for primitive, _, _ in _RULES}
