"""What is public: which modules, and that each callable in them is documented."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import flax_xla_ops

PACKAGES = [
    "flax_xla_ops",
    "flax_xla_ops.keras",
    "flax_xla_ops.keras.layers",
    "flax_xla_ops.linen",
    "flax_xla_ops.models",
    "flax_xla_ops.nnx",
    "flax_xla_ops.ops",
    "flax_xla_ops.rewrite",
    "flax_xla_ops.spmd",
    "flax_xla_ops.training",
    "flax_xla_ops.training.data",
    "flax_xla_ops.training.loop",
    "flax_xla_ops.training.options",
    "flax_xla_ops.training.scoring",
    "flax_xla_ops.training.trained",
    "flax_xla_ops.xla",
]


def our_callables():
    """Each once. The drop-in modules also pass on stock's names, which are not ours to document."""
    found = {}
    for module in map(importlib.import_module, PACKAGES):
        for name in getattr(module, "__all__", None) or dir(module):
            value = getattr(module, name)
            is_ours = str(getattr(value, "__module__", "")).startswith("flax_xla_ops")
            if callable(value) and is_ours and not name.startswith("_"):
                found.setdefault(id(value), pytest.param(value, id=f"{module.__name__}.{name}"))
    return list(found.values())


def section(docstring, *titles):
    found = re.search(rf"^(?:{'|'.join(titles)}):\n((?: {{4}}.*\n?|\n)+)", docstring, re.M)
    return found[1] if found else ""


def test_every_other_module_is_private():
    modules = pkgutil.walk_packages(flax_xla_ops.__path__, "flax_xla_ops.")
    public = {module.name for module in modules if "._" not in module.name}
    assert public == set(PACKAGES[1:])


@pytest.mark.parametrize("name", PACKAGES)
def test_the_docs_name_each_public_module(name):
    pages = (Path(__file__).parent.parent / "docs").rglob("*.md")
    assert any(re.search(rf"{name}\b", page.read_text("utf-8")) for page in pages)


@pytest.mark.parametrize("public", our_callables())
def test_docstring_has_arguments_result_and_example(public):
    docstring = inspect.cleandoc(public.__doc__ or "")
    assert ">>>" in section(docstring, "Examples")
    if inspect.isclass(public):
        assert section(docstring, "Args", "Attributes")
        return
    signature = inspect.signature(public)
    described = re.findall(r"^ {4}\**(\w+):", section(docstring, "Args"), re.M)
    assert set(described) >= set(signature.parameters)  # an older JAX may lack some of stock's
    assert signature.return_annotation is None or section(docstring, "Returns", "Yields")
