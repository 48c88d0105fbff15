"""``accelerate``, against the function that it was given."""

import collections
import dataclasses
import inspect
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax import lax
from jax.experimental import pallas
from jax.extend.core import subjaxprs

from flax_xla_ops import accelerate, ops
from tests.helpers import assert_close, mesh_of, normal, with_gradients
from tests.meshes import each_kind

STOCK = {"conv_general_dilated", "sort", "top_k", "select_and_scatter_add"}
STOCK |= {"select_and_gather_add", *(f"reduce_window_{op}" for op in ("max", "min", "sum"))}
X, W = normal(4, 6, 4), normal(3, 1, 4)


def conv(x, w):
    groups = x.shape[-1] // w.shape[1]
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), groups)


def primitives(jaxpr):
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*map(primitives, subjaxprs(jaxpr)))


def assert_swapped(fast, stock, *args):
    """``fast`` holds none of the stock primitives that ``stock`` does, and gives its results."""
    ours, theirs = (jax.jit(f).trace(*args) for f in (fast, stock))
    assert primitives(theirs.jaxpr.jaxpr) & STOCK
    assert not primitives(ours.jaxpr.jaxpr) & STOCK
    got, want = (traced.lower().compile()(*args) for traced in (ours, theirs))
    assert_close(got, want)
    return got, want


def assert_swapped_with_gradients(f, *args):
    """Differentiated both before and after it is accelerated."""

    def both(*args):
        return accelerate(with_gradients(f))(*args), with_gradients(accelerate(f))(*args)

    return assert_swapped(both, lambda *args: (with_gradients(f)(*args),) * 2, *args)


def window(start, reducer, *geometry):
    return lambda x: lax.reduce_window(x, start, reducer, *geometry)


OPS = {
    "max": lambda x: nnx.max_pool(x.round() + x - lax.stop_gradient(x), (3,), (2,), "SAME"),
    "min, channels first": window(np.inf, lax.min, (1, 1, 2), (1, 1, 1), "VALID"),
    "average": lambda x: nnx.avg_pool(x, (3,), (2,), "SAME"),
    "global average": lambda x: nnx.avg_pool(x, (6,)),
    "dilated sum": window(0.0, lax.add, (2, 2, 1), (1, 3, 1), "SAME", None, (2, 1, 1)),
    "sort": lambda x: jnp.sort(x, 1),
    "top_k": lambda x: lax.top_k(x, 2)[0],
}


@pytest.mark.parametrize("name", OPS)
def test_ops_and_their_gradients(name):
    assert_swapped_with_gradients(OPS[name], X)


def test_forward_mode_and_vmap():
    def f(x):
        return nnx.max_pool(conv(x, W), (2,))

    def transformed(f, x):
        return jax.vmap(lambda x: jax.jvp(f, (x,), (x * x,)))(x[:, None])

    def both(x):
        return accelerate(transformed)(f, x), transformed(accelerate(f), x)

    assert_swapped(both, lambda x: (transformed(f, x),) * 2, X)


def test_an_average_pools_gradient_reads_no_holes():
    gradient = accelerate(jax.grad(lambda x: nnx.avg_pool(x, (2,), (2,)).sum()))
    assert "pool_spread" in primitives(jax.make_jaxpr(gradient)(X).jaxpr)


def test_padding_by_another_value_stays():
    def f(x):
        return nnx.avg_pool(lax.pad(x, 1.0, [(0, 0, 0), (1, 1, 1), (0, 0, 0)]), (2,))

    assert_swapped(accelerate(f), f, X)


def test_narrow_sums_do_not_saturate():
    assert accelerate(nnx.avg_pool)(jnp.ones((1, 32, 32, 1), "bfloat16"), (32, 32)).item() == 1


@jax.custom_jvp
def with_jvp(x, w):
    return conv(x, w)


with_jvp.defjvp(lambda primals, tangents: (conv(*primals), 2 * conv(tangents[0], primals[1])))


@jax.custom_vjp
def with_vjp(x, w):
    return conv(x, w)


with_vjp.defvjp(lambda x, w: (conv(x, w), w), lambda w, g: (3 * conv(g, w), None))


def looped(loop, x, w):
    return loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, conv(c[1], w)), (0, x))[1]


