"""``explain``, against the programs that are really lowered."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

from flax_xla_ops import accelerate, nnx, ops
from flax_xla_ops._core.primitives.rules import make_primitive
from flax_xla_ops._lowering import dispatch
from flax_xla_ops._lowering.decisions import record_decisions
from flax_xla_ops._lowering.kernels import call
from flax_xla_ops._lowering.kernels.sums import sum_with_kernel
from tests.helpers import assert_close, mesh_of, normal
from tests.ops.conv.cases import describe, layer

(X, W), GEOMETRY = layer((4, 8, 8, 8), (3, 3), 8, groups=8)


def conv(x, w):
    return ops.conv_general_dilated(x, w, *GEOMETRY)


def stock_conv(x, w):
    return lax.conv_general_dilated(x, w, *GEOMETRY)


def explain_one(f, *args):
    """Returns the only row, after checking its path against the real program."""
    (row,) = ops.explain(f, *args).ops
    assert ("@flax_xla_ops_" in jax.jit(f).lower(*args).as_text()) == (row.path == "kernel")
    return row


NESTED = {
    "plain": conv,
    "jit": jax.jit(conv),
    "scan": lambda x, w: lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, conv, lambda x, _: x, x, w),
    "checkpoint": jax.checkpoint(conv),
    "accelerate": accelerate(stock_conv),
    "twice": lambda x, w: conv(conv(x, w), w),
}


@pytest.mark.parametrize("f", NESTED.values(), ids=NESTED)
def test_it_finds_an_op_at_any_depth_however_often_it_was_lowered(f):
    for _ in range(2):
        row = explain_one(f, describe(X), describe(W))
        assert (row.op, row.path) == ("conv_general_dilated", "kernel")
        assert (row.shapes, row.result_shapes) == ((X.shape, W.shape), (X.shape,))
        assert (row.algorithm, row.fused) == ("shifted products", ())


def test_it_names_what_is_fused():
    row = explain_one(lambda x, w: conv(jax.nn.relu(2 * x + 1), w), X, W)
    assert row.fused == ("multiply", "add", "maximum")
    assert explain_one(lambda x, w: conv(jnp.sin(2 * x), w), X, W).fused == ()


def test_a_gradient_has_a_row_for_each_convolution():
    gradient = jax.grad(lambda x, w: jnp.sin(conv(x, w)).sum(), (0, 1))
    results = [row.result_shapes[0] for row in ops.explain(gradient, X, W).ops]
    assert sorted(results) == [W.shape, X.shape, X.shape]


def test_a_step_that_only_updates_its_model_is_explained_and_not_run():
    model = nnx.Conv(8, 8, (3, 3), use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    before = np.array(model.kernel[...])

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    assert len(ops.explain(step, model, optimizer, x=X).ops) == 2
    np.testing.assert_array_equal(model.kernel[...], before)


def test_it_compiles_no_kernel_and_leaves_the_function_runnable(monkeypatch):
    f = jax.jit(lambda x, w: conv(x / 3, w))
    with monkeypatch.context() as patch:
        patch.setattr(call, "_compile", lambda *_: pytest.fail("it compiled a kernel"))
        ops.explain(f, X, W)
    assert_close(f(X, W), stock_conv(X / 3, W))


def test_work_that_is_done_while_tracing_still_runs():
    def f(x):
        with jax.ensure_compile_time_eval():
            return x + float(conv(X[:3], W).sum())

    assert str(ops.explain(f, X)) == "No op here has a choice of implementations."


@pytest.mark.parametrize(
    ("kind", "spec", "path"),
    [
        ("auto", P("d"), "portable"),
        ("explicit", P("d"), "kernel"),
        ("explicit", P(None, "d"), "portable"),
    ],
    ids=str,
)
def test_it_follows_the_mesh(kind, spec, path):
    with mesh_of(kind):
        row = explain_one(conv, jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=spec), W)
    assert row.path == path
    assert ("Auto axes" in row.reason) == (path == "portable")


def test_it_sees_one_shard_inside_shard_map():
    with mesh_of():
        row = explain_one(jax.shard_map(conv, in_specs=(P("d"), P()), out_specs=P("d")), X, W)
    assert (row.path, row.shapes[0]) == ("kernel", (1, 8, 8, 8))


@pytest.mark.parametrize(
    ("dtype", "path", "algorithm"),
    [("int32", "portable", "shifted products"), ("bool", "stock", "lax, unchanged")],
)
def test_it_names_a_dtype_that_no_kernel_takes(dtype, path, algorithm):
    row = explain_one(conv, X.astype(dtype), W.astype(dtype))
    assert (row.path, row.algorithm) == (path, algorithm)
    assert row.reason.startswith(f"no kernel takes {dtype};")


@pytest.mark.parametrize(
    ("check", "reason"), [("get_target", "this CPU"), ("is_layout_known", "jaxlib")]
)
def test_it_names_an_unsupported_machine(monkeypatch, check, reason):
    monkeypatch.setattr(dispatch, check, lambda: None)
    row = explain_one(lambda x, w: conv(x, w), X, W)
    assert row.path == "portable"
    assert reason in row.reason


@pytest.mark.parametrize(
    ("platform", "path", "reason"),
    [("cuda", "stock", "only the CPU"), ("cpu", "portable", "exported")],
)
def test_other_platforms_and_exports_are_recorded(platform, path, reason):
    with record_decisions() as decisions:
        jax.export.export(jax.jit(lambda x, w: conv(x, w)), platforms=[platform])(X, W)
    assert [decision.path for decision in decisions] == [path]
    assert reason in decisions[0].describe_reason()


def test_a_kernel_with_no_planner_goes_by_its_name():
    total = make_primitive("total", lambda x: x.update(shape=(1, x.shape[1])))

    def kernel(x, target):
        sums = sum_with_kernel(x, dims=(0,), target=target)
        return sums and sums[0]

    dispatch.register_lowering(total, lambda x, **_: x.sum(0, keepdims=True), kernel=kernel)
    row = explain_one(lambda x: total.bind(x * x), normal(1024, 16))
    assert (row.op, row.algorithm, row.fused) == ("total", "channel_sums", ("multiply",))
    assert explain_one(total.bind, normal(2, 16)).reason.startswith("no kernel takes float32 with")


def test_it_prints_a_table():
    header, line = str(ops.explain(lambda x, w: conv(-x, w), X, W)).splitlines()
    assert header.split() == ["op", "shapes", "path", "algorithm", "fused", "reason"]
    assert "4x8x8x8 3x3x1x8 -> 4x8x8x8  kernel  shifted products  negate" in line


def test_it_refuses_a_result_in_place_of_a_function():
    with pytest.raises(TypeError, match="Pass the function itself"):
        ops.explain(3.0, X)
