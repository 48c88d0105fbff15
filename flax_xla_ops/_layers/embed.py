"""The embedding layers' lookup."""

import jax
import jax.numpy as jnp

from flax_xla_ops import ops


def looked_up(table: jax.Array, inputs: jax.Array) -> jax.Array:
    if not jnp.issubdtype(inputs.dtype, jnp.integer):
        raise ValueError(f"inputs has dtype {inputs.dtype}. Pass integers.")
    return ops.embed(table, jnp.zeros_like(inputs) if len(table) == 1 else inputs)  # as in Flax
