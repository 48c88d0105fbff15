"""Reading ``metrics.jsonl`` back."""

import shutil

import pytest

from tests.training.runs import run

pytestmark = pytest.mark.optimised


@pytest.mark.slow
def test_a_damaged_line_is_named(tmp_path, baseline):
    out = shutil.copytree(baseline.out, tmp_path / "run")
    (out / "metrics.jsonl").write_text("step,loss\n")
    with pytest.raises(ValueError, match="jsonl has a damaged line, b'step,loss"):
        run(out)
