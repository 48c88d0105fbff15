"""Checks a convolution's operands against each other and against its dimension numbers."""

import jax
from jax import lax

from flax_xla_ops._core.arguments import check_divides


def check_operands(lhs: jax.Array, rhs: jax.Array) -> None:
    """Checks that the operands have the same rank and dtype."""
    if lhs.ndim != rhs.ndim or lhs.ndim < 2:
        raise ValueError(
            f"lhs has shape {lhs.shape} and rhs has shape {rhs.shape}. Give both the same "
            "rank: one dimension for each spatial axis, and two more."
        )
    if lhs.dtype != rhs.dtype:
        raise TypeError(
            f"lhs has dtype {lhs.dtype} and rhs has dtype {rhs.dtype}. "
            "Cast one to the other's with .astype()."
        )


def parse_dimension_numbers(
    lhs: jax.Array, rhs: jax.Array, dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers
) -> lax.ConvDimensionNumbers:
    """Returns ``dimension_numbers`` as three permutations, or raises if they are not."""
    try:
        numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
        if all(sorted(spec) == list(range(lhs.ndim)) for spec in numbers):
            return numbers
        cause = None
    except TypeError as error:
        cause = error
    raise ValueError(
        f"dimension_numbers is {dimension_numbers!r}. Pass three layouts that each name "
        f"{lhs.ndim} dimensions once, as ('NHWC', 'HWIO', 'NHWC') does for 4."
    ) from cause


def check_groups(
    lhs: jax.Array,
    rhs: jax.Array,
    numbers: lax.ConvDimensionNumbers,
    feature_groups: int,
    batch_groups: int,
) -> None:
    """Checks that the group counts divide their dimensions, and that the feature counts agree."""
    batch, features = (lhs.shape[d] for d in numbers.lhs_spec[:2])
    outputs, inputs = (rhs.shape[d] for d in numbers.rhs_spec[:2])
    if feature_groups > 1 and batch_groups > 1:
        raise ValueError(
            f"feature_group_count is {feature_groups} and batch_group_count is "
            f"{batch_groups}. Set one of them to 1."
        )
    check_divides("feature_group_count", feature_groups, "input features", features)
    check_divides("feature_group_count", feature_groups, "output features", outputs)
    check_divides("batch_group_count", batch_groups, "examples", batch)
    check_divides("batch_group_count", batch_groups, "output features", outputs)
    if features != inputs * feature_groups:
        raise ValueError(
            f"lhs of shape {lhs.shape} has {features} features in dimension "
            f"{numbers.lhs_spec[1]}, but rhs of shape {rhs.shape} with "
            f"feature_group_count={feature_groups} takes {inputs * feature_groups}. Make "
            f"dimension {numbers.rhs_spec[1]} of rhs {features // feature_groups} long, or "
            "pass the dimension_numbers of your layout."
        )
