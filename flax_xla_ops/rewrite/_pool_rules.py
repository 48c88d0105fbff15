"""Replacing lax's window reductions, and their derivatives, with our pooling primitives."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from flax_xla_ops._core import compat
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.jaxprs import get_avals, make_call_eqn
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.windows import WindowDim, WindowDims, sliding_dims
from flax_xla_ops.ops._pool.pool import canonicalize_pool_dims
from flax_xla_ops.ops._pool.primitives import bind_at_argmax, extreme_p, gather_p, scatter_p


def find_pool_obstacle(eqn: JaxprEqn) -> str | None:
    """Returns why an equation in ``POOL_REPLACEMENTS`` cannot be swapped, or ``None`` if it can."""
    dims, dtype = _get_window_dims(eqn), get_avals(eqn.invars)[-1].dtype
    is_sum = eqn.primitive is lax.reduce_window_sum_p
    is_empty = any(0 in aval.shape for aval in get_avals([*eqn.invars, *eqn.outvars]))
    if is_empty or not sliding_dims(dims):
        return "there is nothing to pool"
    if not is_static(*(n for dim in dims[_spatial_slice(dims)] for n in vars(dim).values())):
        return "the pooled sizes are symbolic"
    if any(dim.input_dilation > 1 for dim in dims) and not (is_sum and _is_transposed_sum(dims)):
        return "no pool has a base_dilation; ops.reduce_window takes one"
    if not is_sum and jnp.issubdtype(dtype, jnp.complexfloating):
        return "our pools do not order complex numbers"
    return None


def swap_pool(eqn: JaxprEqn) -> JaxprEqn:
    """Returns the tuned form of an equation in ``POOL_REPLACEMENTS`` that has no obstacle."""
    dims, out_sharding = _get_window_dims(eqn), get_avals(eqn.outvars)[0].sharding
    spatial = _spatial_slice(dims)
    replacement = partial(POOL_REPLACEMENTS[eqn.primitive], dims[spatial], eqn.params)

    def pool(*operands: jax.Array) -> jax.Array:
        if spatial.stop < len(dims):
            y = replacement(*operands)
        else:  # our primitives need a trailing feature dimension
            y = replacement(*(x[..., None] for x in operands))[..., 0]
        if jax.typeof(y).sharding.spec == out_sharding.spec:
            return y
        return jax.reshard(y, out_sharding)

    with compat.use_eqn_context(eqn):
        return make_call_eqn(pool, eqn)


def fold_pads_into_window_sums(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Folds each ``pad`` with zeros into the window sum that reads it.

    JAX writes an average pool's gradient as such a pair, whose sum reads mostly zeros. See
    ``test_window_sum_transposes_to_a_pad_and_a_sum``.
    """
    producers = {id(x): eqn for eqn in eqns for x in eqn.outvars}

    def is_zero(x: Var | Literal) -> bool:
        while (eqn := producers.get(id(x))) and eqn.primitive.name in compat.ZERO_PRESERVING:
            x = eqn.invars[0]
        return isinstance(x, Literal) and not np.any(x.val)

    def fold(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive is not lax.reduce_window_sum_p:
            return eqn
        pad = producers.get(id(eqn.invars[0]))
        if not (pad and pad.primitive is lax.pad_p and is_zero(pad.invars[1])):
            return eqn
        config = pad.params["padding_config"]
        is_unpadded = set(eqn.params["padding"]) | set(eqn.params["base_dilation"]) == {(0, 0), 1}
        if not (is_unpadded and is_static(*(n for entry in config for n in entry))):
            return eqn
        padding = tuple((int(low), int(high)) for low, high, _ in config)
        base_dilation = tuple(int(interior) + 1 for *_, interior in config)
        params = eqn.params | {"padding": padding, "base_dilation": base_dilation}
        folded = eqn.replace(invars=pad.invars[:1], params=params)
        return eqn if find_pool_obstacle(folded) else folded

    return list(map(fold, eqns))


# Window geometry


def _get_window_dims(eqn: JaxprEqn) -> WindowDims:
    shape, params = get_avals(eqn.invars)[-1].shape, eqn.params
    steps = (
        params.get(name, (1,) * len(shape))
        for name in ("window_strides", "window_dilation", "base_dilation")
    )
    return tuple(
        map(WindowDim.from_padding, shape, params["window_dimensions"], params["padding"], *steps)
    )


def _spatial_slice(dims: WindowDims) -> slice:
    """Returns the range of dimensions between the batch and the features."""
    sliding = sliding_dims(dims) or [0]
    return slice(sliding[0], max(sliding[-1] + 1, len(dims) - 1))


def _is_transposed_sum(dims: WindowDims) -> bool:
    """Returns whether a window sum has the geometry of another one's transpose."""
    grows = any(dim.input_dilation > 1 or dim.out > dim.size for dim in dims[_spatial_slice(dims)])
    return grows and all(dim.stride == 1 for dim in dims)


# Replacements


def _pool_extreme(
    largest: bool, dims: WindowDims, _params: Mapping[str, Any], x: jax.Array
) -> jax.Array:
    return extreme_p.bind(x, window_dims=canonicalize_pool_dims(dims), largest=largest)


def _pool_sum(dims: WindowDims, _params: Mapping[str, Any], x: jax.Array) -> jax.Array:
    if _is_transposed_sum(dims):
        forward_dims = canonicalize_pool_dims(dim.transposed() for dim in dims)
        return scatter_p.bind(x, window_dims=forward_dims)
    return gather_p.bind(upcast(x), window_dims=canonicalize_pool_dims(dims)).astype(x.dtype)


def _pool_derivative(
    primitive: Primitive,
    dims: WindowDims,
    params: Mapping[str, Any],
    values: jax.Array,
    x: jax.Array,
) -> jax.Array:
    dims, largest = canonicalize_pool_dims(dims), compat.selects_maximum(params)
    return bind_at_argmax(primitive, values, x, window_dims=dims, largest=largest)


POOL_REPLACEMENTS: dict[Primitive, Callable[..., jax.Array]] = {
    lax.reduce_window_max_p: partial(_pool_extreme, True),
    lax.reduce_window_min_p: partial(_pool_extreme, False),
    lax.reduce_window_sum_p: _pool_sum,
    lax.select_and_scatter_add_p: partial(_pool_derivative, scatter_p),
    lax.select_and_gather_add_p: partial(_pool_derivative, gather_p),
}
"""Each takes the spatial dimensions, the stock equation's parameters, and its operands."""
