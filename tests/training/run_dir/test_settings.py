"""A run resumes only with the settings in its ``run.json``."""

import json

import optax
import pytest

from flax_xla_ops.training.data import Dataset
from tests.training.runs import DATA, Tiny, read_files, run

pytestmark = pytest.mark.optimised

OTHER_DATA = Dataset(DATA.test, DATA.test, DATA.classes)


@pytest.mark.slow(except_for=["data"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"steps": 13, "seed": 1}, r"seed 0 \(now 1\), steps 12 \(now 13\)"),
        (lambda: {"data": OTHER_DATA}, "data_fingerprint"),
        (lambda: {"model": Tiny(width=4)}, "shapes_fingerprint"),
        (lambda: {"optimizer": optax.sgd(0.1, momentum=0.9)}, "optimizer.0.trace"),
    ],
    ids=["options", "data", "model", "optimizer"],
)
def test_other_settings_are_refused(baseline, change, message):
    before = read_files(baseline.out)
    with pytest.raises(ValueError, match=message):
        run(baseline.out, **change())
    assert read_files(baseline.out) == before


def test_a_later_format_is_refused(tmp_path, baseline):
    settings = json.loads((baseline.out / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(settings | {"format": 2}))
    with pytest.raises(ValueError, match="has format 2"):
        run(tmp_path)
