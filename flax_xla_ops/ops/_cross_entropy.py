"""``linear_cross_entropy``."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.manual_axes import match_vma
from flax_xla_ops._core.meshes import auto_partition, replicate_unplaced
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._lowering.portable.cross_entropy import blockwise_cross_entropy


def linear_cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    reduction: Literal["none", "sum", "mean"] = "none",
) -> jax.Array:
    """Computes the softmax cross-entropy of ``features @ kernel + bias``.

    It takes a block of rows at a time, and never holds all the logits. The matmuls are in the
    features' dtype, and everything else in float32 or wider.

    Args:
        features: ``[..., width]``.
        kernel: ``[width, classes]``. For tied embeddings, pass ``table.T``.
        labels: ``[...]`` integers. A negative one marks padding, whose loss is 0. One that is
            too large gives NaN.
        bias: ``[classes]``.
        reduction: ``"none"``, or the ``"sum"`` or ``"mean"`` over the rows that are not padding.
            Those two are faster to differentiate: they compute the logits once, not twice.

    Returns:
        The losses, shaped like ``labels``, or their reduction as a scalar.

    Examples:
        >>> loss = ops.linear_cross_entropy(jnp.ones((2, 3)), jnp.ones((3, 4)), jnp.array([2, -1]))
        >>> print(jnp.exp(loss).round(3))
        [4. 1.]
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is {reduction!r}. Pass 'none', 'sum' or 'mean'.")
    return _linear_cross_entropy(features, kernel, labels, bias, reduction)


@partial(jax.jit, static_argnums=4)
def _linear_cross_entropy(
    x: jax.Array, kernel: jax.Array, labels: jax.Array, bias: jax.Array | None, reduction: str
) -> jax.Array:
    bias = jnp.zeros(kernel.shape[-1:], kernel.dtype) if bias is None else bias
    shapes = (x.shape[:-1], x.shape[-1:] + bias.shape)
    if not x.ndim or bias.ndim != 1 or (labels.shape, kernel.shape) != shapes:
        raise ValueError(
            f"features, kernel, labels and bias have shapes {x.shape}, {kernel.shape}, "
            f"{labels.shape} and {bias.shape}. Pass [..., width], [width, classes], [...] and "
            "[classes]."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer) or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(
            f"features is {x.dtype} and labels {labels.dtype}. Pass floats and integers."
        )
    spec = inherit_spec(jax.typeof(x), labels.shape, range(labels.ndim))
    operands = match_vma(replicate_unplaced(x, kernel, bias, labels.astype("int32")))
    run = partial(blockwise_cross_entropy, reduction)
    return auto_partition(run, operands, spec if reduction == "none" else jax.P())
