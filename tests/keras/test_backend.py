"""Importing our Keras layers explains what is wrong with the installed Keras."""

import runpy
import sys

import pytest


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        (None, r"flax-xla-ops\[keras\]"),
        ("import a_missing_backend", "KERAS_BACKEND=jax"),
        ("class backend:\n    backend = lambda: 'torch'", "is 'torch'.*KERAS_BACKEND=jax"),
    ],
    ids=["no_keras", "missing_backend", "other_backend"],
)
def test_import_explains_what_is_wrong_with_keras(stand_in, message, tmp_path, monkeypatch):
    check = sys.modules["flax_xla_ops.keras._backend"].__file__
    if stand_in is None:
        monkeypatch.setitem(sys.modules, "keras", None)
    else:
        (tmp_path / "keras.py").write_text(stand_in)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "keras")
    with pytest.raises(ImportError, match=message):
        runpy.run_path(check)
