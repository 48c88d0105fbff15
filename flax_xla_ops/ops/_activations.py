"""Activations whose backward pass keeps only their input."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._lowering.portable.fusion import prevent_cse, remat_jvp


@partial(jax.jit, static_argnames="approximate")
def gelu(x: ArrayLike, approximate: bool = True) -> jax.Array:
    """Computes ``jax.nn.gelu``, saving one array for the backward pass where stock saves three.

    Args:
        x: An array of any shape.
        approximate: Use the tanh approximation, and not the error function.

    Returns:
        An array shaped like ``x``.

    Examples:
        >>> print(f"{ops.gelu(1.0):.3f}")
        0.841
    """
    return _gelu(jnp.asarray(x), approximate)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gelu(x: jax.Array, approximate: bool) -> jax.Array:
    return jax.nn.gelu(x, approximate)


@_gelu.defjvp
def _gelu_jvp(
    approximate: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    def push_forward(x: jax.Array, dx: jax.Array) -> jax.Array:
        stock = partial(jax.nn.gelu, approximate=approximate)
        return jax.jvp(stock, (prevent_cse(x, 0),), (dx,))[1]

    return _gelu(*primals, approximate), remat_jvp(push_forward)(*primals, *tangents)
