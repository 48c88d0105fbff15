"""Elementwise work that a kernel takes in gives what XLA gives, and is not stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flax_xla_ops import nnx, ops
from flax_xla_ops._lowering.codegen.target import override_target
from tests.helpers import assert_close, compiled, normal
from tests.ops.conv.cases import NHWC

SHAPE = (2, 6, 6, 6)

STEPS = {
    "bias": lambda x, y: x + y[0, 0, 0],
    "gate": lambda x, y: x * y[:, :1, :1],
    "residual": lambda x, y: y - x,
    "divide": lambda x, y: x / (abs(y) + 1),
    "relu": lambda x, y: jax.nn.relu(x),
    "relu6": lambda x, y: jax.nn.relu6(4 * x),
    "leaky": lambda x, y: jax.nn.leaky_relu(x),
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "logic": lambda x, y: jnp.where(~(y > 0) & (y != -1) | (y == 2), x, -x),
    "round": lambda x, y: x + y.astype("bfloat16").astype("float32"),
    "tanh": lambda x, y: jnp.tanh(x),
    "transpose": lambda x, y: x.transpose(0, 3, 1, 2),
    "reverse": lambda x, y: x[:, ::-1, :, ::-1],
    "reshape": lambda x, y: x.reshape(2, 4, 9, 6).swapaxes(1, 2).reshape(SHAPE),
    "slice": lambda x, y: jnp.concatenate([x, y], 2)[:, :, 1::2],
    "broadcast": lambda x, y: jnp.broadcast_to(x[:, 2:3], SHAPE),
    "jit": jax.jit(lambda x, y: x * y + y.mean((0, 1, 2))),
    "constant": lambda x, y: jnp.full(SHAPE, 0.5),
}


def convolve(x, w):
    return ops.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)


@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=6), st.booleans())
def test_any_chain_gives_what_its_stored_result_gives(names, has_nan):
    x, y, w = normal(*SHAPE), normal(*SHAPE, seed=1).round(1), normal(2, 2, 6, 9)
    x[0, 1, 2, 3] = y[1, 2, 3, 4] = np.nan if has_nan else 0

    def prepare(x, y):
        for name in names:
            x = STEPS[name](x, y)
        return x

    fused = jax.jit(lambda x, y, w: convolve(prepare(x, y), w))(x, y, w)
    assert_close(fused, convolve(jax.jit(prepare)(x, y), w))


@pytest.mark.parametrize("training", [True, False])
def test_a_norm_and_activation_between_convolutions_are_never_stored(training):
    rngs, x = nnx.Rngs(0), jax.ShapeDtypeStruct((64, 32, 32, 16), "float32")
    first, last = (nnx.Conv(16, 16, (1, 1), rngs=rngs) for _ in range(2))
    norm = nnx.BatchNorm(16, use_running_average=not training, rngs=rngs)
    graph, state = nnx.split(nnx.Sequential(first, norm, nnx.relu, last))
    with override_target(cores=2):
        step = compiled(lambda state, x: nnx.merge(graph, state, copy=True)(x), state, x)
    assert step.memory_analysis().temp_size_in_bytes < 1.5 * x.size * 4
