"""Input checks, dropout keys and position encoding for the attention layers.

Queries, keys and values are ``[*batch, length, heads, depth]``.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_only_axes
from flax_xla_ops._layers.sequence_check import check_sequence_unsharded


def check_inputs(
    args: Sequence[Any], kwargs: Mapping[str, Any], decode: bool | None, lengths: ArrayLike | None
) -> None:
    """Checks a layer's call, in which inputs are positional or named ``inputs_q`` and so on."""
    if lengths is not None and not decode:
        raise ValueError("lengths is for decoding. Without decode, hide padding with mask.")
    named_inputs = [x for name, x in kwargs.items() if name.startswith("inputs_")]
    for x in (*args, *named_inputs):
        if isinstance(x, jax.Array):
            check_sequence_unsharded(x, x.ndim - 2)


def derive_dropout_key(
    key: jax.Array | None, query: jax.Array, broadcast: bool
) -> jax.Array | None:
    """Returns this shard's key for dropout on the attention weights.

    With ``broadcast``, the batch and the heads share one mask, so their shards share one key.
    """
    if key is None:
        return None
    return fold_in_only_axes(key, () if broadcast else find_mask_axes(query))


def should_run_blockwise(query: jax.Array, options: Mapping[str, Any]) -> bool:
    """Returns whether ``ops.dot_product_attention`` should replace stock's function.

    It is faster under a causal mask, since it skips the hidden blocks. But it never forms the full
    attention weights, which dropout and sowing need.

    Args:
        query: The projected queries.
        options: The keywords that stock's layer passes to its ``attention_fn``. See
            ``test_nnx_attention_passes_its_options_by_keyword``.
    """
    has_dropout = options["dropout_rate"] > 0 and not options["deterministic"]
    if has_dropout or options["module"] is not None or options["precision"] is not None:
        return False
    return options.get("is_causal", False) and query.ndim <= 4


def apply_rope(rope: Callable[..., jax.Array], x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotates ``x`` by ``[*batch, length]`` positions, with a ``rope`` that takes one sequence."""
    rotate = jnp.vectorize(rope, signature="(t,d),(t)->(t,d)")
    return rotate(x.swapaxes(-3, -2), positions[..., None, :]).swapaxes(-3, -2)
