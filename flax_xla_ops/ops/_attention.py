"""``dot_product_attention``."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import parse_per_dim
from flax_xla_ops._core.manual_axes import match_vma
from flax_xla_ops._core.meshes import auto_partition, is_partitioned, replicate_unplaced
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._lowering.portable.attention.softmax import blockwise_attention
from flax_xla_ops._lowering.portable.attention.tiles import Tiling


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> PyTree:
    """Computes ``jax.nn.dot_product_attention``, a block of queries at a time.

    Neither pass holds all the scores of long sequences, and keys that ``is_causal`` or
    ``local_window_size`` hides from a whole block are skipped.

    Args:
        query: ``[batch, queries, heads, depth]``. The batch is optional.
        key: ``[batch, keys, groups, depth]``, where the groups divide the heads.
        value: Shaped like ``key``.
        bias: Added to the scores, ``[batch, heads, queries, keys]``. It may broadcast.
        mask: Booleans that broadcast likewise, true where a query may attend.
        scale: Multiplies the scores. The default is ``depth ** -0.5``.
        is_causal: Query ``i`` sees keys up to ``i``.
        query_seq_lengths: ``[batch]``. Later queries give zeros.
        key_value_seq_lengths: ``[batch]``. Later keys are hidden.
        local_window_size: How many keys a query sees before and after its own position.
        implementation: ``"xla"`` or ``"cudnn"`` runs that one of JAX's own instead.
        return_residual: Also return each query's ``logsumexp``, with no gradient.

    Returns:
        An array shaped like ``query``. With ``return_residual``, that and the
        ``[batch, queries, heads]`` residual.

    Examples:
        >>> x = jnp.arange(3.0).reshape(1, 3, 1, 1)
        >>> print(ops.dot_product_attention(0 * x, x, x, is_causal=True).ravel())
        [0.  0.5 1. ]
    """
    arrays = query, key, value, bias, mask
    lengths = {
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    if implementation is not None:
        options: dict[str, Any] = {"scale": scale, "is_causal": is_causal, **lengths}
        options |= {"local_window_size": local_window_size, "return_residual": return_residual}
        return jax.nn.dot_product_attention(*arrays, implementation=implementation, **options)

    before = after = None
    if local_window_size is not None:
        before, after = parse_per_dim("local_window_size", local_window_size, 2, minimum=0)
    y, log_sum = _attention(
        *(None if x is None else jnp.asarray(x) for x in (*arrays, *lengths.values())),
        scale=scale,
        before=before,
        after=0 if is_causal else after,
    )
    return (y, log_sum) if return_residual else y


@partial(jax.jit, static_argnames=("before", "after"))
def _attention(
    *arrays: PyTree, scale: ArrayLike | None, before: int | None, after: int | None
) -> tuple[jax.Array, ...]:
    rank, lengths = arrays[0].ndim, arrays[5:]
    q, k, v, bias, mask = jax.tree.map(lambda x: lax.broadcast_to_rank(x, 4), arrays[:5])
    _check_operands(q, k, v, bias, mask, lengths)
    leaves, structure = jax.tree.flatten((q, k, v, bias, mask, *lengths))
    operands = jax.tree.unflatten(structure, match_vma(replicate_unplaced(*leaves)))
    tiling = Tiling(before, after, q.dtype, is_partitioned(*leaves))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    spec = inherit_spec(jax.typeof(q), q.shape)
    run = partial(blockwise_attention, tiling)
    results = auto_partition(run, (scale, *operands), (spec, jax.P(*spec[:3])))
    return tuple(lax.squeeze(x, range(4 - rank)) for x in results)


def _check_operands(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    lengths: Sequence[jax.Array | None],
) -> None:
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    if not fits or 0 in k.shape[1:3] or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}. Pass [batch, "
            "queries, heads, depth], then twice [batch, keys, groups, depth], where the groups "
            "divide the heads."
        )
    if len({q.dtype, k.dtype, v.dtype}) > 1 or not jnp.issubdtype(q.dtype, jnp.floating):
        raise ValueError(
            f"query, key and value are {q.dtype}, {k.dtype} and {v.dtype}. Pass one float dtype."
        )
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    for name, x in ("bias", bias), ("mask", mask):
        if x is None:
            continue
        pairs = zip(x.shape, scores, strict=False)
        if x.ndim > 4 or any(size not in (1, full) for size, full in pairs):
            raise ValueError(f"{name} has shape {x.shape}. Make it broadcast to {scores}.")
    if mask is not None and mask.dtype != bool:
        raise ValueError(f"mask has dtype {mask.dtype}. Pass booleans.")
    for x in lengths:
        if x is not None and (x.shape != scores[:1] or not jnp.issubdtype(x.dtype, jnp.integer)):
            raise ValueError(
                f"The lengths are {x.dtype}{list(x.shape)}. Pass {scores[0]} integers."
            )
