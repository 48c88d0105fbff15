"""The two canonical computations that every convolution is reduced to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from flax_xla_ops._core.windows import WindowDims, tap_count
from flax_xla_ops._lowering.decisions import get_decision
from flax_xla_ops._lowering.partitioning import AutoPartitioning


@dataclass(frozen=True)
class Problem:
    """A channels-last convolution, or its gradient with respect to the kernel.

    With ``x: [batch, *size, groups*inputs]``, ``w: [*window, inputs, groups*outputs]``
    and ``y: [batch, *out, groups*outputs]``, the task is ``y`` from ``(x, w)``, or
    with ``kernel_gradient`` set, ``w``'s cotangent from ``x`` and ``y``'s cotangent.
    An input gradient is the first task with ``input_dilation`` in place of ``stride``.
    """

    kernel_gradient: bool
    batch: int
    window_dims: WindowDims
    groups: int
    inputs: int
    outputs: int
    dtype: np.dtype
    """What sums accumulate in, and the result's type."""
    partitioning: AutoPartitioning
    direct_only: bool
    """The user asked for the highest precision."""
    groups_are_examples: bool
    """``vmap`` made the groups, so they are independent computations."""

    @property
    def on_a_mesh(self) -> bool:
        return self.partitioning.devices > 1

    @property
    def taps(self) -> int:
        return tap_count(self.window_dims)

    @property
    def pixels(self) -> int:
        """Output positions over the whole batch."""
        return self.batch * math.prod(window_dim.out for window_dim in self.window_dims)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(window_dim.window for window_dim in self.window_dims)

    @property
    def input_is_dilated(self) -> bool:
        return any(window_dim.input_dilation > 1 for window_dim in self.window_dims)

    def pixel_type(self, batch: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        """Returns the output's type at one position."""
        return jax.ShapeDtypeStruct((*batch, self.groups * self.outputs), self.dtype)


Solver: TypeAlias = Callable[[jax.Array, jax.Array, Problem], jax.Array]


@dataclass(frozen=True)
class Method:
    """One way to solve both tasks of a ``Problem``."""

    name: str
    output: Solver
    kernel_gradient: Solver

    def __call__(self, x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        solve = self.kernel_gradient if problem.kernel_gradient else self.output
        return solve(x, other, problem)


class Plan(NamedTuple):
    """A method, and the reason for it that ``explain`` prints."""

    method: Method
    reason: str

    def run(self, x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        """Solves ``problem``, and records this plan as the choice for the op being lowered."""
        decision = get_decision()
        decision.algorithm, decision.reason = self.method.name, self.reason
        return self.method(x, other, problem)
