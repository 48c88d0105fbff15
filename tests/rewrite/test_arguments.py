"""Which arguments ``accelerate`` traces, and transform changes to them reach the caller."""

import collections
import dataclasses
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

from flax_xla_ops import accelerate
from tests.helpers import assert_close, normal
from tests.rewrite.helpers import (
    W,
    X,
    conv,
)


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


def test_a_step_field_without_arrays_stays_static():
    stride = collections.namedtuple("Stride", "step")(2)
    assert len(accelerate(lambda x, stride: x[:: stride.step])(X, stride)) == 2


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


@pytest.mark.slow(except_for=["around jit"])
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
@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["plain", "jit"])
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
