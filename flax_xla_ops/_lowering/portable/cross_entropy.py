"""The cross-entropy of a linear layer, a block of rows at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.microbatches import merge_microbatches, split_microbatches
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import jvp_wrt
from flax_xla_ops._core.shapes import ceil_div, is_static
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._lowering.portable.fusion import materialize

_MIN_ROWS, _MIN_LOGITS = 256, 1 << 20


def blockwise_cross_entropy(
    reduction: str, x: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array
) -> jax.Array:
    """Computes ``ops.linear_cross_entropy`` on checked operands."""
    count, (width, classes) = labels.size, kernel.shape
    # With fewer rows than `width`, accumulating the kernel's gradient costs more than the logits.
    rows = max(_MIN_ROWS, width, _MIN_LOGITS // classes)
    blocks = max(1, ceil_div(count, rows)) if is_static(count) else 1

    def split_blocks(x: jax.Array, fill: int) -> jax.Array:
        widths = [(0, -count % blocks), *[(0, 0)] * (x.ndim - 1)]
        return split_microbatches(jnp.pad(x, widths, constant_values=fill), blocks)

    dtype = upcast(x[..., :0]).dtype
    xs = split_blocks(jnp.where(labels[..., None] < 0, 0, x).reshape(count, width), 0)
    arguments = (
        xs,
        kernel.astype(dtype),
        bias.astype(dtype),
        split_blocks(labels.reshape(count), -1),
    )
    if reduction == "none":
        losses = (_compute_losses if blocks == 1 else _row_losses)(*arguments)
        return merge_microbatches(losses)[:count].reshape(labels.shape)
    total = _compute_losses(*arguments).sum() if blocks == 1 else _total_loss(*arguments)
    return total if reduction == "sum" else total / jnp.maximum((labels >= 0).sum(), 1)


def _compute_losses(
    xs: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array
) -> jax.Array:
    def compute_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, labels = block
        logits = jnp.dot(x, kernel.astype(x.dtype), preferred_element_type=kernel.dtype)
        return _cross_entropy(logits + bias[None], labels)

    return lax.map(compute_block, (xs, labels))


@jax.custom_jvp
def _row_losses(xs: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
    return _compute_losses(xs, kernel, bias, labels)


@_row_losses.defjvp
def _row_losses_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    def forward(residuals: PyTree, tangents: PyTree) -> list[jax.Array]:
        return [jvp_wrt(_compute_losses, residuals, (True, True, True, False), tangents)[1]]

    def backward(residuals: PyTree, cotangents: PyTree) -> list[jax.Array]:
        dxs, *sums = _losses_and_grads(residuals, cotangents[0])[1]
        return [dxs.astype(residuals[0].dtype), *sums]

    return _row_losses(*primals), linear_map(forward, backward, primals, tangents[:3])[0]


@jax.custom_jvp
def _total_loss(xs: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
    return _compute_losses(xs, kernel, bias, labels).sum()


@_total_loss.defjvp
def _total_loss_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, PyTree]:
    """Computes a scalar loss's gradients in the forward pass, while the logits are at hand."""
    losses, gradients = _losses_and_grads(primals, None)
    pairs = zip(gradients, tangents[:3], strict=True)
    return losses.sum(), sum((grad * upcast(tangent)).sum() for grad, tangent in pairs)


def _losses_and_grads(
    operands: PyTree, weights: jax.Array | None
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the losses, and the gradients of their weighted sum."""
    xs, kernel, bias, labels = operands
    forward, backward = kernel.astype(xs.dtype), materialize(kernel.T.astype(xs.dtype))
    matmul = partial(jnp.dot, preferred_element_type=kernel.dtype)

    def add_block(sums: PyTree, block: PyTree) -> tuple[PyTree, PyTree]:
        x, labels, weights = block
        # Fused with the softmax, the matmul would run on a few rows at a time.
        losses, dlogits, scale = _loss_and_dlogits(
            materialize(matmul(x, forward)) + bias[None], labels
        )
        if weights is not None:
            scale = jnp.where(labels < 0, 0, weights)[:, None] * scale
        dbias = scale[:, 0] @ dlogits
        if x.dtype != dlogits.dtype:  # the cast takes a pass anyway, and might overflow unscaled
            dlogits, scale = (dlogits * scale).astype(x.dtype), jnp.ones((), x.dtype)
        dx, dkernel = matmul(dlogits, backward) * scale, matmul((x * scale).T, dlogits)
        return (sums[0] + dkernel, sums[1] + dbias), (dx, losses)

    zeros = jnp.zeros_like(kernel), jnp.zeros_like(bias)
    sums, (dxs, losses) = lax.scan(add_block, zeros, (xs, labels, weights))
    return losses, [dxs, *sums]


@jax.custom_jvp
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _loss_and_dlogits(logits, labels)[0]


@_cross_entropy.defjvp
def _cross_entropy_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    losses, dlogits, scale = _loss_and_dlogits(*primals)
    return losses, (dlogits * tangents[0]).sum(-1) * scale[:, 0]


def _loss_and_dlogits(
    logits: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each row's loss, and the logits' gradient as two factors, which saves a pass."""
    real, labels = labels[:, None] >= 0, jnp.maximum(labels, 0)
    row_max = lax.stop_gradient(logits.max(-1, keepdims=True))
    label_logits = jnp.take_along_axis(logits, labels[:, None], -1, mode="fill") - row_max
    weights = materialize(jnp.exp(logits - row_max))
    total = weights.sum(-1, keepdims=True)
    dlogits = jax.vmap(lambda row, label, total: row.at[label].add(-total[0]))(
        weights, labels, total
    )
    return jnp.where(real, jnp.log(total) - label_logits, 0)[:, 0], dlogits, real / total
