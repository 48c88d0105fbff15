"""Typed access to the operands and results of an equation."""

from collections.abc import Iterable
from typing import cast

from jax.extend.core import Literal, Var

from flax_xla_ops._core.types import Aval


def get_avals(variables: Iterable[Var | Literal]) -> list[Aval]:
    """Returns the abstract values of ``variables``, which are all arrays."""
    return [cast(Aval, x.aval) for x in variables]
