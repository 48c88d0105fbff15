"""Builds a device mesh from named axis sizes."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from flax_xla_ops._core.types import Shape


def make_mesh(
    *,
    devices: Sequence[jax.Device] | None = None,
    axis_types: AxisType | Sequence[AxisType] = AxisType.Auto,
    **sizes: int,
) -> Mesh:
    """Arranges devices along named axes. Enter the mesh with ``jax.set_mesh``.

    Args:
        devices: The devices to use. The default is those of all processes. A smaller mesh, whose
            size must divide their number, takes the first ones.
        axis_types: One type for all axes, or one for each. The default is Auto, unlike
            ``jax.make_mesh``'s.
        **sizes: The size of each axis, outermost first. One may be -1, for the remaining devices.

    Returns:
        A ``jax.sharding.Mesh``.

    Raises:
        ValueError: If the product of the sizes does not divide the number of devices.

    Examples:
        >>> dict(spmd.make_mesh(data=-1, model=2, devices=jax.devices()[:4]).shape)
        {'data': 2, 'model': 2}
    """
    devices = jax.devices() if devices is None else list(np.ravel(devices))
    shape = _resolve_sizes(sizes, len(devices))
    types = tuple(axis_types) if isinstance(axis_types, Sequence) else (axis_types,) * len(shape)
    if len(types) != len(shape) or not all(isinstance(kind, AxisType) for kind in types):
        raise ValueError(
            f"axis_types is {axis_types!r}. Pass a jax.sharding.AxisType, "
            f"or one for each of {tuple(sizes)}."
        )
    return jax.make_mesh(shape, tuple(sizes), types, devices=devices[: math.prod(shape)])


def format_mesh(sizes: Mapping[str, int]) -> str:
    """Formats axis sizes as the command line takes them, such as ``data=4,model=2``."""
    return ",".join(f"{name}={size!r}" for name, size in sizes.items())


def _resolve_sizes(sizes: dict[str, int], available: int) -> Shape:
    """Checks the sizes against the number of devices, and infers a size of -1."""
    if not sizes:
        raise ValueError("The mesh has no axes. Name at least one, as in make_mesh(data=-1).")
    mesh = format_mesh(sizes)
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or (size < 1 and size != -1):
            raise ValueError(
                f"Mesh axis {name} has size {size!r}. Pass a positive integer, "
                "or -1 for the rest of the devices."
            )
    num_inferred = sum(size == -1 for size in sizes.values())
    fixed = abs(math.prod(sizes.values()))
    if num_inferred > 1:
        raise ValueError(f"The mesh {mesh} has {num_inferred} sizes of -1. Pass at most one.")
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
