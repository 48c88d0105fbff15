"""The eigenvalue and singular value decompositions."""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.precision import parse_precision
from flax_xla_ops.xla._arguments.types import PrecisionConfig
from flax_xla_ops.xla._decorators import xla_op


class XlaSelfAdjointEigOutput(NamedTuple):
    """The eigenvalues and the eigenvectors."""

    w: jax.Array
    v: jax.Array


class XlaSvdOutput(NamedTuple):
    """The singular values, and the left and right singular vectors."""

    s: jax.Array
    u: jax.Array
    v: jax.Array


@xla_op
def xla_self_adjoint_eig(
    a: ArrayLike, lower: bool, max_iter: int, epsilon: float, name: str | None = None
) -> XlaSelfAdjointEigOutput:
    """Computes the eigendecomposition of Hermitian matrices from one triangle, with ``ops.eigh``.

    Args:
        a: Real or complex floats, of shape ``[..., n, n]``.
        lower: Whether to read the lower triangle or the upper one. The other is ignored.
        max_iter: Ignored, since the result is always the converged one.
        epsilon: Ignored, for the same reason.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The named tuple ``(w, v)``. The eigenvalues ``w`` ascend, and ``v[..., :, i]`` is the
        eigenvector for ``w[..., i]``.

    Examples:
        >>> w, v = xla_self_adjoint_eig(jnp.array([[2.0, 99.0], [1.0, 2.0]]), True, 15, 1e-6)
        >>> print(f"{w[0]:.2f} {w[1]:.2f}")
        1.00 3.00
    """
    a = check.array("a", a, "real or complex floats")
    triangle = "L" if check.flag("lower", lower) else "U"
    return XlaSelfAdjointEigOutput(*ops.eigh(a, triangle, symmetrize_input=False))


@xla_op
def xla_svd(
    a: ArrayLike,
    max_iter: int,
    epsilon: float,
    precision_config: PrecisionConfig,
    name: str | None = None,
) -> XlaSvdOutput:
    """Computes the full singular value decomposition of real matrices, with ``ops.svd``.

    Args:
        a: Floats, of shape ``[..., m, n]``.
        max_iter: Ignored, since the result is always the converged one.
        epsilon: Ignored, for the same reason.
        precision_config: As in ``xla_dot``. It is checked, but has no effect.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The named tuple ``(s, u, v)``, where ``jnp.linalg.svd`` returns ``(u, s, vᵀ)``. The
        ``k = min(m, n)`` values ``s`` descend, ``u`` and ``v`` are square, and
        ``a = u[..., :k] diag(s) v[..., :k]ᵀ``.

    Examples:
        >>> s, u, v = xla_svd(jnp.array([[3.0, 0.0, 0.0], [0.0, -4.0, 0.0]]), 15, 1e-6, b"")
        >>> print(f"{s[0]:.2f} {s[1]:.2f}", u.shape, v.shape)
        4.00 3.00 (2, 2) (3, 3)
    """
    parse_precision(precision_config)
    u, s, vt = ops.svd(check.array("a", a, "floats"))
    return XlaSvdOutput(s, u, vt.mT)
