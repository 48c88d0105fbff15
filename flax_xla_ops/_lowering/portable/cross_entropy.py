"""The cross-entropy of a linear layer, a block of rows at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.microbatches import merge_microbatches, split_microbatches
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import jvp_wrt
from flax_xla_ops._core.shapes import ceil_div, is_static
from flax_xla_ops._lowering.portable.fusion import materialize

_LEAST_ROWS, _LEAST_LOGITS = 256, 1 << 20


def blockwise_cross_entropy(
    reduction: str, x: Any, kernel: Any, bias: Any, labels: Any
) -> jax.Array:
    count, (width, classes) = labels.size, kernel.shape
    # Fewer rows than the kernel has would spend more on adding up its gradient than on logits.
    rows = max(_LEAST_ROWS, width, _LEAST_LOGITS // classes)
    blocks = max(1, ceil_div(count, rows)) if is_static(count) else 1

    def in_blocks(x: jax.Array, fill: int) -> jax.Array:
        widths = [(0, -count % blocks), *[(0, 0)] * (x.ndim - 1)]
        return split_microbatches(jnp.pad(x, widths, constant_values=fill), blocks)

    wide = upcast(x[..., :0]).dtype
    xs = in_blocks(jnp.where(labels[..., None] < 0, 0, x).reshape(count, width), 0)
    arguments = xs, kernel.astype(wide), bias.astype(wide), in_blocks(labels.reshape(count), -1)
    if reduction == "none":
        losses = (_by_rows if blocks == 1 else _losses)(*arguments)
        return merge_microbatches(losses)[:count].reshape(labels.shape)
    total = _by_rows(*arguments).sum() if blocks == 1 else _total(*arguments)
    return total if reduction == "sum" else total / jnp.maximum((labels >= 0).sum(), 1)


def _by_rows(xs: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
    def of_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, labels = block
        logits = jnp.dot(x, kernel.astype(x.dtype), preferred_element_type=kernel.dtype)
        return _cross_entropy(logits + bias[None], labels)

    return lax.map(of_block, (xs, labels))


@jax.custom_jvp
def _losses(xs: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
    return _by_rows(xs, kernel, bias, labels)


@_losses.defjvp
def _losses_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    def forward(known: Any, given: Any) -> list[jax.Array]:
        return [jvp_wrt(_by_rows, known, (True, True, True, False), given)[1]]

    def backward(known: Any, cotangents: Any) -> list[jax.Array]:
        by_xs, *sums = _with_gradients(known, cotangents[0])[1]
        return [by_xs.astype(known[0].dtype), *sums]

    return _losses(*primals), linear_map(forward, backward, primals, tangents[:3])[0]


@jax.custom_jvp
def _total(xs: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
    return _by_rows(xs, kernel, bias, labels).sum()


@_total.defjvp
def _total_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    """A scalar's gradient is known, up to a factor, while each block's logits are at hand."""
    losses, gradients = _with_gradients(primals, None)
    pairs = zip(gradients, tangents[:3], strict=True)
    return losses.sum(), sum((slope * upcast(tangent)).sum() for slope, tangent in pairs)


def _with_gradients(operands: Any, weights: jax.Array | None) -> tuple[jax.Array, list[jax.Array]]:
    """The losses, and the gradients of their weighted sum."""
    xs, kernel, bias, labels = operands
    forward, backward = kernel.astype(xs.dtype), materialize(kernel.T.astype(xs.dtype))
    product = partial(jnp.dot, preferred_element_type=kernel.dtype)

    def add_block(sums: Any, block: Any) -> tuple[Any, Any]:
        x, labels, weights = block
        # Fused with the softmax, the product would run on a few rows at a time.
        losses, slopes, scale = _with_slopes(materialize(product(x, forward)) + bias[None], labels)
        if weights is not None:
            scale = jnp.where(labels < 0, 0, weights)[:, None] * scale
        by_bias = scale[:, 0] @ slopes
        if x.dtype != slopes.dtype:  # narrowing takes a pass anyway, and might overflow unscaled
            slopes, scale = (slopes * scale).astype(x.dtype), jnp.ones((), x.dtype)
        by_x, by_kernel = product(slopes, backward) * scale, product((x * scale).T, slopes)
        return (sums[0] + by_kernel, sums[1] + by_bias), (by_x, losses)

    zeros = jnp.zeros_like(kernel), jnp.zeros_like(bias)
    sums, (by_xs, losses) = lax.scan(add_block, zeros, (xs, labels, weights))
    return losses, [by_xs, *sums]


@jax.custom_jvp
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _with_slopes(logits, labels)[0]


@_cross_entropy.defjvp
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    losses, slopes, scale = _with_slopes(*primals)
    return losses, (slopes * tangents[0]).sum(-1) * scale[:, 0]


def _with_slopes(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's loss, and its gradient by the logits as two factors, which saves a pass."""
    real, labels = labels[:, None] >= 0, jnp.maximum(labels, 0)
    highest = lax.stop_gradient(logits.max(-1, keepdims=True))
    chosen = jnp.take_along_axis(logits, labels[:, None], -1, mode="fill") - highest
    weights = materialize(jnp.exp(logits - highest))
    total = weights.sum(-1, keepdims=True)
    slopes = jax.vmap(lambda row, label, total: row.at[label].add(-total[0]))(
        weights, labels, total
    )
    return jnp.where(real, jnp.log(total) - chosen, 0)[:, 0], slopes, real / total
