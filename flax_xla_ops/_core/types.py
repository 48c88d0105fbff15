"""Type aliases that the whole library shares."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh

Function = TypeVar("Function", bound=Callable[..., Any])

PyTree: TypeAlias = Any
"""Nested containers, usually of arrays. Python's types cannot describe one."""

Shape: TypeAlias = tuple[int, ...]

Aval: TypeAlias = jax.core.ShapedArray
"""An array's abstract value, as ``jax.typeof`` gives it: its shape, dtype and sharding."""

AnyMesh: TypeAlias = Mesh | AbstractMesh

SpecEntry: TypeAlias = str | Sequence[str] | None
"""One entry of a ``PartitionSpec``: the mesh axes that shard one dimension."""

AxisNames: TypeAlias = str | tuple[str, ...] | list[str]
"""One mesh axis or several, as users give them."""

BoundAxes: TypeAlias = tuple[Hashable, ...]
"""Axes that an enclosing ``shard_map`` or ``vmap`` has bound. ``vmap``'s may be any hashable."""

OutSharding: TypeAlias = jax.NamedSharding | jax.P | None
