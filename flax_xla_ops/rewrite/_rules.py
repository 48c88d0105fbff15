"""Which equations are swapped for ours, which are entered, and why the others stay."""

from collections.abc import Callable
from functools import partial
from itertools import compress, repeat
from typing import Any

import jax
from jax import lax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from flax_xla_ops._core.jaxprs import JaxprRewriter
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._lowering.portable.tiny_matmul import is_tiny_matmul
from flax_xla_ops.ops._contractions import TINY_MATMUL
from flax_xla_ops.ops._conv.primitive import CONV
from flax_xla_ops.ops._sorting.primitives import SORT, TOP_K
from flax_xla_ops.rewrite._pool_rules import (
    POOLS,
    find_pool_obstacle,
    swap_pool,
    with_padding_joined,
)

_TWINS = {
    lax.conv_general_dilated_p: CONV,
    lax.sort_p: SORT,
    lax.top_k_p: TOP_K,
    lax.dot_general_p: TINY_MATMUL,
}

_UNSEEN = "its code cannot be seen from here; accelerate the function before it is {}"
_LEFT = {
    "reduce_window": "its reducer or start value is not a pool's; see ops.reduce_window",
    "select_and_scatter": "it is not a pool's gradient; see ops.select_and_scatter",
    "approx_top_k": "it has no tuned form; ops.top_k is exact",
    "dynamic_update_slice": (
        "ops.dynamic_update_slice gains only for gradients in a loop and on a sharded axis"
    ),
    "call_exported": _UNSEEN.format("exported"),
    "call_hi_primitive": _UNSEEN.format("made a primitive"),
    **dict.fromkeys(("pure_callback", "io_callback"), _UNSEEN.format("called back")),
    **dict.fromkeys(("ffi_call", "call_tf"), "it runs code from outside JAX"),
}


def has_swap(eqn: Any) -> bool:
    if eqn.primitive is lax.dot_general_p:
        lhs, rhs = (x.aval.shape for x in eqn.invars)
        return is_tiny_matmul(lhs, rhs, eqn.params["dimension_numbers"])
    return eqn.primitive in _TWINS or eqn.primitive in POOLS


def obstacle(eqn: JaxprEqn) -> str | None:
    """Why an equation that may be slow stays as it is."""
    return find_pool_obstacle(eqn) if eqn.primitive in POOLS else _LEFT.get(eqn.primitive.name)


def swapped(eqn: JaxprEqn, mapped: bool) -> JaxprEqn:
    """Our form of an equation that has one, and no obstacle."""
    if eqn.primitive in POOLS:
        return swap_pool(eqn)
    return _TWINS[eqn.primitive].replace_eqn(eqn, mapped)


def under_vmap(eqn: JaxprEqn) -> bool:
    """``vmap`` folds its members into a convolution's groups. Only the scope's name tells."""
    return any(scope.name == "vmap" for scope in eqn.source_info.name_stack.stack)


def _rule(mapped: bool, eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name in ENTERED:
        rewriter = _REWRITERS[mapped or under_vmap(eqn)]
        return _with_rules(rewriter, rewriter.within(eqn))
    if has_swap(eqn) and not obstacle(eqn):
        return swapped(eqn, mapped or under_vmap(eqn))
    return eqn


def _with_rules(rewriter: JaxprRewriter, eqn: JaxprEqn) -> JaxprEqn:
    """Custom rules are traced only on demand, so they are rewritten then."""
    rules = {
        name: _wrapped(partial(how, rewriter), eqn.params[name])
        for name, how in _RULES.get(eqn.primitive.name, {}).items()
    }
    return eqn.replace(params=eqn.params | rules) if rules else eqn


def _wrapped(how: Callable[..., Any], rule: Any) -> Any:
    if not isinstance(rule, linear_util.WrappedFun):
        return partial(how, rule)
    return linear_util.wrap_init(partial(how, rule.call_wrapped), debug_info=rule.debug_info)


def _tracing(rewriter: JaxprRewriter, rule: Callable[..., Any], *args: Any) -> Any:
    """For a rule that returns a jaxpr, and more."""
    jaxpr, *rest = rule(*args)
    return rewriter(jaxpr), *rest


def _computing(rewriter: JaxprRewriter, rule: Callable[..., Any], *args: Any) -> Any:
    """For a rule that returns arrays, among symbolic zeros that no trace can return."""
    found: list[Any] = []

    def arrays() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(rule(*args))
        flags = [isinstance(x, jax.Array) for x in leaves]
        found[:] = replace_where(leaves, flags, repeat(None)), flags, structure
        return list(compress(leaves, flags))

    results = rewriter.call(arrays)
    leaves, flags, structure = found
    return structure.unflatten(replace_where(leaves, flags, results))


_RULES: dict[str, dict[str, Callable[..., Any]]] = {
    "custom_jvp_call": {"jvp_jaxpr_fun": _tracing},
    "custom_vjp_call": {"fwd_jaxpr_thunk": _tracing, "bwd": _computing},
    "remat_opt": {"fun_jaxpr_thunk": _tracing},
    "linear_call": {"transpose_thunk": _tracing},
    "custom_vmap_call": {"rule": _computing},
    "linear_map": {"forward": _computing, "backward": _computing},
}
# Others may hand their function to a compiler that does not know our primitives.
ENTERED = {"jit", "closed_call", "call", "eval_jaxpr", "shard_map", "scan", "while", "cond"}
ENTERED |= {"remat2", "custom_linear_solve", *_RULES}

_REWRITERS = {
    mapped: JaxprRewriter(partial(_rule, mapped), with_padding_joined) for mapped in (False, True)
}
SWAP = _REWRITERS[False]
