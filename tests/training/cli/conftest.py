"""Running the command inside the test process."""

import pytest

from flax_xla_ops import spmd
from flax_xla_ops.training._cli.main import run_command
from flax_xla_ops.training._cli.parser import make_parser


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Returns a function that runs a command in this process, and returns what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(text, *more):
        parsed = make_parser().parse_args([*text.split(), *map(str, more)])
        sizes = {"data": 1} if parsed.mesh == {"data": -1} else parsed.mesh
        run_command(parsed, spmd.make_mesh(**sizes))
        return capsys.readouterr().out

    return run
