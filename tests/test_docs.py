"""The examples in docstrings and in the manual run, and print what they claim."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import flax_xla_ops
from flax_xla_ops import nnx

ROOT = Path(__file__).parent.parent
MODULES = [module.name for module in pkgutil.walk_packages(flax_xla_ops.__path__, "flax_xla_ops.")]
EXAMPLES = [
    example
    for name in MODULES
    for example in doctest.DocTestFinder().find(importlib.import_module(name))
    if example.examples and not example.name.endswith(("__init__", "__call__"))
]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring(example):
    example.globs = {name: getattr(flax_xla_ops, name) for name in flax_xla_ops.__all__}
    example.globs |= {"jax": jax, "jnp": jnp, "nnx": nnx}
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.slow(except_for=["README.md"])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_the_architecture_page_names_only_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    folders = ("flax_xla_ops", "models", "training", "tests")
    paths = [
        path.as_posix() + "/" * path.is_dir() for f in folders for path in ROOT.glob(f"{f}/**/*")
    ]
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", text)) - {"tests/"}
    assert named
    assert {name for name in named if not any(p.endswith(f"/{name}") for p in paths)} == set()
