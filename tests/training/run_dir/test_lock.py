"""A run claims only a folder that is free."""

import pytest

from flax_xla_ops.training._run_dir.lock import lock_run_dir
from tests.training.runs import run

pytestmark = pytest.mark.optimised


def test_a_concurrent_run_is_refused(tmp_path):
    with lock_run_dir(tmp_path, {}, {}), pytest.raises(OSError, match="Another run is training"):
        run(tmp_path)


def test_files_of_another_program_are_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    with pytest.raises(FileExistsError, match="not from a run of ours"):
        run(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "theirs"
