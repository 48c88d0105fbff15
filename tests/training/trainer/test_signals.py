"""SIGINT and SIGTERM during a run."""

import os
import signal

import numpy as np
import pytest

from flax_xla_ops.training.data import Dataset, Examples
from flax_xla_ops.training.trained import restore
from tests.training.runs import DATA, Tiny, losses, read_metrics, run

pytestmark = pytest.mark.optimised


@pytest.fixture(autouse=True)
def default_handlers():
    """Sets Python's usual handlers, as a shell starts its background jobs with SIGINT ignored."""
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    inherited = {signum: signal.signal(signum, handler) for signum, handler in defaults.items()}
    yield
    for signum, handler in inherited.items():
        signal.signal(signum, handler)


class InterruptingExamples(Examples):
    """Calls ``action`` when the batch of the given step is drawn."""

    def __init__(self, step, action):
        super().__init__(DATA.train.images, DATA.train.labels)
        self.steps_left, self.action = step, action

    def take(self, indices):
        self.steps_left -= 1
        if self.steps_left == 0:
            self.action()
        return super().take(indices)


def interrupted_data(step, action):
    return Dataset(InterruptingExamples(step, action), DATA.test, DATA.classes)


@pytest.mark.slow(except_for=["SIGINT"])
@pytest.mark.parametrize(
    ("signum", "error_type", "mesh"),
    [
        (signal.SIGINT, KeyboardInterrupt, None),
        (signal.SIGTERM, SystemExit, {"fsdp": 2, "model": 2}),
    ],
    ids=["SIGINT", "SIGTERM"],
)
def test_a_signal_saves_first_and_any_mesh_resumes(tmp_path, baseline, signum, error_type, mesh):
    handler = signal.getsignal(signum)
    with pytest.raises(error_type):
        run(tmp_path, data=interrupted_data(8, lambda: os.kill(os.getpid(), signum)), mesh=mesh)
    assert signal.getsignal(signum) is handler
    assert restore(Tiny(), tmp_path) == len(read_metrics(tmp_path)) == 7
    history = run(tmp_path, mesh=mesh and {"data": 4}, checkpoint_every=100)
    np.testing.assert_allclose(losses(history), losses(baseline.history), rtol=1e-4 if mesh else 0)


def test_an_ignored_sigint_stays_ignored(tmp_path, baseline):
    handlers = []

    def interrupt():
        handlers.append(signal.getsignal(signal.SIGINT))
        assert handlers == [signal.SIG_IGN]  # A KeyboardInterrupt would end the pytest session.
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert run(tmp_path, data=interrupted_data(8, interrupt)) == baseline.history
    assert handlers == [signal.SIG_IGN]
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN
