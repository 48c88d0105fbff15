"""Gradient accumulation in the compiled step."""

import numpy as np
import optax
import pytest

from flax_xla_ops import models, nnx
from flax_xla_ops._lowering.kernels import call
from tests.training.runs import Tiny, losses, run

pytestmark = pytest.mark.optimised


@pytest.mark.slow
def test_microbatches_match_the_full_batch(tmp_path):
    full = run(tmp_path / "full", Tiny(norm=False), optimizer=optax.sgd(0.1))
    options = {"mesh": {"data": 2}, "accumulate": 4, "optimizer": optax.sgd(0.1)}
    accumulated = run(tmp_path / "accumulated", Tiny(norm=False), **options)
    np.testing.assert_allclose(losses(accumulated), losses(full), rtol=1e-5)


@pytest.mark.slow(except_for=["4"])
@pytest.mark.parametrize("devices", [1, 4])
def test_a_sample_models_step_runs_on_kernels(tmp_path, monkeypatch, devices):
    names, compile_kernel = set(), call._compile

    def record(kernel, *args):
        names.add(kernel.name)
        return compile_kernel(kernel, *args)

    monkeypatch.setattr(call, "_compile", record)
    model = models.MobileNet(1, 10, blocks=[(16, 1)], rngs=nnx.Rngs(0))
    run(tmp_path, model, mesh={"data": devices}, steps=2)
    assert {"conv", "conv_kernel_gradient"} <= names
