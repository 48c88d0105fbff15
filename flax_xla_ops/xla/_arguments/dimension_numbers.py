"""Dimension numbers in lax's form, from a proto or from lax's own."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.arguments import to_hashable
from flax_xla_ops.xla._arguments.errors import prefix_errors
from flax_xla_ops.xla._arguments.protos import is_proto, parse_proto
from flax_xla_ops.xla._arguments.types import ConvNumbers, DotNumbers, Proto

IndexingNumbers = TypeVar(
    "IndexingNumbers", lax.GatherDimensionNumbers, lax.ScatterDimensionNumbers
)

_NAME = "dimension_numbers"


def parse_conv_numbers(value: ConvNumbers, rank: int) -> lax.ConvDimensionNumbers:
    """Returns the dimension numbers of a convolution whose operands have ``rank``."""
    if is_proto(value):
        p = parse_proto(_NAME, value, "ConvolutionDimensionNumbers")
        kernel_features = p.kernel_output_feature_dimension, p.kernel_input_feature_dimension
        value = lax.ConvDimensionNumbers(
            (p.input_batch_dimension, p.input_feature_dimension, *p.input_spatial_dimensions),
            (*kernel_features, *p.kernel_spatial_dimensions),
            (p.output_batch_dimension, p.output_feature_dimension, *p.output_spatial_dimensions),
        )
    with prefix_errors(_NAME):
        numbers = lax.conv_dimension_numbers((1,) * rank, (1,) * rank, to_hashable(value))
    if any(sorted(spec) != list(range(rank)) for spec in numbers):
        raise ValueError(
            f"{_NAME} is {numbers}, but the operands have rank {rank}. "
            "Name each dimension of the input, the kernel and the output once."
        )
    return numbers


def parse_dot_numbers(value: DotNumbers) -> lax.DotDimensionNumbers:
    """Returns the contracting and batch dimensions of a ``dot_general``."""
    if not is_proto(value):
        return to_hashable(value)
    p = parse_proto(_NAME, value, "DotDimensionNumbers")
    contracting = tuple(p.lhs_contracting_dimensions), tuple(p.rhs_contracting_dimensions)
    batch = tuple(p.lhs_batch_dimensions), tuple(p.rhs_batch_dimensions)
    return contracting, batch


def parse_indexing_numbers(
    value: Proto | IndexingNumbers,
    numbers_type: type[IndexingNumbers],
    indices_name: str,
    indices: jax.Array,
) -> tuple[IndexingNumbers, jax.Array]:
    """Returns a gather's or scatter's dimension numbers, and ``indices`` to match them.

    A proto may put the index vectors along any dimension, but lax needs them last.
    """
    if isinstance(value, numbers_type):
        return to_hashable(value), indices
    # The protos have lax's fields in lax's order, with index_vector_dim among them
    # (test_indexing_numbers_keep_their_field_order).
    message = parse_proto(_NAME, value, numbers_type.__name__)
    *leading, vector_dim, operand_batch, index_batch = (
        getattr(message, field.name) for field in message.DESCRIPTOR.fields
    )
    if not 0 <= vector_dim <= indices.ndim or vector_dim in index_batch:
        raise ValueError(
            f"{_NAME} has index_vector_dim {vector_dim}, but {indices_name} has rank "
            f"{indices.ndim}. Use a dimension from 0 to {indices.ndim} that is not a batching "
            "dimension."
        )
    is_implicit = vector_dim == indices.ndim
    indices = indices[..., None] if is_implicit else jnp.moveaxis(indices, vector_dim, -1)
    index_batch = [dim - (dim > vector_dim) for dim in index_batch]
    return numbers_type(*map(tuple, (*leading, operand_batch, index_batch))), indices
