"""``make_mesh``."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh


def make_mesh(
    *,
    devices: Sequence[Any] | None = None,
    axis_types: AxisType | Sequence[AxisType] = AxisType.Auto,
    **sizes: int,
) -> Mesh:
    """Arranges devices along named axes. Enter the mesh with ``jax.set_mesh``.

    Args:
        devices: The devices to use. The default is every process's. A mesh that needs
            only a half, a third and so on of them takes the first ones.
        axis_types: One type for all axes, or one for each.
        **sizes: Each axis's size, outermost first. One may be -1, for the rest.

    Examples:
        >>> dict(spmd.make_mesh(data=-1, model=2, devices=jax.devices()[:4]).shape)
        {'data': 2, 'model': 2}
    """
    devices = jax.devices() if devices is None else list(np.ravel(devices))
    shape = _shape(sizes, len(devices))
    types = tuple(axis_types) if isinstance(axis_types, Sequence) else (axis_types,) * len(shape)
    if len(types) != len(shape) or not all(isinstance(kind, AxisType) for kind in types):
        raise ValueError(
            f"axis_types is {axis_types!r}. Pass a jax.sharding.AxisType, "
            f"or one for each of {tuple(sizes)}."
        )
    return jax.make_mesh(shape, tuple(sizes), types, devices=devices[: math.prod(shape)])


def format_mesh(sizes: Mapping[str, int]) -> str:
    """A mesh as the command line spells it."""
    return ",".join(f"{name}={size!r}" for name, size in sizes.items())


def _shape(sizes: dict[str, int], available: int) -> tuple[int, ...]:
    if not sizes:
        raise ValueError("The mesh has no axes. Name at least one, as in make_mesh(data=-1).")
    mesh = format_mesh(sizes)
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or (size < 1 and size != -1):
            raise ValueError(
                f"Mesh axis {name} has size {size!r}. Pass a positive integer, "
                "or -1 for the rest of the devices."
            )
    open_axes = sum(size == -1 for size in sizes.values())
    fixed = abs(math.prod(sizes.values()))
    if open_axes > 1:
        raise ValueError(f"The mesh {mesh} has {open_axes} sizes of -1. Leave at most one open.")
    if fixed > available:
        raise ValueError(
            f"The mesh {mesh} needs {fixed} devices, but JAX has {available}. Use a smaller "
            f"mesh, or split the CPU at start-up with JAX_NUM_CPU_DEVICES={fixed}."
        )
    if available % fixed:
        raise ValueError(
            f"The mesh {mesh} does not divide the {available} devices. "
            f"Make its sizes multiply to a divisor of {available}."
        )
    return tuple(available // fixed if size == -1 else int(size) for size in sizes.values())
