"""The sample models train alike on every mesh and on stock layers, and really are partitioned."""

from contextlib import nullcontext
from functools import cache, partial

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models import GPT, MODELS, batch_spec, generate, param_specs, shard_params
from tests.helpers import assert_close, mesh_of, normal

BATCH, CLASSES, STEPS = 8, 6, 20
IMAGES = {"channels": 2, "classes": CLASSES}
TINY = {
    "mobilenet": IMAGES | {"stem": 4, "blocks": [[8, 2]]},
    "resnet": IMAGES | {"stem": 4, "widths": [4], "depths": [1], "imagenet_stem": True},
    "resnext": IMAGES | {"stem": 4, "widths": [8], "depths": [1], "bottlenecks": [8], "groups": 2},
    "convnext": IMAGES | {"widths": [8], "depths": [1]},
    "unet": IMAGES | {"widths": [4, 8]},
    "gpt": {"vocabulary": CLASSES, "context": 12, "width": 16, "depth": 2, "heads": 2},
}


def on(mesh):
    """Enters a mesh as the command line spells it."""
    sizes = {axis: int(size) for axis, size in (e.split("=") for e in mesh.split(",") if e)}
    return mesh_of(**sizes) if sizes else nullcontext()


def build(name, **options):
    model = MODELS[name].build(**TINY[name] | {"dropout": 0.0} | options, rngs=nnx.Rngs(0))
    shard_params(model)
    return model


def abstract(name, **options):
    return jax.eval_shape(partial(build, name, **options))


@cache
def initial_state(name):
    return jax.jit(lambda: nnx.state(build(name)))()


def started(name, state, **options):
    """The tiny model on the mesh in force, without compiling its initialisers again."""
    model = abstract(name, **options)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    params, rest = nnx.split_state(state, nnx.Param, ...)
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        params, rest = jax.device_put((params, rest), (param_specs(model, mesh), P()))
    return nnx.merge(graph, params, rest, copy=True)


def examples(name, batch=BATCH):
    if name == "gpt":
        tokens = np.random.default_rng(0).integers(CLASSES, size=(batch, 12), dtype="int32")
        return tokens, (tokens + np.roll(tokens, 1, axis=1) % 2) % CLASSES
    images = np.tanh(normal(batch, 8, 7, 2))
    labels = np.arange(batch) % CLASSES
    return images, (images[..., 0] > 0).astype("int32") if name == "unet" else labels


def loss_of(model, inputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels).mean()


