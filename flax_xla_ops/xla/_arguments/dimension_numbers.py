"""Dimension numbers and precisions in lax's form, from protos or from lax's own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.arguments import to_hashable
from flax_xla_ops.xla._arguments.protos import is_proto, parse
from flax_xla_ops.xla._decorators import blaming

_NAME = "dimension_numbers"
_PRECISIONS = dict(enumerate([lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST]))
_ALGORITHMS = {
    1: "ANY_F8_ANY_F8_F32",
    2: "ANY_F8_ANY_F8_F32_FAST_ACCUM",
    3: "F16_F16_F16",
    4: "F16_F16_F32",
    5: "BF16_BF16_BF16",
    6: "BF16_BF16_F32",
    7: "BF16_BF16_F32_X3",
    8: "BF16_BF16_F32_X6",
    9: "TF32_TF32_F32",
    10: "TF32_TF32_F32_X3",
    11: "F32_F32_F32",
    12: "F64_F64_F64",
    13: "BF16_BF16_F32_X9",
}


def conv_numbers(value: Any, rank: int) -> lax.ConvDimensionNumbers:
    if is_proto(value):
        p = parse(_NAME, value, "ConvolutionDimensionNumbers")
        kernel = p.kernel_output_feature_dimension, p.kernel_input_feature_dimension
        value = lax.ConvDimensionNumbers(
            (p.input_batch_dimension, p.input_feature_dimension, *p.input_spatial_dimensions),
            (*kernel, *p.kernel_spatial_dimensions),
            (p.output_batch_dimension, p.output_feature_dimension, *p.output_spatial_dimensions),
        )
    with blaming(_NAME):
        numbers = lax.conv_dimension_numbers((1,) * rank, (1,) * rank, to_hashable(value))
    if any(sorted(spec) != list(range(rank)) for spec in numbers):
        raise ValueError(
            f"{_NAME} is {numbers}, but the operands have rank {rank}. "
            "Name each dimension of the input, the kernel and the output once."
        )
    return numbers


def dot_numbers(value: Any) -> Any:
    if not is_proto(value):
        return to_hashable(value)
    p = parse(_NAME, value, "DotDimensionNumbers")
    contracting = tuple(p.lhs_contracting_dimensions), tuple(p.rhs_contracting_dimensions)
    return contracting, (tuple(p.lhs_batch_dimensions), tuple(p.rhs_batch_dimensions))


def indexing_numbers(value: Any, name: str, indices: jax.Array, kind: Any) -> tuple[Any, jax.Array]:
    """lax's numbers for a gather or scatter, and ``indices`` with their vectors last."""
    if isinstance(value, kind):
        return to_hashable(value), indices
    message = parse(_NAME, value, kind.__name__)
    *leading, vector_dim, operand_batch, index_batch = (
        getattr(message, field.name) for field in message.DESCRIPTOR.fields
    )
    if not 0 <= vector_dim <= indices.ndim or vector_dim in index_batch:
        raise ValueError(
            f"{_NAME} has index_vector_dim {vector_dim}, but {name} has rank {indices.ndim}. "
            f"Use a dimension from 0 to {indices.ndim} that is not a batching dimension."
        )
    implicit = vector_dim == indices.ndim
    indices = indices[..., None] if implicit else jnp.moveaxis(indices, vector_dim, -1)
    moved_batch = [dim - (dim > vector_dim) for dim in index_batch]
    return kind(*map(tuple, (*leading, operand_batch, moved_batch))), indices


def precision(value: Any) -> Any:
    """A ``PrecisionConfig`` as lax's ``precision``, which is itself accepted."""
    if isinstance(value, str) and value.isidentifier():
        with blaming("precision_config"):
            return lax.DotAlgorithmPreset.__members__.get(value) or lax.Precision(value)
    if isinstance(value, None | tuple | lax.Precision | lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return value
    message = parse("precision_config", value, "PrecisionConfig")
    levels = list(message.operand_precision)
    if len(levels) > 2 or {*levels} - {*_PRECISIONS} or message.algorithm not in (0, *_ALGORITHMS):
        raise ValueError(
            f"precision_config has operand_precision {levels} and algorithm {message.algorithm}. "
            f"Use 0, 1 or 2 for each operand, and an algorithm from 0 to {len(_ALGORITHMS)}."
        )
    if message.algorithm:
        return lax.DotAlgorithmPreset[_ALGORITHMS[message.algorithm]]
    # Left unset, the precision follows jax.default_matmul_precision.
    return tuple(_PRECISIONS[level] for level in [*levels, 0][:2]) if any(levels) else None
