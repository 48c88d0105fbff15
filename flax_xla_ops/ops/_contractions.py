"""``einsum`` and ``dot_general``."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core.dtypes import is_low_precision
from flax_xla_ops._core.jaxprs import collect_primitives
from flax_xla_ops._core.meshes import auto_partition, replicate_unplaced
from flax_xla_ops._core.primitives.override import BilinearOverride
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._core.specs import entry_axes
from flax_xla_ops._lowering.dispatch import register_override
from flax_xla_ops._lowering.portable.tiny_matmul import is_tiny_matmul, tiny_dot_general
from flax_xla_ops.ops._quantization import check_quantize, with_int8_matmuls

Labels: TypeAlias = Sequence[Hashable]


@extend_signature(lax.dot_general)
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    quantize: str | None = None,
    **options: Any,
) -> jax.Array:
    """``lax.dot_general``, for operands that Explicit axes split in any way.

    Without ``out_sharding`` the result is split as in ``einsum``. Each gradient is split
    as its operand is. ``quantize`` is as in ``einsum``.
    """

    def run(lhs: Any, rhs: Any, **placement: Any) -> jax.Array:
        return lax.dot_general(
            lhs, rhs, dimension_numbers, precision, preferred_element_type, **placement, **options
        )

    def labels() -> tuple[list[Labels], Labels]:
        (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
        left = [("lhs", dim) for dim in range(jnp.ndim(lhs))]
        pairs = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
        right = [left[pairs[dim]] if dim in pairs else ("rhs", dim) for dim in range(jnp.ndim(rhs))]
        alone = [label for label in left + right if (label in left) != (label in right)]
        return [left, right], [*(left[dim] for dim in left_batch), *alone]

    return _contract(run, [lhs, rhs], labels, out_sharding, quantize)


@extend_signature(jnp.einsum)
def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out_sharding: Any = None,
    quantize: str | None = None,
    **options: Any,
) -> jax.Array:
    """``jnp.einsum``, with its arguments. Narrow floats are always summed in float32.

    Explicit axes may split the operands in any way. Without ``out_sharding``, each dimension
    of the result is split as in the first operand that splits it, unless an earlier dimension
    has taken those mesh axes. Each gradient is split as its operand is.

    ``quantize="int8"`` rounds the operands of the product, and of both of its gradients', to 8-bit
    integers. Each vector that is summed over is scaled by its own largest value.

    Examples:
        >>> x = jnp.ones((32, 32), jnp.bfloat16)
        >>> print(ops.einsum("ab,c->c", x, x[0, :1]))
        [1024]
    """
    arguments, spelled = (subscripts, *operands), isinstance(subscripts, str)
    # The other form alternates arrays and lists of labels, and may end with the result's.
    is_array = [
        i > 0 if spelled else i % 2 == 0 and i < len(operands) for i in range(len(arguments))
    ]
    arrays = list(compress(arguments, is_array))

    def run(*arrays: Any, **placement: Any) -> jax.Array:
        return _summing_wide(replace_where(arguments, is_array, arrays), options | placement)

    def labels() -> tuple[list[Labels], Labels]:
        if spelled:
            text = subscripts.replace(" ", "").replace("...", ".").replace("->", ",")
            terms = [[... if c == "." else c for c in term] for term in text.split(",")]
        else:
            terms = list(compress(arguments, (not flag for flag in is_array)))
        return _einsum_labels([list(term) for term in terms], list(map(jnp.ndim, arrays)))

    return _contract(run, arrays, labels, out_sharding, quantize)


def _contract(
    run: Callable[..., jax.Array],
    operands: Sequence[Any],
    labels: Callable[[], tuple[list[Labels], Labels]],
    out_sharding: Any,
    quantize: str | None,
) -> jax.Array:
    """``run(*operands)``, on whatever Explicit axes. ``labels`` names their and its dimensions."""
    check_quantize(quantize)
    if quantize:
        run = with_int8_matmuls(run)
    elif _are_tiny(operands, labels):
        run = TINY_MATMUL.wrap(run)
    specs = [jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else jax.P() for x in operands]
    given = getattr(out_sharding, "spec", out_sharding)
    # Only lax's own rules keep track of sums that are left for later.
    pending = any(s is not None and (s.unreduced or s.reduced) for s in (*specs, given))
    if pending or not any(entry for spec in specs for entry in spec):
        return run(*operands, out_sharding=out_sharding)
    operands = replicate_unplaced(*map(jnp.asarray, operands))
    if out_sharding is None:
        jax.eval_shape(run, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))  # checks
        out_sharding = _result_spec(specs, *labels())
    return auto_partition(run, operands, out_sharding)


def _are_tiny(operands: Sequence[Any], labels: Callable[[], tuple[list[Labels], Labels]]) -> bool:
    shapes = [getattr(x, "shape", ()) for x in operands]
    if len(shapes) != 2 or min(map(len, shapes)) < 3:
        return False
    try:
        (left, right), result = labels()
        both = [label for label in left if label in right]
        numbers = [
            [
                [own.index(label) for label in both if (label in result) == kept]
                for own in (left, right)
            ]
            for kept in (False, True)
        ]
        return is_tiny_matmul(shapes[0], shapes[1], numbers)
    except (IndexError, TypeError, ValueError):  # JAX will say what is wrong
        return False


def _result_spec(specs: Sequence[jax.P], inputs: Sequence[Labels], result: Labels) -> jax.P:
    splits = [pair for both in zip(inputs, specs, strict=True) for pair in zip(*both, strict=False)]
    entries: list[Any] = []
    for label in result:
        taken = {name for entry in entries for name in entry_axes(entry)}
        free = (e for at, e in splits if at == label and e and not taken & {*entry_axes(e)})
        entries.append(next(free, None))
    return jax.P(*entries)


def _einsum_labels(terms: list[list[Any]], ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Spells out each ``...``, and the result's labels if ``terms`` has none for it."""

    def expanded(term: list[Any], count: int) -> Labels:
        dots = [(..., dim) for dim in range(-count, 0)]
        return [label for item in term for label in (dots if item is ... else [item])]

    counts = [rank - len(term) + (... in term) for term, rank in zip(terms, ranks, strict=False)]
    named = [label for term in terms for label in term if label is not ...]
    implied = [..., *sorted(label for label in named if named.count(label) == 1)]
    result = terms[-1] if len(terms) > len(ranks) else implied
    return list(map(expanded, terms, counts)), expanded(result, max(counts))


def _summing_wide(arguments: Sequence[Any], options: dict[str, Any]) -> jax.Array:
    if any(is_low_precision(x.dtype) for x in arguments if hasattr(x, "dtype")):
        traced = jax.make_jaxpr(lambda: jnp.einsum(*arguments, **options))()
        dtype = traced.out_avals[0].dtype
        # Products accumulate in float32 already. Labels that one operand sums alone do not.
        if is_low_precision(dtype) and {lax.reduce_p, lax.reduce_sum_p} & collect_primitives(
            traced.jaxpr
        ):
            wide: dict[str, Any] = options | {"preferred_element_type": jnp.float32}
            return jnp.einsum(*arguments, **wide).astype(dtype)
    return jnp.einsum(*arguments, **options)


TINY_MATMUL = BilinearOverride(lax.dot_general_p)
register_override(TINY_MATMUL, tiny_dot_general)
