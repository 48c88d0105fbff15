"""Chooses, when a program is lowered, which implementation of a primitive it gets.

The CPU runs ours. GPUs and TPUs run lax's, unless ours is needed for the result itself.
"""

from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.override import LoweringOverride
from flax_xla_ops._lowering.partitioning import (
    Implementation,
    ParallelDims,
    make_lowering_rule,
    no_parallel_dims,
)


def register_lowering(
    primitive: Primitive,
    portable: Implementation,
    parallel_dims: ParallelDims = no_parallel_dims,
    *,
    accelerator: Implementation | None = None,
) -> None:
    """Lowers one of our own primitives, on one device and on any mesh.

    Args:
        primitive: It has its type rule already.
        portable: The implementation in plain JAX.
        parallel_dims: The dimensions along which the op needs no communication.
        accelerator: Replaces ``portable`` on GPUs and TPUs.
    """
    for platform, implementation in ("cpu", portable), (None, accelerator or portable):
        rule = make_lowering_rule(implementation, parallel_dims, primitive.multiple_results)
        compat.register_lowering(primitive, rule, platform=platform)


def register_override(
    override: LoweringOverride,
    portable: Implementation,
    parallel_dims: ParallelDims = no_parallel_dims,
) -> None:
    """Lowers ``override`` to ``portable`` on the CPU, and to lax's own primitive elsewhere."""
    primitive = override.primitive
    rule = make_lowering_rule(portable, parallel_dims, primitive.multiple_results)
    compat.register_lowering(primitive, rule, platform="cpu")
    compat.register_lowering(
        primitive, compat.lower_fun(override.bind_stock, primitive.multiple_results)
    )