NESTS = {
    "jit": jax.jit(conv),
    "scan": lambda x, w: lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() > 100, lambda x, _: x, conv, x, w),
    "checkpoint": jax.checkpoint(conv),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}


@pytest.mark.parametrize("name", NESTS)
def test_nested_functions(name):
    assert_swapped_with_gradients(NESTS[name], X, W)


def test_other_custom_rules():
    mapped = jax.custom_batching.custom_vmap(partial(conv, w=W))
    mapped.def_vmap(lambda _size, _flags, x: (2 * conv(x[0], W)[None], True))
    recomputed = jax.custom_vjp(conv)
    recomputed.defvjp(with_vjp.fwd, with_vjp.bwd, optimize_remat=True)

    def linear(x):
        return jax.custom_derivatives.linear_call(*[lambda w, x: conv(x, w)] * 2, W, x)

    def uses(wrap, x):
        gradients = (with_gradients(wrap(f))(x) for f in (linear, lambda x: recomputed(x, W)))
        return jax.vmap(wrap(mapped))(x[None]), *gradients

    assert_swapped(partial(uses, accelerate), partial(uses, lambda f: f), X)


def test_a_rewritten_rule_leaks_no_tracer():
    with jax.checking_leaks():
        jax.eval_shape(with_gradients(accelerate(with_vjp)), X, W)


def test_while_loops():
    f = partial(looped, lax.while_loop)
    assert_swapped(accelerate(f), f, X, W)
    gradient = accelerate(jax.grad(lambda x, w: looped(ops.while_loop, x, w).sum()))
    assert_close(gradient(X, W), jax.jit(jax.grad(lambda x: conv(conv(x, W), W).sum()))(X))
    assert gradient.report(X, W).swapped


