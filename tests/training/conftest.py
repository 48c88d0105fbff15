"""The run that the trainer's tests compare theirs with."""

from pathlib import Path
from typing import NamedTuple

import pytest

from tests.training.runs import Tiny, run


class Run(NamedTuple):
    out: Path
    model: Tiny
    history: list


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """An uninterrupted run, compiled with the flags of the module that uses it."""
    out, model = tmp_path_factory.mktemp("baseline"), Tiny()
    return Run(out, model, run(out, model))