def training(model, inputs, labels):
    """The losses, and the state after them. Adam would hide a gradient of the wrong scale."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.sgd(0.02, momentum=0.8)

    def objective(params, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return loss_of(model, inputs, labels), nnx.state(model, nnx.Not(nnx.Param))

    def step(carry, _):
        params, rest, moments = carry
        (loss, rest), grads = jax.value_and_grad(objective, has_aux=True)(params, rest)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), rest, moments), loss

    (_, rest, _), losses = jax.lax.scan(step, (params, rest, optimizer.init(params)), length=STEPS)
    return losses, jax.tree.leaves(nnx.filter_state(rest, nnx.BatchStat))


@cache
def trained(name, mesh="", layers=nnx):
    state = initial_state(name)
    with on(mesh):
        return jax.jit(training)(started(name, state, layers=layers), *examples(name))


@pytest.mark.parametrize("name", MODELS)
def test_training_matches_stock_layers(name):
    losses, _ = trained(name)
    assert losses[-1] < 0.95 * losses[0]
    assert_close(trained(name), trained(name, layers=flax.nnx), 1e-4)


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
    assert_close(trained(name, mesh), trained(name), 1e-4)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("resnet", "data=2,fsdp=2"), ("unet", "height=2"), ("gpt", "stage=2,model=2")],
)
def test_stock_layers_run_on_a_mesh(name, mesh):
    state, batch = initial_state(name), examples(name)
    with on(mesh):
        loss = jax.jit(loss_of)(started(name, state, layers=flax.nnx), *batch)
    assert_close(loss, trained(name)[0][0])


@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [
        ("mobilenet", "data=2,fsdp=2", {}),
        ("resnet", "data=4", {}),
        ("gpt", "data=2,stage=2", {"remat": True}),
    ],
)
def test_dropout_on_an_uneven_batch_matches_one_device(name, mesh, options):
    state, (inputs, _) = initial_state(name), examples(name, batch=3)
    inputs[1] = inputs[0]
    forward = jax.jit(lambda model: model(inputs))
    want = forward(started(name, state, dropout=0.5))
    assert not np.allclose(want[0], want[1]), "equal examples must get masks of their own"
    with on(mesh):
        assert_close(forward(started(name, state, dropout=0.5, **options)), want)


@pytest.mark.parametrize("name", MODELS)
def test_only_training_mode_draws_masks_and_updates_statistics(name):
    def changes_state(model):
        before = jax.tree.leaves(model)
        model(examples(name)[0])
        changed.append(any(a is not b for a, b in zip(before, jax.tree.leaves(model), strict=True)))

    model, changed = abstract(name, dropout=0.5), []
    for switch in model.eval, model.train:
        switch()
        jax.eval_shape(changes_state, model)
    assert changed == [False, True]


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


@pytest.mark.parametrize(("name", "mesh"), [("unet", "height=2"), ("gpt", "stage=2,model=2")])
def test_bfloat16_trains_on_a_mesh(name, mesh):
    state = initial_state(name)
    with on(mesh):
        losses, _ = jax.jit(training)(started(name, state, dtype="bfloat16"), *examples(name))
    assert_close(losses, trained(name)[0], 2e-2)


@pytest.mark.parametrize("name", ["mobilenet", "gpt"])
def test_initial_values_depend_on_neither_mesh_nor_layers(name):
    want = nnx.filter_state(initial_state(name), nnx.Param)
    with on("fsdp=2,model=2,stage=2"):
        got = jax.jit(lambda: nnx.state(build(name, layers=flax.nnx), nnx.Param))()
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert not any(x.is_fully_replicated for x in jax.tree.leaves(got))


def sent(name, mesh, function=lambda model, inputs: model(inputs)):
    """The collectives of a forward pass."""
    state = initial_state(name)
    with on(mesh):
        inputs = jax.device_put(examples(name)[0], batch_spec(jax.sharding.get_abstract_mesh()))
        return spmd.report(function, started(name, state), inputs).collectives


def kinds(collectives):
    return {(each.op, *each.axes) for each in collectives}


@pytest.mark.parametrize("name", ["mobilenet", "resnet"])
def test_data_parallel_sends_only_statistics(name):
    collectives = sent(name, "data=4")
    assert kinds(collectives) == {("all-reduce", "data")}
    assert max(each.bytes for each in collectives) <= 4 * (2 * 8 + 1)


def test_a_split_by_height_sends_only_halos_and_statistics():
    collectives = sent("unet", "height=2")
    assert kinds(collectives) == {("collective-permute", "height"), ("all-reduce", "height")}
    assert sum(each.count for each in collectives if each.op == "collective-permute") == 2 * 6
    assert max(each.bytes for each in collectives) == 4 * BATCH * 8 * 8  # one row


def test_tensor_parallel_sums_once_for_each_branch_and_the_embeddings():
    collectives = sent("gpt", "data=2,model=2")
    assert kinds(collectives) == {("all-reduce", "model")}
    assert sum(each.count for each in collectives) == 2 * TINY["gpt"]["depth"] + 1


def test_a_pipeline_moves_activations_and_no_parameters():
    collectives = sent("gpt", "data=2,stage=2")
    assert kinds(collectives) == {("collective-permute", "stage"), ("all-reduce", "stage")}


def test_a_fully_sharded_gpt_gathers_one_layer_at_a_time():
    gathers = [each for each in sent("gpt", "fsdp=4", GPT.features) if each.op == "all-gather"]
    assert max(each.bytes for each in gathers) == 4 * 16 * 64  # one kernel of an MLP


def test_a_fully_sharded_convnext_gathers_parameters_and_no_activations():
    collectives = sent("convnext", "fsdp=2")
    assert kinds(collectives) == {("all-gather", "fsdp")}
    params = jax.tree.leaves(nnx.filter_state(initial_state("convnext"), nnx.Param))
    assert sum(each.total_bytes for each in collectives) == sum(x.nbytes for x in params)


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.plain = nnx.Linear(16, 4, rngs=rngs)
        self.odd = nnx.Linear(3, 5, rngs=rngs)
        self.rows = nnx.RowParallelLinear(4, 16, rngs=rngs)
        self.annotated = nnx.Param(jnp.ones((4, 2)), out_sharding=(None, "fsdp"))
        self.scalar = nnx.Param(jnp.ones(()))


def test_param_specs_of_any_model():
    with on("fsdp=2,model=2"):
        model = nnx.eval_shape(lambda: Mixed(nnx.Rngs(0)))
    specs = param_specs(model, spmd.make_mesh(fsdp=2, model=2))
    assert jax.tree.structure(specs) == jax.tree.structure(nnx.state(model, nnx.Param))
    assert nnx.to_pure_dict(specs) == {
        "plain": {"kernel": P("fsdp", "model"), "bias": P(("model", "fsdp"))},
        "odd": {"kernel": P(None, None), "bias": P(None)},
        "rows": {"kernel": P("model", "fsdp"), "bias": P(("model", "fsdp"))},
        "annotated": P(None, "fsdp"),
        "scalar": P(),
    }
    assert not any(map(any, jax.tree.leaves(param_specs(model, spmd.make_mesh(data=2)))))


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
)
def test_misfits_are_named(name, mesh, options, message):
    with on(mesh), pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: build(name, **options)(examples(name)[0]))


def test_explicit_axes_are_refused():
    with mesh_of("explicit", data=2), pytest.raises(ValueError, match="needs Auto ones"):
        jax.eval_shape(lambda: build("convnext")(examples("convnext")[0]))


PROMPTS, NEW = [[3], [1, 4, 1, 5, 2], [0, 2, 0], [5, 5]], 7


@pytest.fixture(scope="module")
def writer():
    """Large weights, so that every token and place sways the next."""
    params, rest = nnx.split_state(initial_state("gpt"), nnx.Param, ...)
    noisy = jax.tree.map(lambda x: 4 * np.asarray(x) if np.std(x) > 0 else x, params)
    return nnx.merge_state(noisy, rest)


@pytest.fixture(scope="module")
def by_full_passes(writer):
    model, forward = started("gpt", writer), jax.jit(GPT.__call__)
    texts = [list(prompt) for prompt in PROMPTS]
    for _ in range(NEW):
        logits = np.asarray(forward(model, np.array([np.resize(text, 12) for text in texts])))
        for text, row in zip(texts, logits, strict=True):
            text.append(int(row[len(text) - 1].argmax()))
    assert len({token for text in texts for token in text[-NEW:]}) > 2
    return [text[-NEW:] for text in texts]


@pytest.mark.parametrize("mesh", ["", "data=2,model=2", "fsdp=4,stage=2"])
def test_cached_generation_equals_full_passes(writer, by_full_passes, mesh):
    with on(mesh):
        assert generate(started("gpt", writer, dropout=0.5), PROMPTS, NEW) == by_full_passes


def test_sampling_follows_the_softmax_and_the_seed(writer):
    model, prompts = started("gpt", writer), [PROMPTS[1]] * 2000
    drawn = [np.ravel(generate(model, prompts, 1, temperature=0.3, seed=s)) for s in (0, 0, 1)]
    np.testing.assert_array_equal(drawn[0], drawn[1])
    assert (drawn[0] != drawn[2]).any()
    odds = jax.jit(lambda model: jax.nn.softmax(model(np.array(prompts[:1]))[0, -1] / 0.3))(model)
    np.testing.assert_allclose(np.bincount(drawn[0], minlength=CLASSES) / 2000, odds, atol=0.04)


@pytest.mark.parametrize(
    ("prompts", "steps", "message"),
    [
        ([[1], [1] * 5], 8, "Prompt 1 has 5 tokens, and 8 more would pass .* context of 12"),
        ([[]], 1, "at least one token"),
        ([1, 2], 1, "Pass lists"),
        ([[1, CLASSES]], 1, f"the id {CLASSES}"),
        ([[1]], -1, "steps is -1"),
    ],
)
def test_generate_names_bad_requests(prompts, steps, message):
    with pytest.raises(ValueError, match=message):
        generate(abstract("gpt"), prompts, steps)


def test_generating_nothing():
    assert generate(abstract("gpt"), [[1], [2]], 0) == [[], []]