@each_kind
@pytest.mark.parametrize("manual", [False, True])
def test_meshes(kind, manual):
    def f(x, w):
        return nnx.avg_pool(nnx.max_pool(conv(x, w), (2,)), (2,), (2,))

    w = normal(3, 4, 2)
    with mesh_of(kind, d=2):
        if manual:
            f = jax.shard_map(f, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
        args = jax.device_put((X, w), (jax.P("d"), jax.P()))
        got, want = assert_swapped_with_gradients(f, *args)
        assert got[0][0].sharding.is_equivalent_to(want[0][0].sharding, 3)
        assert "pool_spread" in str(jax.make_jaxpr(accelerate(with_gradients(f)))(*args))
        assert len(accelerate(f).report(*args).swapped) == 3


def test_pooling_gradient_along_a_sharded_axis():
    gradient = jax.grad(lambda x: nnx.max_pool(x, (3,), (1,), "SAME").sum())
    with mesh_of():
        x = jax.device_put(np.arange(8.0).reshape(1, 8, 1), jax.P(None, "d"))
        assert np.ravel(accelerate(gradient)(x)).tolist() == [0, 1, 1, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("name", ["plain", "jit", "scan", "custom_vjp"])
def test_nan_stays_in_its_member_of_a_vmap(name):
    x, w = normal(2, 1, 6, 4), normal(2, 3, 4, 4)
    x[0] = w[0] = np.nan
    f = jax.vmap(NESTS.get(name, conv))
    y, (by_x, _) = accelerate(with_gradients(f))(x, w)
    assert np.isfinite(y[1]).all()
    assert np.isfinite(by_x[1]).all()


@dataclasses.dataclass
class Options:
    scales: list
    then: object = abs


def test_traces_again_only_for_a_new_call():
    traces = []

    @accelerate
    def f(x, factor, *, options):
        traces.append(factor)
        return {"y": options.then(x) * factor * options.scales[0], "type": type(factor)}

    x, options = np.ones(2, "int32"), Options([2])
    assert f(x, 1, options=options)["y"].tolist() == [2, 2]
    assert f(2 * x, 1, options=Options([2]))["y"].tolist() == [4, 4]
    assert len(traces) == 1
    assert f(x, 1.0, options=options)["type"] is float
    options.scales[0] = 5
    assert f(x, 1, options=options)["y"].tolist() == [5, 5]
    assert f(x[:1], 1, options=Options([2]))["y"].tolist() == [2]
    with jax.default_matmul_precision("highest"):
        f(x, 1, options=options)
    assert len(traces) == 5


def test_numpy_arrays_in_an_unhashable_object_stay_static():
    options, head = Options(np.array([1])), accelerate(lambda x, options: x[: options.scales[0]])
    assert len(head(X, options)) == 1
    options.scales[0] = 3
    assert len(head(X, options)) == 3


def test_a_step_that_is_no_state_stays_static():
    stride = collections.namedtuple("Stride", "step")(2)
    assert len(accelerate(lambda x, stride: x[:: stride.step])(X, stride)) == 2


def test_methods_and_metadata():
    class Scaler:
        def __init__(self):
            self.total = jnp.zeros(())

        @accelerate
        def add(self, x, times=1):
            """Adds."""
            self.total += times * x
            return self

    scaler = Scaler()
    assert scaler.add(np.ones(())).add(x=np.ones(()), times=3) is scaler
    assert scaler.total == 4
    assert (scaler.add.__name__, scaler.add.__doc__) == ("add", "Adds.")
    assert list(inspect.signature(scaler.add).parameters) == ["x", "times"]
    assert scaler.add.report(1.0).swapped == []
    with pytest.raises(TypeError, match="Pass the function itself"):
        accelerate(X)


def test_a_jitted_function_keeps_its_options():
    traces = []

    def f(x, axis, scale):
        traces.append(axis)
        return jnp.sort(x, axis) * scale

    with mesh_of(d=2):
        rows = jax.NamedSharding(jax.sharding.get_mesh(), jax.P("d"))
    options = {"static_argnums": 1, "donate_argnums": 0, "out_shardings": rows}
    fast = accelerate(jax.jit(f, **options))
    for scale in 2.0, 3.0:
        x = jax.device_put(X, rows)
        assert_close(fast(x, 1, scale), np.sort(X, 1) * scale)
        assert x.is_deleted()
    assert traces == [1]
    assert accelerate(jax.jit(OPS["average"], in_shardings=rows))(X).sharding == rows


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_follows_the_mesh_to_other_devices(wrap):
    fast = accelerate(wrap(lambda x: nnx.max_pool(x, (2,))))
    for devices in jax.devices()[:2], jax.devices()[2:4]:
        with jax.set_mesh(jax.sharding.Mesh(devices, "d")):
            assert fast(X).devices() == set(devices)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_closes_over_tracers(wrap):
    def loss(accelerate, w):
        return accelerate(wrap(lambda x: conv(x, w)))(X).sum()

    assert_swapped(*(jax.grad(partial(loss, how)) for how in (accelerate, lambda f: f)), W)


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(4, 4, 3, use_bias=False, kernel_init=self.fixed, rngs=rngs)
        self.second = nnx.Conv(4, 4, 3, kernel_init=self.fixed, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    @staticmethod
    def fixed(_, shape, dtype):
        return jnp.asarray(normal(*shape), dtype)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


def state_of(*objects):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return [np.asarray(plain(x)) for x in jax.tree.leaves(nnx.state(objects))]


def train(step):
    model = Network()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, X) for _ in range(2)]
    assert model.first.kernel is model.second.kernel
    return losses, state_of(model, optimizer)


def training_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.tanh(model(x)).mean())(model)
    optimizer.update(model, grads)
    return loss


@pytest.fixture(scope="module")
def trained():
    return train(nnx.jit(training_step))


@pytest.mark.parametrize(
    "wrap",
    [
        accelerate,
        lambda f: accelerate(nnx.jit(f, donate_argnums=(0, 1))),
        lambda f: nnx.jit(accelerate(f)),
    ],
    ids=["plain", "around jit", "inside jit"],
)
def test_nnx_training(wrap, trained):
    traces = []
    assert_close(train(wrap(lambda *args: traces.append(1) or training_step(*args))), trained)
    assert len(traces) == 1


def test_a_module_as_the_function():
    ours, theirs = Network(), Network()
    fast, stock = accelerate(ours), partial(nnx.jit(Network.__call__), theirs)
    fast.report(X)
    assert_close([fast(X), fast(X)], [stock(X), stock(X)])
    ours.eval()
    theirs.eval()
    assert_close((fast(X), state_of(ours)), (stock(X), state_of(theirs)))


