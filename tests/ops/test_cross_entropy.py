"""``linear_cross_entropy``, against Optax's loss."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

from flax_xla_ops import ops
from tests.helpers import assert_close, mesh_of, normal, temporary_bytes, traffic, with_gradients


@pytest.mark.slow(except_for=["shape0-float32-none"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 201), "float32"), ((), "float32"), ((5,), "bfloat16")]
)
def test_cross_entropy_matches_optax(reduction, shape, dtype):
    labels = np.random.default_rng(0).integers(-1000, 5000, shape)

    def stock(x, kernel, bias):
        logits = jnp.dot(x, kernel.astype(dtype), preferred_element_type="float32") + bias
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels) * (labels >= 0)
        count = (labels >= 0).sum()
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]

    def ours(x, kernel, bias):
        return ops.linear_cross_entropy(x, kernel, labels, bias, reduction=reduction)

    arrays = normal(*shape, 6, dtype=dtype), normal(6, 5000), normal(5000) + 50
    got, want = (jax.jit(with_gradients(f))(*arrays) for f in (ours, stock))
    assert_close(got, want, 1e-5 if dtype == "float32" else 2**-6)


def test_padding_is_ignored_and_a_label_out_of_range_gives_nan():
    x, kernel = jnp.array([[1.0], [jnp.nan]]), jnp.ones((1, 3))
    mean = partial(ops.linear_cross_entropy, x, reduction="mean")
    loss, gradient = jax.value_and_grad(mean)(kernel, jnp.array([0, -100]))
    assert_close((loss, gradient), (jnp.log(3.0), jnp.array([[-2, 1, 1]]) / 3))
    assert mean(kernel, jnp.array([-1, -1])) == 0
    assert jnp.isnan(mean(kernel, jnp.array([3, -1])))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_never_holds_all_logits(reduction):
    loss = partial(ops.linear_cross_entropy, labels=np.zeros(8192, int), reduction=reduction)
    assert temporary_bytes(loss, (8192, 8), (8, 8192)) < 4 * 8192**2 / 4


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_nothing_is_gathered_on_a_mesh(kind):
    loss = partial(ops.linear_cross_entropy, reduction="mean")
    with mesh_of(kind, d=2, e=2):
        x, labels = jax.device_put((normal(4, 256, 4), np.zeros((4, 256), int)), P("d"))
        kernel = jax.device_put(normal(4, 4096), P())
        assert traffic(jax.grad(loss, (0, 1)), x, kernel, labels).keys() == {"all-reduce"}


X = jnp.ones((2, 3, 4, 5))
MISTAKES = {
    "have shapes": lambda: ops.linear_cross_entropy(X, X[0, 0], X[..., 0].astype(int)),
    "Pass floats and integers": lambda: ops.linear_cross_entropy(X, X[0, 0].T, X[..., 0]),
    "reduction is 'max'": lambda: ops.linear_cross_entropy(X, X, X, reduction="max"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
