"""``explain``, which reports how the ops in a function are lowered."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

from flax_xla_ops._core.flat_call import FlatCall
from flax_xla_ops._core.tables import align_columns
from flax_xla_ops._core.types import Shape
from flax_xla_ops._lowering.decisions import Decision, record_decisions


@dataclass(frozen=True)
class ExplainedOp:
    """How one op is lowered: a row of an ``Explanation``.

    Attributes:
        op: The primitive's name. A convolution's gradients are convolutions too.
        shapes: Its operands' shapes. Inside ``shard_map`` they are one shard's.
        result_shapes: Its results' shapes.
        path: ``"kernel"`` for generated machine code, ``"portable"`` for this library's plain
            JAX, or ``"stock"`` for the program that lax would emit.
        algorithm: What it runs as on that path.
        fused: The elementwise operations that a kernel does as it loads its operands, by their
            names in StableHLO.
        reason: Why it is not a kernel, if it is not, and why that algorithm was chosen.

    Examples:
        >>> (row,) = ops.explain(ops.sort, jnp.ones((2, 5))).ops
        >>> row.op, row.shapes, row.path, row.reason
        ('sort', ((2, 5),), 'portable', 'this op has no kernel')
    """

    op: str
    shapes: tuple[Shape, ...]
    result_shapes: tuple[Shape, ...]
    path: str
    algorithm: str
    fused: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Explanation:
    """What ``explain`` returns. ``str()`` gives a table.

    Attributes:
        ops: A row for each op, in program order. Ops whose rows would be equal share one.

    Examples:
        >>> print(ops.explain(ops.sort, jnp.ones((2, 5))))
        op    shapes      path      algorithm  fused  reason
        sort  2x5 -> 2x5  portable  plain JAX  -      this op has no kernel
    """

    ops: tuple[ExplainedOp, ...]

    def __str__(self) -> str:
        if not self.ops:
            return "No op here has a choice of implementations."
        header = ("op", "shapes", "path", "algorithm", "fused", "reason")
        return "\n".join(align_columns([header, *map(_format_row, self.ops)], "<" * len(header)))


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Reports how each of this library's ops in ``fn`` would run under ``jax.jit``, and why.

    It lowers ``fn`` for the current mesh and the arguments' devices, and compiles and computes
    nothing. It sees into nested ``jit``, loops and ``shard_map``. To see a backward pass, explain
    the function that takes the gradient. Ops that are always plain JAX have no row, and nor have
    those whose results are unused.

    Args:
        fn: The function.
        *args: Its arguments. A ``jax.ShapeDtypeStruct`` can stand for any array. Leaves that are
            not arrays are static.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        Each op's path and algorithm, what was fused into it, and the reason.

    Examples:
        >>> def layer(x, w):
        ...     return ops.conv_general_dilated(2 * x, w, (1, 1), "SAME", feature_group_count=32)
        >>> x, w = jax.ShapeDtypeStruct((8, 32, 16, 16), "float32"), jnp.ones((32, 1, 3, 3))
        >>> (conv,) = ops.explain(layer, x, w).ops
        >>> conv.path, conv.algorithm, conv.fused
        ('kernel', 'shifted products', ('multiply',))
    """
    call = FlatCall(fn, args, kwargs)
    # JAX caches a lowering by its function, and has never seen this one. Tracing may run other
    # programs, which need their machine code, so it is not recorded.
    traced = jax.jit(call.collect_results).trace(call.arrays)
    with record_decisions() as decisions:
        traced.lower()
    return Explanation(tuple(dict.fromkeys(map(_make_row, decisions))))


def _make_row(decision: Decision) -> ExplainedOp:
    return ExplainedOp(
        decision.op,
        decision.shapes,
        decision.result_shapes,
        decision.path,
        decision.describe_algorithm(),
        tuple(dict.fromkeys(decision.fused)),
        decision.describe_reason(),
    )


def _format_row(row: ExplainedOp) -> tuple[str, ...]:
    shapes = f"{_format_shapes(row.shapes)} -> {_format_shapes(row.result_shapes)}"
    return row.op, shapes, row.path, row.algorithm, ", ".join(row.fused) or "-", row.reason


def _format_shapes(shapes: Iterable[Shape]) -> str:
    return " ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)