@pytest.mark.parametrize("pytree", [True, False])
@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_changes_to_a_modules_structure(pytree, wrap):
    class Module(nnx.Module, pytree=pytree):
        def __init__(self):
            self.count, self.mode = nnx.Variable(0), "new"
            self.child = nnx.Module()
            self.child.parent = self

    @accelerate
    @wrap
    def f(module, x):
        module.child.parent.count.set_value(module.count.get_value() + 1)
        module.mode, module.last = "used", nnx.Intermediate(x + 1)

    module = Module()
    for x in np.arange(3.0)[:, None]:
        f(module, x)
    assert (module.count[...], module.mode, module.last[0]) == (3, "used", 3)
    assert module.child.parent is module


def test_changes_reach_the_caller_or_raise():
    log, holder = [], SimpleNamespace(rngs=nnx.Rngs(0))
    accelerate(lambda log, holder: log.append(holder.rngs.normal(())))(log, holder)
    assert (log, holder.rngs.default.count[...]) == ([nnx.Rngs(0).normal(())], 1)

    seen, variable = {1}, nnx.Param(jnp.ones(()))
    with pytest.raises(ValueError, match="changed a set in place"):
        accelerate(lambda seen: seen.add(2))(seen)
    with pytest.raises(ValueError, match="the metadata of a Param"):
        accelerate(lambda v: v.set_metadata(tag="a"))(variable)
    with pytest.raises(Exception, match="different trace level"):
        accelerate(lambda: variable.set_value(jnp.zeros(())))()
    assert (seen, variable[...]) == ({1}, 1)


def test_linen_training():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(False)(conv(x, self.param("kernel", lambda _: W)))
            return linen.Dropout(0.5, deterministic=False)(linen.max_pool(x, (2,)))

    def step(state, statistics, x):
        def loss(params):
            rngs = {"dropout": jax.random.fold_in(jax.random.key(0), state.step)}
            variables = {"params": params, **statistics}
            y, changed = state.apply_fn(variables, x, rngs=rngs, mutable="batch_stats")
            return jnp.tanh(y).mean(), changed

        traces.append(1)
        grads, changed = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), changed

    traces, variables = [], jax.jit(Model().init)(jax.random.key(0), X)
    state = TrainState.create(apply_fn=Model().apply, params=variables["params"], tx=optax.sgd(0.1))
    start = state, {"batch_stats": variables["batch_stats"]}
    got, want = (f(*f(*start, X), X) for f in (accelerate(step), jax.jit(step)))
    assert_close(got, want)
    assert len(traces) == 2


def test_report():
    def kernel(x, y):
        y[...] = jnp.sort(x[...])

    def f(x, w):
        jax.debug.callback(lambda: pytest.fail("it ran"))
        for _ in range(2):
            x = conv(x, w)
        x = jnp.sort(x)
        x = jnp.sort(x)
        x = lax.reduce_window(x, 1.0, lax.mul, (1, 1, 1), (1, 1, 1), "VALID")
        x = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
        return jax.pure_callback(np.sort, x, x)

    def line(function, offset):
        return f"{__file__}:{function.__code__.co_firstlineno + offset}"

    report = accelerate(f).report(jax.ShapeDtypeStruct(X.shape, X.dtype), w=W)
    assert [(e.op, e.shapes, e.count, e.source, e.algorithm) for e in report.swapped] == [
        ("conv_general_dilated", (X.shape, W.shape), 2, line(conv, 2), "shifted products"),
        ("sort", (X.shape,), 1, line(f, 4), None),
        ("sort", (X.shape,), 1, line(f, 5), None),
    ]
    assert [e.op for e in report.left] == ["reduce_window", "sort", "pure_callback"]
    assert "inside pallas_call" in report.left[1].reason
    assert "conv_general_dilated      2  4x6x4 3x1x4  test_accelerate.py" in str(report)


def test_exports_with_a_symbolic_batch():
    f = with_gradients(lambda x: nnx.avg_pool(nnx.max_pool(conv(x, W), (2,)), (2,), (2,)).sum())
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 4"), X.dtype)
    assert not accelerate(f).report(kind).left
    assert_close(jax.export.export(jax.jit(accelerate(f)))(kind).call(X), jax.jit(f)(X))
