"""Runs an op on eight devices, and compares it with a reference on one."""

from itertools import cycle

import jax
import pytest

from tests.helpers import assert_close, mesh_of, traffic

KINDS = ["explicit", "auto", "mixed"]


def each_on_one_mesh(names):
    """Runs each name on one kind of mesh, which keeps the tests quick."""
    return pytest.mark.parametrize(("name", "kind"), list(zip(names, cycle(KINDS))))


def eight_devices(kind):
    return mesh_of(kind, d=2, e=4)


def checked_traffic(ours, reference, arrays, specs, kind):
    """Checks ``ours`` on sharded arrays against ``reference``, and returns the bytes it sends."""
    want = jax.jit(reference)(*arrays)
    with eight_devices(kind):
        placed = jax.device_put(tuple(arrays), tuple(specs))
        assert_close(jax.jit(ours)(*placed), want)
        return traffic(ours, *placed)
