"""Chooses, when a program is lowered, which implementation of a primitive it gets.

- On the CPU, operands that XLA need not partition go to a generated kernel.
- Otherwise the CPU runs the portable implementation. So does a program that is being exported,
  which must run without this library, and an op that no kernel takes.
- GPUs and TPUs run lax's program, unless ours is needed for the result itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.override import LoweringOverride
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._lowering.codegen.ffi import is_layout_known
from flax_xla_ops._lowering.codegen.target import get_target
from flax_xla_ops._lowering.partitioning import (
    UNPARTITIONED,
    AutoPartitioning,
    Implementation,
    ParallelDims,
    make_lowering_rule,
    no_parallel_dims,
)

KernelImplementation: TypeAlias = Callable[..., PyTree | None]
"""``kernel(*operands, target, **params)``, which returns ``None`` if no kernel takes them."""


def register_lowering(
    primitive: Primitive,
    portable: Implementation,
    parallel_dims: ParallelDims = no_parallel_dims,
    *,
    kernel: KernelImplementation | None = None,
    accelerator: Implementation | None = None,
) -> None:
    """Lowers one of our own primitives, on one device and on any mesh.

    Args:
        primitive: It has its type rule already.
        portable: The implementation in plain JAX.
        parallel_dims: The dimensions along which the op needs no communication.
        kernel: Replaces ``portable`` wherever a generated kernel can run.
        accelerator: Replaces ``portable`` on GPUs and TPUs.
    """
    _register_for_cpu(primitive, portable, parallel_dims, kernel)
    rule = make_lowering_rule(accelerator or portable, parallel_dims, primitive.multiple_results)
    compat.register_lowering(primitive, rule)


def register_override(
    override: LoweringOverride,
    portable: Implementation,
    parallel_dims: ParallelDims = no_parallel_dims,
    *,
    kernel: KernelImplementation | None = None,
) -> None:
    """Like ``register_lowering``, but GPUs and TPUs get lax's own primitive."""
    primitive = override.primitive
    _register_for_cpu(primitive, portable, parallel_dims, kernel)
    compat.register_lowering(
        primitive, compat.lower_fun(override.bind_stock, primitive.multiple_results)
    )


def _register_for_cpu(
    primitive: Primitive,
    portable: Implementation,
    parallel_dims: ParallelDims,
    kernel: KernelImplementation | None,
) -> None:
    def rule(ctx: compat.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        is_exported = compat.is_lowering_for_export(ctx)
        implementation = partial(run_on_cpu, portable, None if is_exported else kernel)
        lower = make_lowering_rule(implementation, parallel_dims, primitive.multiple_results)
        return lower(ctx, *operands, **params)

    # A cached rule is lowered in a function of its own, which would hide its operands' producers.
    compat.register_lowering(primitive, rule, platform="cpu", cacheable=kernel is None)


def run_on_cpu(
    portable: Implementation,
    kernel: KernelImplementation | None,
    *operands: jax.Array,
    partitioning: AutoPartitioning,
    **params: Any,
) -> PyTree:
    """Calls ``kernel`` if it can run here and takes these operands, and otherwise ``portable``."""
    if kernel and partitioning == UNPARTITIONED and (target := get_target()) and is_layout_known():
        result = kernel(*operands, target=target, **params)
        if result is not None:
            return result
    return portable(*operands, partitioning=partitioning, **params)
