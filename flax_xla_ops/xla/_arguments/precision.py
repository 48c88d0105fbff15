"""XLA's ``PrecisionConfig`` as lax's ``precision``."""

from jax import lax

from flax_xla_ops.xla._arguments.errors import prefix_errors
from flax_xla_ops.xla._arguments.protos import parse_proto
from flax_xla_ops.xla._arguments.types import PrecisionConfig

# The values of the proto's two enums.
_PRECISIONS = {0: lax.Precision.DEFAULT, 1: lax.Precision.HIGH, 2: lax.Precision.HIGHEST}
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


def parse_precision(value: PrecisionConfig) -> lax.PrecisionLike:
    """Returns lax's ``precision``, given a ``PrecisionConfig`` proto or lax's own."""
    if isinstance(value, str) and value.isidentifier():
        with prefix_errors("precision_config"):
            return lax.DotAlgorithmPreset.__members__.get(value) or lax.Precision(value)
    if isinstance(value, None | tuple | lax.Precision | lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return value
    message = parse_proto("precision_config", value, "PrecisionConfig")
    levels = list(message.operand_precision)
    if len(levels) > 2 or {*levels} - {*_PRECISIONS} or message.algorithm not in (0, *_ALGORITHMS):
        raise ValueError(
            f"precision_config has operand_precision {levels} and algorithm {message.algorithm}. "
            f"Use 0, 1 or 2 for each operand, and an algorithm from 0 to {len(_ALGORITHMS)}."
        )
    if message.algorithm:
        return lax.DotAlgorithmPreset[_ALGORITHMS[message.algorithm]]
    if not any(levels):
        return None  # so that jax.default_matmul_precision applies
    lhs_level, rhs_level, *_ = *levels, 0
    return _PRECISIONS[lhs_level], _PRECISIONS[rhs_level]
