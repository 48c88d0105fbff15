"""Sets up a virtual environment beside this file, then trains, tests or benchmarks in it.

python3 run.py train [options]       flax-xla-ops train
python3 run.py test [options]        pytest
python3 run.py benchmark [options]   ours against stock Flax, PyTorch and ONNX Runtime
python3 run.py lint                  ruff, mypy and the import rules
python3 run.py docs                  builds the manual into build/site, and runs the notebooks
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
NOTEBOOKS = " ".join(f"notebooks/{path.name}" for path in sorted(ROOT.glob("notebooks/*.ipynb")))
EXTRAS = {"test": "[dev]", "lint": "[dev]", "docs": "[docs]", "benchmark": "[benchmark]"}
TASKS = {
    "train": ["flax-xla-ops train"],
    "test": ["python -m pytest"],
    "benchmark": ["python -m benchmarks"],
    "lint": ["ruff check", "ruff format --check", "mypy", "lint-imports"],
    "docs": ["mkdocs build --strict", f"jupyter-execute {NOTEBOOKS}"],
}


def install(extras: str) -> None:
    """Installs the project, unless the same requirements are installed already."""
    receipt = ENVIRONMENT / f"installed{extras}"
    wanted = os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    if receipt.exists() and receipt.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT.name}. This takes a minute or two.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    call("python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}")
    receipt.write_bytes(wanted)


def call(program: str, *arguments: str, cwd: Path = ROOT) -> None:
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=cwd):
        sys.exit(status)


def main() -> None:
    task, *options = sys.argv[1:] or [""]
    if task not in TASKS:
        sys.exit(__doc__)
    # Peers that run on another Python need not be installed here, and PyTorch is large.
    peers_elsewhere = any(option.startswith("--peer-python") for option in options)
    install("" if peers_elsewhere else EXTRAS.get(task, ""))
    for command in TASKS[task]:
        call(*command.split(), *options, cwd=Path.cwd() if task == "train" else ROOT)


if __name__ == "__main__":
    main()
