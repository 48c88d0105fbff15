"""Chooses, when a program is lowered, which implementation of a primitive it gets.

- On the CPU, operands that XLA need not partition go to a generated kernel.
- Otherwise the CPU runs the portable implementation. So does a program that is being exported,
  which must run without this library, and an op that no kernel takes.
- GPUs and TPUs run lax's program, unless ours is needed for the result itself.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias, cast

import jax
from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.override import LoweringOverride
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.types import Aval, PyTree
from flax_xla_ops._lowering.codegen.ffi import is_layout_known
from flax_xla_ops._lowering.codegen.target import get_target
from flax_xla_ops._lowering.decisions import Decision, Path, decide, get_decision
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

_Rule: TypeAlias = Callable[..., Any]

NOT_THE_CPU = "only the CPU is tuned"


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
    on_cpu = _make_cpu_rule(primitive, portable, parallel_dims, kernel)
    lower = make_lowering_rule(accelerator or portable, parallel_dims, primitive.multiple_results)
    elsewhere = _make_accelerator_rule(primitive, lower, "stock" if accelerator else "portable")
    (_register_fusing_rules if kernel else _register_rules)(primitive, on_cpu, elsewhere)


def register_override(
    override: LoweringOverride,
    portable: Implementation,
    parallel_dims: ParallelDims = no_parallel_dims,
    *,
    kernel: KernelImplementation | None = None,
) -> None:
    """Like ``register_lowering``, but GPUs and TPUs get lax's own primitive."""
    primitive = override.primitive
    on_cpu = _make_cpu_rule(primitive, portable, parallel_dims, kernel)
    lower = compat.lower_fun(override.bind_stock, primitive.multiple_results)
    elsewhere = _make_accelerator_rule(primitive, lower, "stock")
    (_register_fusing_rules if kernel else _register_rules)(primitive, on_cpu, elsewhere)


def _register_rules(primitive: Primitive, on_cpu: _Rule, elsewhere: _Rule) -> None:
    compat.register_lowering(primitive, on_cpu, platform="cpu")
    compat.register_lowering(primitive, elsewhere)


def _register_fusing_rules(primitive: Primitive, on_cpu: _Rule, elsewhere: _Rule) -> None:
    """Lowers in place on the CPU, because a cached rule cannot see its operands' producers.

    JAX fails on an uncached primitive that has several rules when it exports for several
    platforms. So this one has a single rule, and leaves all but the CPU alone to a cached copy.
    """
    cached = Primitive(primitive.name)
    cached.multiple_results = primitive.multiple_results
    cached.def_effectful_abstract_eval(primitive.abstract_eval)
    _register_rules(cached, on_cpu, elsewhere)
    lower_cached = compat.lower_fun(cached.bind, primitive.multiple_results)

    def rule(ctx: compat.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        lower = on_cpu if compat.get_lowering_platforms(ctx) == ("cpu",) else lower_cached
        return lower(ctx, *operands, **params)

    compat.register_lowering(primitive, rule, cacheable=False)


def _make_accelerator_rule(primitive: Primitive, lower: _Rule, path: Path) -> _Rule:
    def rule(ctx: compat.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        with _start_decision(primitive, ctx) as decision:
            decision.path, decision.obstacle = path, NOT_THE_CPU
            return lower(ctx, *operands, **params)

    return rule


def _make_cpu_rule(
    primitive: Primitive,
    portable: Implementation,
    parallel_dims: ParallelDims,
    kernel: KernelImplementation | None,
) -> _Rule:
    def rule(ctx: compat.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        is_exported = compat.is_lowering_for_export(ctx)
        implementation = partial(run_on_cpu, portable, kernel, is_exported=is_exported)
        lower = make_lowering_rule(implementation, parallel_dims, primitive.multiple_results)
        with _start_decision(primitive, ctx):
            return lower(ctx, *operands, **params)

    return rule


def _start_decision(
    primitive: Primitive, ctx: compat.LoweringRuleContext
) -> AbstractContextManager[Decision]:
    operands, results = (cast(Sequence[Aval], avals) for avals in (ctx.avals_in, ctx.avals_out))
    return decide(primitive.name.removeprefix("tuned_"), operands, results)


def run_on_cpu(
    portable: Implementation,
    kernel: KernelImplementation | None,
    *operands: jax.Array,
    partitioning: AutoPartitioning,
    is_exported: bool = False,
    **params: Any,
) -> PyTree:
    """Calls ``kernel`` if it can run here and takes these operands, and otherwise ``portable``."""
    decision = get_decision()
    if kernel is None:
        decision.obstacle = "this op has no kernel"
    elif obstacle := _find_obstacle(operands, partitioning, is_exported):
        decision.obstacle = obstacle
    elif (result := kernel(*operands, target=get_target(), **params)) is not None:
        decision.path = "kernel"
        return result
    elif not decision.obstacle:  # the kernel may have given a more exact one
        decision.obstacle = f"no kernel takes {operands[0].dtype} with these shapes and arguments"
    return portable(*operands, partitioning=partitioning, **params)


def _find_obstacle(
    operands: Sequence[jax.Array], partitioning: AutoPartitioning, is_exported: bool
) -> str | None:
    """Returns why no kernel can run here, whatever the op."""
    if is_exported:
        return "an exported program must run without this library"
    if not all(is_static(*x.shape) for x in operands):
        return "a size is symbolic"
    if partitioning != UNPARTITIONED:
        return "XLA partitions it, over Auto axes or along a dimension that needs communication"
    if get_target() is None:
        return "kernels do not support this CPU or operating system"
    if not is_layout_known():
        return "kernels do not support this version of jaxlib"
    return None
