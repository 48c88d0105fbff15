"""The wheel, and its command line as users run it: outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the wheel's files. It is built without the symlinks."""
    root = tmp_path_factory.mktemp("wheel")
    for name in "flax_xla_ops", "models", "training":
        ignored = shutil.ignore_patterns("models", "training", "__pycache__")
        shutil.copytree(ROOT / name, root / name, ignore=ignored)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, root)
    build = [sys.executable, "-m", "build", "--no-isolation"]
    subprocess.run(build, cwd=root, check=True, capture_output=True)
    with zipfile.ZipFile(next(root.glob("dist/*.whl"))) as wheel:
        wheel.extractall(root / "site")
    return root / "site"


def run_python(site, folder, code, *arguments):
    check = f"import flax_xla_ops; assert flax_xla_ops.__file__.startswith({str(site)!r}); "
    return subprocess.run(
        [sys.executable, "-c", check + code, *arguments],
        cwd=folder,
        env=os.environ
        | {"PYTHONPATH": str(site), "JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(site.parent)},
        capture_output=True,
        text=True,
    )


def run_command(site, folder, arguments):
    code = "from flax_xla_ops.training._cli.main import main; main()"
    return run_python(site, folder, code, *arguments.split())


def test_wheel_holds_every_file_under_one_package(site):
    def list_files(folder):
        found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(folder) for path in found if path.is_file()}

    expected = list_files(ROOT / "flax_xla_ops")
    expected |= {name / path for name in ("models", "training") for path in list_files(ROOT / name)}
    assert list_files(site / "flax_xla_ops") == expected
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["flax_xla_ops"]


def test_import_loads_no_framework(site, tmp_path):
    loaded = "print(sorted({'flax', 'jax', 'keras', 'optax'} & set(sys.modules)))"
    steps = [
        "import sys, flax_xla_ops.training._cli.main",
        loaded,
        "from flax_xla_ops import *",
        loaded,
    ]
    assert run_python(site, tmp_path, "; ".join(steps)).stdout == "[]\n['jax']\n"


@pytest.mark.slow
def test_default_run_on_four_devices_reaches_85_percent(site, tmp_path):
    result = run_command(site, tmp_path, "train --devices 4 --mesh data=4")
    assert result.returncode == 0, result.stderr
    assert "examples/s" in result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, len(records) + 1))
    assert records[-1]["test_accuracy"] >= 0.85
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow(except_for=["steps"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mesh data=4", "--mesh data=4 needs 4 devices, but the run has 1. Pass --devices 4"),
        ("--devices 4 --mesh data=2", "needs 2 devices, but the run has 4"),
        ("--devices 4 --mesh data=-1,model=3", "does not divide the 4 devices"),
        ("--mesh rows=2", "'rows=2' is not a mesh"),
        ("--mesh data=1,data=1", "is not a mesh"),
        ("--devices 0", "--devices: '0' is not an integer from 1 to 64"),
        ("--steps ten", "--steps: 'ten' is not an integer"),
        ("--layers fast", "--layers: invalid choice: 'fast'"),
        ("--set width", "'width' is not KEY=JSON"),
        ("--processes 2", "Several hosts need --coordinator"),
        ("--out taken --set blocks=[]", "out is 'taken', where no folder can be made"),
    ],
    ids=[
        "too few devices",
        "idle devices",
        "indivisible mesh",
        "unknown axis",
        "repeated axis",
        "devices",
        "steps",
        "layers",
        "set",
        "no coordinator",
        "out is a file",
    ],
)
def test_errors_are_reported_on_one_line(site, tmp_path, arguments, message):
    (tmp_path / "taken").touch()
    result = run_command(site, tmp_path, f"train {arguments}")
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
