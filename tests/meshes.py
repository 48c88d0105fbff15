"""The meshes that sharded code is tested on. Each has the axes ``d`` and ``e``."""

from contextlib import nullcontext

import jax
import pytest

from tests.helpers import assert_close, mesh_of, with_gradients

MESHES = [
    None,
    ("auto", 1, 1),
    ("explicit", 1, 2),
    ("auto", 4, 1),
    ("explicit", 4, 1),
    ("mixed", 2, 2),
    ("auto", 4, 2),
    ("explicit", 4, 2),
]
each_mesh = pytest.mark.parametrize("mesh", MESHES, ids=str)
each_kind = pytest.mark.parametrize("kind", ["auto", "explicit"])


def on(mesh):
    return nullcontext() if mesh is None else mesh_of(mesh[0], d=mesh[1], e=mesh[2])


def assert_same_as_plain(mesh, sharded, plain, *args):
    """Values and gradients, against plain JAX on one device."""
    want = jax.jit(with_gradients(plain))(*args)
    with on(mesh):
        placed = args if mesh is None else jax.device_put(args, jax.P())
        assert_close(jax.jit(with_gradients(sharded))(*placed), want)
