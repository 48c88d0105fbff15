"""lax's windowed reductions and their gradients, as our pooling primitives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from flax_xla_ops._core.dtypes import widened
from flax_xla_ops._core.jaxprs import calling
from flax_xla_ops._core.primitive import bind
from flax_xla_ops.ops.pool.functions import pooling_axes
from flax_xla_ops.ops.pool.primitives import collect_p, extreme_p, spread_p, winning_taps
from flax_xla_ops.ops.reductions.sliding import sliding_dims
from flax_xla_ops.ops.windows.axis import Axes, Axis, is_static

# These hand a constant on unchanged.
_RETYPING = {"broadcast_in_dim", "convert_element_type", "pvary", "reshard"}


def _extremes(largest: bool, axes: Axes, _: Any, x: jax.Array) -> jax.Array:
    return extreme_p.bind(x, axes=pooling_axes(axes), largest=largest)


def _sums(axes: Axes, _: Any, x: jax.Array) -> jax.Array:
    if _is_gradient(axes):
        return spread_p.bind(x, axes=pooling_axes(axis.transposed() for axis in axes))
    return collect_p.bind(widened(x), axes=pooling_axes(axes)).astype(x.dtype)


def _at_winners(move: Any, axes: Axes, params: Any, values: jax.Array, x: jax.Array) -> jax.Array:
    axes = pooling_axes(axes)
    winners = winning_taps(x, axes, params["select_prim"] is lax.ge_p, nan_wins=False)
    return bind(move, values, winners, axes=axes)


POOLS: dict[Any, Callable[..., jax.Array]] = {
    lax.reduce_window_max_p: partial(_extremes, True),
    lax.reduce_window_min_p: partial(_extremes, False),
    lax.reduce_window_sum_p: _sums,
    lax.select_and_scatter_add_p: partial(_at_winners, spread_p),
    lax.select_and_gather_add_p: partial(_at_winners, collect_p),
}


def obstacle(eqn: Any) -> str | None:
    """Why one of ``POOLS`` must stay as it is."""
    axes, dtype = _axes(eqn), eqn.invars[-1].aval.dtype
    slides = _sliding(axes)
    is_sum = eqn.primitive is lax.reduce_window_sum_p
    if any(0 in x.aval.shape for x in (*eqn.invars, *eqn.outvars)) or not sliding_dims(axes):
        return "there is nothing to pool"
    if not is_static(*(n for axis in axes[slides] for n in vars(axis).values())):
        return "the pooled sizes are symbolic"
    if any(axis.input_dilation > 1 for axis in axes) and not (is_sum and _is_gradient(axes)):
        return "no pool has a base_dilation; ops.reduce_window takes one"
    if not is_sum and jnp.issubdtype(dtype, jnp.complexfloating):
        return "our pools do not order complex numbers"
    return None


def swapped(eqn: Any) -> JaxprEqn:
    """One of ``POOLS`` that has no ``obstacle``."""
    axes, result = _axes(eqn), eqn.outvars[0].aval
    slides = _sliding(axes)
    run = partial(POOLS[eqn.primitive], axes[slides], eqn.params)

    def pool(*operands: jax.Array) -> jax.Array:
        if slides.stop < len(axes):
            y = run(*operands)
        else:  # the primitives want features last
            y = run(*(x[..., None] for x in operands))[..., 0]
        same = jax.typeof(y).sharding.spec == result.sharding.spec
        return y if same else jax.reshard(y, result.sharding)

    with eqn.ctx.manager:
        return calling(pool, eqn)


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
        holes = tuple(int(interior) + 1 for *_, interior in config)
        params = eqn.params | {"padding": padding, "base_dilation": holes}
        both = eqn.replace(invars=pad.invars[:1], params=params)
        return eqn if obstacle(both) else both

    return list(map(joined, eqns))


def _axes(eqn: Any) -> Axes:
    shape, params = eqn.invars[-1].aval.shape, eqn.params
    steps = ("window_strides", "window_dilation", "base_dilation")
    geometry = (params.get(name, (1,) * len(shape)) for name in steps)
    return tuple(map(Axis.padded, shape, params["window_dimensions"], params["padding"], *geometry))


def _sliding(axes: Axes) -> slice:
    """The dimensions between the batch and the features."""
    dims = sliding_dims(axes) or [0]
    return slice(dims[0], max(dims[-1] + 1, len(axes) - 1))


def _is_gradient(axes: Axes) -> bool:
    """Whether a window sum has the geometry of another one's transpose."""
    grows = any(axis.input_dilation > 1 or axis.out > axis.size for axis in axes[_sliding(axes)])
    return grows and all(axis.stride == 1 for axis in axes)
