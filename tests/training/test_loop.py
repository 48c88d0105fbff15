"""``train`` from Python: its numbers, and how it stops."""

import jax
import numpy as np
import optax
import pytest

from flax_xla_ops import nnx
from flax_xla_ops.training.trained import restore
from tests.helpers import assert_close
from tests.training.runs import DATA, SHORT, Tiny, losses, read_files, read_metrics, run

pytestmark = pytest.mark.optimised


def weights(model):
    return jax.device_get(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))


def test_history_matches_a_plain_optax_loop(baseline):
    out, trained, history = baseline
    model = Tiny()
    schedule = jax.numpy.array([0.01, *np.linspace(0.02, 0, 12)]).__getitem__
    matrices = jax.tree_util.Partial(jax.tree.map, lambda x: x.ndim > 1)
    adamw = optax.adamw(schedule, weight_decay=0.15, mask=matrices)
    optimizer = nnx.Optimizer(model, adamw, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, images, labels):
        def loss_of(model):
            logits = model(images / 127.5 - 1)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, grads = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, grads)
        return loss

    batches = DATA.train.batches(16, seed=0, augment=["flip"])
    want = [step(model, optimizer, *next(batches)) for _ in range(12)]
    np.testing.assert_allclose(losses(history), want, rtol=1e-5)
    assert_close(weights(trained), weights(model), 1e-4)
    assert read_metrics(out) == history
    assert [record["step"] for record in history if "test_accuracy" in record] == [6, 12]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_finished_run_only_restores_its_weights(baseline):
    out, trained, history = baseline
    before, model = read_files(out), Tiny()
    assert run(out, model) == history
    assert_close(weights(model), weights(trained), 0)
    assert read_files(out) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "cause"), [(7, "The loss is nan at step 8"), (10, "is not finite at step 10")]
)
def test_divergence_leaves_the_last_good_checkpoint(tmp_path, step, cause):
    rate = optax.join_schedules([lambda _: 0.1, lambda _: np.nan], [step - 1])
    with pytest.raises(FloatingPointError, match=f"{cause}. The checkpoint of step 5 is intact"):
        run(tmp_path, optimizer=optax.sgd(rate))
    assert restore(model := Tiny(), tmp_path) == 5
    assert np.isfinite(model.first[...]).all()
    assert np.isfinite(losses(read_metrics(tmp_path))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 6, "mesh": {"data": 4}}, "mesh data=4 cannot split evenly"),
        ({"accumulate": 3}, "does not divide the batch_size"),
        ({"steps": 0}, "steps is 0"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"schedule": "step"}, "schedule is 'step'"),
        ({"augment": "rotate"}, "augment is"),
        ({"classes": 9}, r"returns \(16, 9\). This data needs \(16, 10\)"),
    ],
    ids=["batch_size", "accumulate", "steps", "learning_rate", "schedule", "augment", "classes"],
)
def test_invalid_options_leave_no_folder(tmp_path, options, message):
    options = SHORT | options
    model = Tiny(classes=options.pop("classes", 10))
    with pytest.raises(ValueError, match=message):
        run(tmp_path / "run", model, **options)
    assert not any(tmp_path.iterdir())
