"""``dot_product_attention``'s arguments, and the rows that attend to nothing."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import parse_per_dim
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.manual_axes import match_vma
from flax_xla_ops._core.meshes import auto_partition, is_partitioned, replicate_unplaced
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._lowering.portable.attention.softmax import MASKED, attend
from flax_xla_ops._lowering.portable.attention.tiles import Operands, Tiling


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
    implementation: Any = None,
    return_residual: bool = False,
) -> Any:
    """``jax.nn.dot_product_attention``, a block of queries at a time.

    Neither pass holds all the scores of long sequences, and keys that ``is_causal`` or
    ``local_window_size`` hides from a whole block are skipped. ``implementation`` asks for one of
    JAX's own instead.

    Args:
        query: ``[batch, queries, heads, depth]``. The batch is optional.
        key: ``[batch, keys, groups, depth]``, where the groups divide the heads.
        value: As ``key``.
        bias: Added to the scores, ``[batch, heads, queries, keys]``. It may broadcast.
        mask: Booleans that broadcast likewise, true where a query may attend.
        scale: Of the scores. The default is ``depth ** -0.5``.
        is_causal: Query ``i`` sees keys up to ``i``.
        query_seq_lengths: ``[batch]``. Later queries give zeros.
        key_value_seq_lengths: ``[batch]``. Later keys are hidden.
        local_window_size: How many keys a query sees before and after its own place.
        implementation: ``"xla"`` or ``"cudnn"``.
        return_residual: Also return each query's ``logsumexp``, with no gradient.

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
        options: Any = {"scale": scale, "is_causal": is_causal, "return_residual": return_residual}
        options |= lengths | {"local_window_size": local_window_size}
        return jax.nn.dot_product_attention(*arrays, implementation=implementation, **options)

    before = after = None
    if local_window_size is not None:
        before, after = parse_per_dim("local_window_size", local_window_size, 2, least=0)
    y, log_sum = _attention(
        *(None if x is None else jnp.asarray(x) for x in (*arrays, *lengths.values())),
        scale=scale,
        before=before,
        after=0 if is_causal else after,
    )
    return (y, log_sum) if return_residual else y


@partial(jax.jit, static_argnames=("before", "after"))
def _attention(*given: Any, scale: Any, before: int | None, after: int | None) -> Any:
    rank = given[0].ndim
    q, k, v, bias, mask = jax.tree.map(lambda x: lax.broadcast_to_rank(x, 4), given[:5])
    _check(q, k, v, bias, mask, given[5:])
    leaves, structure = jax.tree.flatten((q, k, v, bias, mask, *given[5:]))
    operands = jax.tree.unflatten(structure, match_vma(replicate_unplaced(*leaves)))
    tiling = Tiling(before, after, q.dtype, is_partitioned(*leaves))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    spec = inherit_spec(jax.typeof(q), q.shape)
    results = auto_partition(
        partial(_grouped, tiling), (scale, *operands), (spec, jax.P(*spec[:3]))
    )
    return tuple(lax.squeeze(x, range(4 - rank)) for x in results)


def _grouped(tiling: Tiling, scale: Any, *operands: Any) -> tuple[jax.Array, jax.Array]:
    q, k, v, bias, mask, query_lengths, key_lengths = operands
    (batch, queries, heads, depth), groups = q.shape, k.shape[2]

    def by_group(x: Any) -> Any:
        own = 1 if x.shape[1] == 1 else groups
        return x.reshape(x.shape[0], own, x.shape[1] // own, *x.shape[2:])

    def by_example(lengths: Any) -> Any:
        return None if lengths is None else lengths.reshape(batch, 1, 1, 1, 1)

    # Wide, so that each block's share of a gradient is summed in float32.
    q, k, v = (by_group(upcast(x).swapaxes(1, 2)) for x in (q, k, v))
    bias, mask = jax.tree.map(by_group, (None if bias is None else bias.astype(q.dtype), mask))
    y, highest, log_sum = attend(
        tiling, Operands(q * scale, k, v, bias, mask, by_example(key_lengths))
    )
    if jax.tree.leaves((bias, mask, key_lengths, tiling.before)):  # a query may see nothing
        y = jnp.where(highest == MASKED, v.mean(-2, keepdims=True), y)
    if query_lengths is not None:
        y = jnp.where(jnp.arange(queries)[:, None] < by_example(query_lengths), y, 0)
    y = y.reshape(batch, heads, queries, depth).swapaxes(1, 2)
    log_sum = lax.stop_gradient(highest + log_sum).reshape(batch, heads, queries).swapaxes(1, 2)
    return y.astype(tiling.dtype), log_sum.astype(tiling.dtype)


def _check(q: Any, k: Any, v: Any, bias: Any, mask: Any, lengths: Any) -> None:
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
        pairs = () if x is None else zip(x.shape, scores, strict=False)
        if any(own not in (1, full) for own, full in pairs) or (x is not None and x.ndim > 4):
            raise ValueError(f"{name} has shape {x.shape}. Make it broadcast to {scores}.")
    if mask is not None and mask.dtype != bool:
        raise ValueError(f"mask has dtype {mask.dtype}. Pass booleans.")
    for x in lengths:
        if x is not None and (x.shape != scores[:1] or not jnp.issubdtype(x.dtype, jnp.integer)):
            raise ValueError(
                f"The lengths are {x.dtype}{list(x.shape)}. Pass {scores[0]} integers."
            )
