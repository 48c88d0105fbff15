"""``einsum`` and ``dot_general``, for operands with any Explicit sharding."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.dtypes import is_low_precision
from flax_xla_ops._core.jaxprs import collect_primitives
from flax_xla_ops._core.meshes import auto_partition, replicate_unplaced
from flax_xla_ops._core.primitives.override import BilinearOverride
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._core.specs import entry_axes
from flax_xla_ops._core.types import OutSharding, SpecEntry
from flax_xla_ops._lowering.dispatch import register_override
from flax_xla_ops._lowering.portable.tiny_matmul import is_tiny_matmul, tiny_dot_general
from flax_xla_ops.ops._quantization import check_quantize, with_int8_matmuls

Labels: TypeAlias = Sequence[Hashable]
"""One label for each dimension of an array, as in einsum's subscripts."""

Equation: TypeAlias = tuple[list[Labels], Labels]
"""The labels of each operand, and those of the result."""

TINY_MATMUL = BilinearOverride(lax.dot_general_p)
register_override(TINY_MATMUL, tiny_dot_general)


@extend_signature(lax.dot_general)
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    quantize: str | None = None,
    **options: Any,
) -> jax.Array:
    """Computes ``lax.dot_general``, for operands that Explicit mesh axes shard in any way.

    Each gradient is sharded as its operand is.

    Args:
        lhs: The left operand.
        rhs: The right operand.
        dimension_numbers: ``((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))``.
        precision: As in ``lax.dot_general``.
        preferred_element_type: The result's dtype, if not the operands'.
        out_sharding: The result's sharding over Explicit mesh axes. The default is as in
            ``einsum``.
        reduction_order: As in ``lax.dot_general``, in the versions of JAX that have it.
        quantize: ``"int8"`` or ``None``, as in ``einsum``.

    Returns:
        An array with the batch dimensions, then the remaining ones of ``lhs`` and of ``rhs``.

    Raises:
        ValueError: If ``quantize`` is unknown, or is set for operands that are not real floats.

    Examples:
        >>> x, w = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([10.0, 1.0])
        >>> print(ops.dot_general(x, w, (((1,), (0,)), ((), ()))))
        [12. 34.]
    """

    def run(lhs: jax.Array, rhs: jax.Array, **sharding: OutSharding) -> jax.Array:
        return lax.dot_general(
            lhs, rhs, dimension_numbers, precision, preferred_element_type, **sharding, **options
        )

    def get_equation() -> Equation:
        return _dot_general_equation(jnp.ndim(lhs), jnp.ndim(rhs), dimension_numbers)

    return _contract(run, [lhs, rhs], get_equation, out_sharding, quantize)


@extend_signature(jnp.einsum)
def einsum(
    subscripts: str | ArrayLike,
    /,
    *operands: ArrayLike | Sequence[Any],
    out_sharding: OutSharding = None,
    quantize: str | None = None,
    **options: Any,
) -> jax.Array:
    """Computes ``jnp.einsum``, always summing low-precision floats in float32.

    Explicit mesh axes may shard the operands in any way. Each gradient is sharded as its
    operand is.

    Args:
        subscripts: The equation, such as ``"ij,jk->ik"``. In einsum's other form, in which
            arrays alternate with lists of labels, it is the first array.
        *operands: The arrays, or the rest of that other form.
        out: As in ``jnp.einsum``, which does not support it.
        optimize: How to order the pairwise contractions, as in ``jnp.einsum``.
        precision: As in ``jnp.einsum``.
        preferred_element_type: The result's dtype, if not the operands'.
        _dot_general: As in ``jnp.einsum``.
        out_sharding: The result's sharding over Explicit mesh axes. By default each dimension
            is sharded as in the first operand that shards it, unless an earlier dimension
            already uses those mesh axes.
        reduction_order: As in ``jnp.einsum``, in the versions of JAX that have it.
        quantize: ``"int8"`` rounds the operands of each matmul, in the forward and the backward
            pass, to 8-bit integers. Each contracted vector is scaled by its own largest value.

    Returns:
        The contraction of the operands.

    Raises:
        ValueError: If ``quantize`` is unknown, or is set for operands that are not real floats.

    Examples:
        >>> x = jnp.ones((32, 32), jnp.bfloat16)
        >>> print(ops.einsum("ab,c->c", x, x[0, :1]))
        [1024]
    """
    arguments: tuple[Any, ...] = (subscripts, *operands)
    if isinstance(subscripts, str):
        is_array = [i > 0 for i in range(len(arguments))]
    else:  # Arrays alternate with lists of labels, and the result's labels may come last.
        is_array = [i % 2 == 0 and i < len(operands) for i in range(len(arguments))]
    arrays = list(compress(arguments, is_array))

    def run(*arrays: jax.Array, **sharding: OutSharding) -> jax.Array:
        arguments_with_arrays = replace_where(arguments, is_array, arrays)
        return _einsum_with_float32_sums(arguments_with_arrays, options | sharding)

    def get_equation() -> Equation:
        if isinstance(subscripts, str):
            terms = _parse_subscripts(subscripts)
        else:
            terms = [list(term) for term in compress(arguments, (not flag for flag in is_array))]
        return _einsum_equation(terms, list(map(jnp.ndim, arrays)))

    return _contract(run, arrays, get_equation, out_sharding, quantize)


