"""Which equations ``accelerate`` swaps, which it enters, and why it leaves others."""

from functools import partial

from jax import lax
from jax.extend.core import JaxprEqn

from flax_xla_ops._core import compat
from flax_xla_ops._core.jaxprs import JaxprRewriter, get_avals
from flax_xla_ops._lowering.portable.tiny_matmul import is_tiny_matmul
from flax_xla_ops.ops._contractions import TINY_MATMUL
from flax_xla_ops.ops._conv.primitive import CONV
from flax_xla_ops.ops._sorting.primitives import SORT, TOP_K
from flax_xla_ops.rewrite._custom_rules import PRIMITIVES_WITH_RULES, rewrite_custom_rules
from flax_xla_ops.rewrite._pool_rules import (
    POOL_REPLACEMENTS,
    find_pool_obstacle,
    fold_pads_into_window_sums,
    swap_pool,
)

_OVERRIDES = {
    lax.conv_general_dilated_p: CONV,
    lax.sort_p: SORT,
    lax.top_k_p: TOP_K,
    lax.dot_general_p: TINY_MATMUL,
}

# The primitives whose inner jaxprs are rewritten. Any other may hand its jaxpr to a compiler that
# does not know our primitives.
ENTERED_PRIMITIVES = compat.HIGHER_ORDER_PRIMITIVES | PRIMITIVES_WITH_RULES

_OPAQUE = "its code cannot be seen from here; accelerate the function before it is {}"
_OBSTACLES = {
    lax.reduce_window_p.name: "its reducer or start value is not a pool's; see ops.reduce_window",
    lax.select_and_scatter_p.name: "it is not a pool's gradient; see ops.select_and_scatter",
    lax.approx_top_k_p.name: "it has no tuned form; ops.top_k is exact",
    lax.dynamic_update_slice_p.name: (
        "ops.dynamic_update_slice gains only for gradients in a loop and on a sharded axis"
    ),
    compat.EXPORTED_CALL: _OPAQUE.format("exported"),
    compat.HIJAX_CALL: _OPAQUE.format("made a primitive"),
    **dict.fromkeys(compat.CALLBACKS, _OPAQUE.format("called back")),
    **dict.fromkeys(compat.FOREIGN_CALLS, "it runs code from outside JAX"),
}


def has_replacement(eqn: JaxprEqn) -> bool:
    """Returns whether ``eqn`` has a tuned form, which an obstacle may still rule out."""
    if eqn.primitive is lax.dot_general_p:
        lhs, rhs = get_avals(eqn.invars)
        return is_tiny_matmul(lhs.shape, rhs.shape, eqn.params["dimension_numbers"])
    return eqn.primitive in _OVERRIDES or eqn.primitive in POOL_REPLACEMENTS


def find_obstacle(eqn: JaxprEqn) -> str | None:
    """Returns why an equation that may be slow is left as it is, or ``None``."""
    if eqn.primitive in POOL_REPLACEMENTS:
        return find_pool_obstacle(eqn)
    return _OBSTACLES.get(eqn.primitive.name)


def swap_eqn(eqn: JaxprEqn, in_vmap: bool) -> JaxprEqn:
    """Returns the tuned form of an equation that has a replacement and no obstacle."""
    if eqn.primitive in POOL_REPLACEMENTS:
        return swap_pool(eqn)
    return _OVERRIDES[eqn.primitive].replace_eqn(eqn, in_vmap)


def _rewrite_eqn(in_vmap: bool, eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name in ENTERED_PRIMITIVES:
        rewriter = _REWRITERS[in_vmap or compat.has_vmap_scope(eqn)]
        return rewrite_custom_rules(rewriter, rewriter.rewrite_nested(eqn))
    if has_replacement(eqn) and not find_obstacle(eqn):
        return swap_eqn(eqn, in_vmap or compat.has_vmap_scope(eqn))
    return eqn


# A rewriter caches its result for each jaxpr, and that result differs inside a vmap, which
# folds its batch into a convolution's groups.
_REWRITERS = {
    in_vmap: JaxprRewriter(partial(_rewrite_eqn, in_vmap), fold_pads_into_window_sums)
    for in_vmap in (False, True)
}
REWRITER = _REWRITERS[False]
