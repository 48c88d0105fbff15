"""Pytree helpers, against JAX's and ``itertools``."""

from itertools import compress

import jax
from flax import nnx

from flax_xla_ops._core.compat import is_variable
from flax_xla_ops._core.pytrees import map_leaves, replace_where


def test_map_leaves_matches_map_with_path():
    def describe(path, leaf):
        return f"{jax.tree_util.keystr(path)}={leaf}"

    tree = {"a": [1, (2, None)], "b": 3, "c": ()}
    assert map_leaves(describe, tree) == jax.tree.map_with_path(describe, tree)


def test_map_leaves_keeps_tied_variables_tied():
    tied = nnx.Param(1.0)
    first, second = map_leaves(lambda _, x: x + 1, [tied, tied])
    assert first is second
    assert is_variable(first)
    assert jax.tree.leaves([tied, first]) == [1.0, 2.0]


def test_replace_where_puts_back_what_compress_picks():
    flags = [True, False, True]
    assert replace_where("abc", flags, map(str.upper, compress("abc", flags))) == ["A", "b", "C"]