def _contract(
    run: Callable[..., jax.Array],
    operands: Sequence[ArrayLike],
    get_equation: Callable[[], Equation],
    out_sharding: OutSharding,
    quantize: str | None,
) -> jax.Array:
    """Returns ``run(*operands)``, however Explicit axes shard the operands.

    The equation is computed lazily, so that JAX is the one to report malformed arguments.
    """
    check_quantize(quantize)
    if quantize:
        run = with_int8_matmuls(run)
    elif _is_tiny_contraction(operands, get_equation):
        run = TINY_MATMUL.wrap(run)

    specs = [jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else jax.P() for x in operands]
    out_spec = out_sharding.spec if isinstance(out_sharding, jax.NamedSharding) else out_sharding
    # Only lax's own sharding rules track reductions that are deferred.
    has_deferred_sums = any(
        spec is not None and compat.has_deferred_sums(spec) for spec in (*specs, out_spec)
    )
    if has_deferred_sums or not any(entry for spec in specs for entry in spec):
        return run(*operands, out_sharding=out_sharding)

    arrays = replicate_unplaced(*map(jnp.asarray, operands))
    if out_sharding is None:
        # Let JAX check the arguments before the equation is derived from them.
        jax.eval_shape(run, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))
        out_sharding = _infer_out_spec(specs, *get_equation())
    return auto_partition(run, arrays, out_sharding)


def _is_tiny_contraction(
    operands: Sequence[ArrayLike], get_equation: Callable[[], Equation]
) -> bool:
    """Returns whether the contraction is a large batch of tiny matmuls."""
    shapes = [getattr(x, "shape", ()) for x in operands]
    if len(shapes) != 2 or min(map(len, shapes)) < 3:
        return False
    try:
        (lhs, rhs), result = get_equation()
        shared = [label for label in lhs if label in rhs]
        contracting = [label for label in shared if label not in result]
        batch = [label for label in shared if label in result]
        dimension_numbers = [
            [[operand.index(label) for label in labels] for operand in (lhs, rhs)]
            for labels in (contracting, batch)
        ]
        return is_tiny_matmul(shapes[0], shapes[1], dimension_numbers)
    except (IndexError, TypeError, ValueError):  # JAX will report the malformed argument.
        return False


def _infer_out_spec(specs: Sequence[jax.P], inputs: Sequence[Labels], result: Labels) -> jax.P:
    """Shards each result dimension as the first operand does whose mesh axes are still free."""
    sharded_labels = [
        (label, entry)
        for labels, spec in zip(inputs, specs, strict=True)
        for label, entry in zip(labels, spec, strict=False)
        if entry
    ]
    entries: list[SpecEntry] = []
    for result_label in result:
        used = {axis for entry in entries for axis in entry_axes(entry)}
        candidates = (
            entry
            for label, entry in sharded_labels
            if label == result_label and used.isdisjoint(entry_axes(entry))
        )
        entries.append(next(candidates, None))
    return jax.P(*entries)


def _einsum_with_float32_sums(arguments: Sequence[Any], options: dict[str, Any]) -> jax.Array:
    if any(is_low_precision(x.dtype) for x in arguments if hasattr(x, "dtype")):
        traced = jax.make_jaxpr(lambda: jnp.einsum(*arguments, **options))()
        dtype = traced.out_avals[0].dtype
        # Matmuls already accumulate in float32. A sum within a single operand does not.
        if is_low_precision(dtype) and compat.EINSUM_SUMS & collect_primitives(traced.jaxpr):
            options = options | {"preferred_element_type": jnp.float32}
            return jnp.einsum(*arguments, **options).astype(dtype)
    return jnp.einsum(*arguments, **options)


def _dot_general_equation(
    lhs_rank: int, rhs_rank: int, dimension_numbers: lax.DotDimensionNumbers
) -> Equation:
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    rhs_to_lhs = dict(
        zip((*rhs_contracting, *rhs_batch), (*lhs_contracting, *lhs_batch), strict=True)
    )
    lhs = [("lhs", dim) for dim in range(lhs_rank)]
    rhs = [lhs[rhs_to_lhs[dim]] if dim in rhs_to_lhs else ("rhs", dim) for dim in range(rhs_rank)]
    free = [label for label in lhs + rhs if (label in lhs) != (label in rhs)]
    return [lhs, rhs], [*(lhs[dim] for dim in lhs_batch), *free]


def _parse_subscripts(subscripts: str) -> list[list[Any]]:
    """Turns ``"a...,b->ab"`` into ``[["a", ...], ["b"], ["a", "b"]]``."""
    text = subscripts.replace(" ", "").replace("...", ".").replace("->", ",")
    return [[... if label == "." else label for label in term] for term in text.split(",")]


def _einsum_equation(terms: list[list[Any]], ranks: Sequence[int]) -> Equation:
    """Expands each ``...``, and infers the result's labels if ``terms`` ends without them."""

    def expand(term: list[Any], ellipsis_rank: int) -> Labels:
        ellipsis = [(..., dim) for dim in range(-ellipsis_rank, 0)]
        return [label for item in term for label in (ellipsis if item is ... else [item])]

    ellipsis_ranks = [
        rank - len(term) + (... in term) for term, rank in zip(terms, ranks, strict=False)
    ]
    named = [label for term in terms for label in term if label is not ...]
    implicit = [..., *sorted(label for label in named if named.count(label) == 1)]
    result = terms[-1] if len(terms) > len(ranks) else implicit
    return list(map(expand, terms, ellipsis_ranks)), expand(result, max(ellipsis_ranks))
