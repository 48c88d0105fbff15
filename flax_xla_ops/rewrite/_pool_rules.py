"""lax's windowed reductions and their gradients, as our pooling primitives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.jaxprs import make_call_eqn
from flax_xla_ops._core.primitives.rules import bind_matching_vma
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.windows import WindowDim, WindowDims, sliding_dims
from flax_xla_ops.ops._pool.pool import canonicalize_pool_dims
from flax_xla_ops.ops._pool.primitives import extreme_p, gather_p, scatter_p, window_argmax

# These hand a constant on unchanged.
_RETYPING = {"broadcast_in_dim", "convert_element_type", "pvary", "reshard"}


def _extremes(largest: bool, window_dims: WindowDims, _: Any, x: jax.Array) -> jax.Array:
    return extreme_p.bind(x, window_dims=canonicalize_pool_dims(window_dims), largest=largest)


def _sums(window_dims: WindowDims, _: Any, x: jax.Array) -> jax.Array:
    if _is_gradient(window_dims):
        return scatter_p.bind(
            x,
            window_dims=canonicalize_pool_dims(
                window_dim.transposed() for window_dim in window_dims
            ),
        )
    return gather_p.bind(upcast(x), window_dims=canonicalize_pool_dims(window_dims)).astype(x.dtype)


def _at_winners(
    move: Any, window_dims: WindowDims, params: Any, values: jax.Array, x: jax.Array
) -> jax.Array:
    window_dims = canonicalize_pool_dims(window_dims)
    winners = window_argmax(x, window_dims, params["select_prim"] is lax.ge_p, nan_wins=False)
    return bind_matching_vma(move, values, winners, window_dims=window_dims)


POOLS: dict[Any, Callable[..., jax.Array]] = {
    lax.reduce_window_max_p: partial(_extremes, True),
    lax.reduce_window_min_p: partial(_extremes, False),
    lax.reduce_window_sum_p: _sums,
    lax.select_and_scatter_add_p: partial(_at_winners, scatter_p),
    lax.select_and_gather_add_p: partial(_at_winners, gather_p),
}


def find_pool_obstacle(eqn: Any) -> str | None:
    """Why one of ``POOLS`` must stay as it is."""
    window_dims, dtype = _axes(eqn), eqn.invars[-1].aval.dtype
    slides = _sliding(window_dims)
    is_sum = eqn.primitive is lax.reduce_window_sum_p
    if any(0 in x.aval.shape for x in (*eqn.invars, *eqn.outvars)) or not sliding_dims(window_dims):
        return "there is nothing to pool"
    if not is_static(*(n for window_dim in window_dims[slides] for n in vars(window_dim).values())):
        return "the pooled sizes are symbolic"
    if any(window_dim.input_dilation > 1 for window_dim in window_dims) and not (
        is_sum and _is_gradient(window_dims)
    ):
        return "no pool has a base_dilation; ops.reduce_window takes one"
    if not is_sum and jnp.issubdtype(dtype, jnp.complexfloating):
        return "our pools do not order complex numbers"
    return None


def swap_pool(eqn: Any) -> JaxprEqn:
    """One of ``POOLS`` that has no ``obstacle``."""
    window_dims, result = _axes(eqn), eqn.outvars[0].aval
    slides = _sliding(window_dims)
    run = partial(POOLS[eqn.primitive], window_dims[slides], eqn.params)

    def pool(*operands: jax.Array) -> jax.Array:
        if slides.stop < len(window_dims):
            y = run(*operands)
        else:  # the primitives want features last
            y = run(*(x[..., None] for x in operands))[..., 0]
        same = jax.typeof(y).sharding.spec == result.sharding.spec
        return y if same else jax.reshard(y, result.sharding)

    with eqn.ctx.manager:
        return make_call_eqn(pool, eqn)


def with_padding_joined(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Moves padding by zeros into the window sums that read it.

    JAX writes an average pool's gradient as such a pair, whose sum reads mostly zeros.
    """
    makers: dict[int, Any] = {id(x): eqn for eqn in eqns for x in eqn.outvars}

    def is_zero(x: Any) -> bool:
        while (maker := makers.get(id(x))) and maker.primitive.name in _RETYPING:
            x = maker.invars[0]
        return isinstance(x, Literal) and not np.any(x.val)

    def joined(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive is not lax.reduce_window_sum_p:
            return eqn
        pad = makers.get(id(eqn.invars[0]))
        if not (pad and pad.primitive is lax.pad_p and is_zero(pad.invars[1])):
            return eqn
        config = pad.params["padding_config"]
        plain = set(eqn.params["padding"]) | set(eqn.params["base_dilation"]) == {(0, 0), 1}
        if not (plain and is_static(*(n for entry in config for n in entry))):
            return eqn
        padding = tuple((int(low), int(high)) for low, high, _ in config)
        lhs_dilation = tuple(int(interior) + 1 for *_, interior in config)
        params = eqn.params | {"padding": padding, "base_dilation": lhs_dilation}
        both = eqn.replace(invars=pad.invars[:1], params=params)
        return eqn if find_pool_obstacle(both) else both

    return list(map(joined, eqns))


def _axes(eqn: Any) -> WindowDims:
    shape, params = eqn.invars[-1].aval.shape, eqn.params
    steps = ("window_strides", "window_dilation", "base_dilation")
    geometry = (params.get(name, (1,) * len(shape)) for name in steps)
    return tuple(
        map(WindowDim.padded, shape, params["window_dimensions"], params["padding"], *geometry)
    )


def _sliding(window_dims: WindowDims) -> slice:
    """The dimensions between the batch and the features."""
    dims = sliding_dims(window_dims) or [0]
    return slice(dims[0], max(dims[-1] + 1, len(window_dims) - 1))


def _is_gradient(window_dims: WindowDims) -> bool:
    """Whether a window sum has the geometry of another one's transpose."""
    grows = any(
        window_dim.input_dilation > 1 or window_dim.out > window_dim.size
        for window_dim in window_dims[_sliding(window_dims)]
    )
    return grows and all(window_dim.stride == 1 for window_dim in window_dims)
