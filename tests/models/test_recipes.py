"""Every model in ``MODELS`` trains alike on every mesh, and on stock layers."""

from functools import cache

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flax_xla_ops import nnx
from flax_xla_ops.models import MODELS
from tests.helpers import assert_close
from tests.models.helpers import (
    build,
    build_abstract,
    build_from_state,
    initial_state,
    make_batch,
    use_mesh,
)

STEPS = 20


def compute_loss(model, inputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels).mean()


def train(model, inputs, labels):
    """Returns the losses and the final statistics. Adam would hide a wrongly scaled gradient."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.sgd(0.02, momentum=0.8)

    def objective(params, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return compute_loss(model, inputs, labels), nnx.state(model, nnx.Not(nnx.Param))

    def step(carry, _):
        params, rest, moments = carry
        (loss, rest), grads = jax.value_and_grad(objective, has_aux=True)(params, rest)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), rest, moments), loss

    (_, rest, _), losses = jax.lax.scan(step, (params, rest, optimizer.init(params)), length=STEPS)
    return losses, jax.tree.leaves(nnx.filter_state(rest, nnx.BatchStat))


@cache
def train_cached(name, mesh="", layers=nnx):
    state = initial_state(name)
    with use_mesh(mesh):
        return jax.jit(train)(build_from_state(name, state, layers=layers), *make_batch(name))


@pytest.mark.slow(except_for=["mobilenet"])
@pytest.mark.parametrize("name", MODELS)
def test_training_matches_stock_layers(name):
    losses, _ = train_cached(name)
    assert losses[-1] < 0.95 * losses[0]
    assert_close(train_cached(name), train_cached(name, layers=flax.nnx), 1e-4)


@pytest.mark.slow(except_for=["gpt-data=2,fsdp=2,model=2"])
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        *[(name, "data=2,fsdp=2,model=2") for name in MODELS],
        ("mobilenet", "data=4"),
        ("unet", "data=2,height=4"),
        ("unet", "fsdp=2,height=2,model=2"),
        ("gpt", "data=2,stage=2"),
        ("gpt", "fsdp=2,stage=2,model=2"),
    ],
)
def test_training_matches_one_device(name, mesh):
    assert_close(train_cached(name, mesh), train_cached(name), 1e-4)


@pytest.mark.slow(except_for=["resnet-data=2,fsdp=2"])
@pytest.mark.parametrize(
    ("name", "mesh"),
    [("resnet", "data=2,fsdp=2"), ("unet", "height=2"), ("gpt", "stage=2,model=2")],
)
def test_stock_layers_run_on_a_mesh(name, mesh):
    state, batch = initial_state(name), make_batch(name)
    with use_mesh(mesh):
        loss = jax.jit(compute_loss)(build_from_state(name, state, layers=flax.nnx), *batch)
    assert_close(loss, train_cached(name)[0][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [
        ("mobilenet", "data=2,fsdp=2", {}),
        ("resnet", "data=4", {}),
        ("gpt", "data=2,stage=2", {"remat": True}),
    ],
    ids=["mobilenet", "resnet", "gpt"],
)
def test_dropout_on_an_uneven_batch_matches_one_device(name, mesh, options):
    state, (inputs, _) = initial_state(name), make_batch(name, batch=3)
    inputs[1] = inputs[0]
    forward = jax.jit(lambda model: model(inputs))
    want = forward(build_from_state(name, state, dropout=0.5))
    assert not np.allclose(want[0], want[1]), "equal examples must get masks of their own"
    with use_mesh(mesh):
        assert_close(forward(build_from_state(name, state, dropout=0.5, **options)), want)


@pytest.mark.parametrize("name", MODELS)
def test_only_training_mode_draws_masks_and_updates_statistics(name):
    def changes_state(model):
        before = jax.tree.leaves(model)
        model(make_batch(name)[0])
        changed.append(any(a is not b for a, b in zip(before, jax.tree.leaves(model), strict=True)))

    model, changed = build_abstract(name, dropout=0.5), []
    for switch in model.eval, model.train:
        switch()
        jax.eval_shape(changes_state, model)
    assert changed == [False, True]


@pytest.mark.slow(except_for=["resnet"])
@pytest.mark.parametrize("name", MODELS)
def test_defaults_compute_in_bfloat16_and_keep_float32(name):
    sizes = (256, 64) if name == "gpt" else (3, 10)
    inputs = np.zeros((2, 64), "int32") if name == "gpt" else np.zeros((2, 30, 28, 3), "float32")
    model = nnx.eval_shape(lambda: MODELS[name].build(*sizes, dtype="bfloat16", rngs=nnx.Rngs(0)))
    traced, logits = jax.make_jaxpr(lambda model: model(inputs), return_shape=True)(model)
    shape = {"classify": (2, 10), "segment": (2, 30, 28, 10), "text": (2, 64, 256)}
    assert (logits.shape, logits.dtype) == (shape[MODELS[name].task], jnp.float32)
    assert {x.dtype.name for x in jax.tree.leaves(nnx.state(model, nnx.Param))} == {"float32"}
    assert "bf16" in str(traced)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("unet", "height=2"), ("gpt", "stage=2,model=2")])
def test_bfloat16_trains_on_a_mesh(name, mesh):
    state = initial_state(name)
    with use_mesh(mesh):
        losses, _ = jax.jit(train)(
            build_from_state(name, state, dtype="bfloat16"), *make_batch(name)
        )
    assert_close(losses, train_cached(name)[0], 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet", "gpt"])
def test_initial_values_depend_on_neither_mesh_nor_layers(name):
    want = nnx.filter_state(initial_state(name), nnx.Param)
    with use_mesh("fsdp=2,model=2,stage=2"):
        got = jax.jit(lambda: nnx.state(build(name, layers=flax.nnx), nnx.Param))()
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert not any(x.is_fully_replicated for x in jax.tree.leaves(got))


@pytest.mark.parametrize(
    ("name", "mesh", "options", "message"),
    [
        ("mobilenet", "height=2", {}, "'height', which MobileNet cannot use"),
        ("resnet", "stage=2", {}, "'stage', which ResNet cannot use"),
        ("convnext", "dta=2", {}, "'dta', which ConvNeXt cannot use"),
        ("unet", "height=8", {}, "8 rows shrink to 4, which height=8"),
        ("gpt", "model=4", {}, "2 heads, which model=4"),
        ("gpt", "stage=4", {}, "2 layers, which stage=4"),
        ("gpt", "stage=2", {"microbatches": 3}, "microbatches is 3"),
        ("gpt", "", {"context": 11}, "context of 11"),
        ("gpt", "", {"heads": 3}, "multiple of the heads"),
        ("resnet", "", {"depths": [1, 1]}, "one positive number for each stage"),
        ("resnet", "", {"groups": 2}, "basic blocks have none"),
        ("resnet", "", {"stem": 0}, "stem is 0"),
        ("convnext", "", {"patch": 0}, "patch is 0"),
        ("mobilenet", "", {"blocks": [[8, 0]]}, "pairs of positive"),
        ("unet", "", {"dropout": 1.0}, "dropout rate is 1.0"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_errors_name_the_unsuitable_mesh_or_option(name, mesh, options, message):
    with use_mesh(mesh), pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: build(name, **options)(make_batch(name)[0]))
