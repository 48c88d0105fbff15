"""Decompositions. They return the converged result, whatever ``max_iter`` and ``epsilon`` say."""

from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.dimension_numbers import precision
from flax_xla_ops.xla._decorators import xla_op


class XlaSelfAdjointEigOutput(NamedTuple):
    w: jax.Array
    v: jax.Array


class XlaSvdOutput(NamedTuple):
    s: jax.Array
    u: jax.Array
    v: jax.Array


@xla_op
def xla_self_adjoint_eig(
    a: ArrayLike, lower: bool, max_iter: int, epsilon: float, name: str | None = None
) -> XlaSelfAdjointEigOutput:
    """``ops.eigh`` of one triangle: ``w`` ascending, and ``v[..., :, i]`` for ``w[..., i]``."""
    a = check.array("a", a, "real or complex floats")
    triangle = "L" if check.flag("lower", lower) else "U"
    return XlaSelfAdjointEigOutput(*ops.eigh(a, triangle, symmetrize_input=False))


@xla_op
def xla_svd(
    a: ArrayLike, max_iter: int, epsilon: float, precision_config: Any, name: str | None = None
) -> XlaSvdOutput:
    """``ops.svd`` as ``(s, u, v)``, with square ``u`` and ``v``. Note that it is not ``vᵀ``."""
    precision(precision_config)
    u, s, vt = ops.svd(check.array("a", a, "floats"))
    return XlaSvdOutput(s, u, vt.mT)
