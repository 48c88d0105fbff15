"""Rewriting the rules that ``custom_jvp``, ``custom_vjp`` and similar primitives carry.

These rules are Python functions, which JAX traces only on demand. So each is wrapped, and rewritten
when it is called.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress, repeat
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from flax_xla_ops._core.jaxprs import JaxprRewriter
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.types import PyTree


def rewrite_custom_rules(rewriter: JaxprRewriter, eqn: JaxprEqn) -> JaxprEqn:
    """Returns ``eqn``, with ``rewriter`` applied to each of its rules whenever that is called."""
    rules = {
        name: _wrap_rule(partial(call_rule, rewriter), eqn.params[name])
        for name, call_rule in CUSTOM_RULES.get(eqn.primitive.name, {}).items()
    }
    return eqn.replace(params=eqn.params | rules) if rules else eqn


def _wrap_rule(
    call_rule: Callable[..., Any], rule: Callable[..., Any] | linear_util.WrappedFun
) -> Callable[..., Any] | linear_util.WrappedFun:
    if not isinstance(rule, linear_util.WrappedFun):
        return partial(call_rule, rule)
    return linear_util.wrap_init(partial(call_rule, rule.call_wrapped), debug_info=rule.debug_info)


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


CUSTOM_RULES: dict[str, dict[str, Callable[..., Any]]] = {
    "custom_jvp_call": {"jvp_jaxpr_fun": _call_jaxpr_rule},
    "custom_vjp_call": {"fwd_jaxpr_thunk": _call_jaxpr_rule, "bwd": _call_array_rule},
    "remat_opt": {"fun_jaxpr_thunk": _call_jaxpr_rule},
    "linear_call": {"transpose_thunk": _call_jaxpr_rule},
    "custom_vmap_call": {"rule": _call_array_rule},
    "linear_map": {"forward": _call_array_rule, "backward": _call_array_rule},
}
"""For each primitive's name, the parameters that hold rules, and how to call each."""
