"""A ``while`` primitive's parameters, with methods that run its condition and its body."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from flax_xla_ops._core.manual_axes import match_vma, varying_axes
from flax_xla_ops._core.types import PyTree

T = TypeVar("T")

State: TypeAlias = list[jax.Array]
"""The flattened values that a loop carries from step to step."""


@dataclass(frozen=True)
class TracedLoop:
    """A loop that lax has traced.

    Its operands are the condition's constants, then the body's constants, then the state.

    Attributes:
        while_loop: ``ops.while_loop``. The derivatives run their own loops with it, so that they
            can be differentiated in turn.
        checkpoints: How many states the backward pass keeps.
        cond_jaxpr: As in lax's primitive, like the remaining fields.
    """

    while_loop: Callable[..., PyTree]
    checkpoints: int
    cond_jaxpr: ClosedJaxpr
    body_jaxpr: ClosedJaxpr
    cond_nconsts: int
    body_nconsts: int

    @property
    def num_consts(self) -> int:
        return self.cond_nconsts + self.body_nconsts

    def consts_of(self, operands: Sequence[T]) -> list[T]:
        return list(operands[: self.num_consts])

    def state_of(self, operands: Sequence[T]) -> list[T]:
        return list(operands[self.num_consts :])

    def cond(self, operands: Sequence[jax.Array], state: State) -> jax.Array:
        """Evaluates the condition on ``state``, with the constants in ``operands``."""
        return jaxpr_as_fun(self.cond_jaxpr)(*operands[: self.cond_nconsts], *state)[0]

    def body(self, operands: Sequence[jax.Array], state: State) -> State:
        """Takes one step from ``state``, with the constants in ``operands``."""
        consts = operands[self.cond_nconsts : self.num_consts]
        return [jnp.asarray(x) for x in jaxpr_as_fun(self.body_jaxpr)(*consts, *state)]

    def differentiable_while(
        self, cond: Callable[[T], jax.Array], body: Callable[[T], T], init: T
    ) -> T:
        """Runs another loop, with as many checkpoints as this one has."""
        return self.while_loop(cond, body, init, checkpoints=self.checkpoints)

    def run_stock(self, *operands: jax.Array) -> State:
        cond, body = partial(self.cond, operands), partial(self.body, operands)
        return lax.while_loop(cond, body, self.state_of(operands))

    def run_counting_steps(self, operands: Sequence[jax.Array]) -> tuple[jax.Array, State]:
        """Returns the number of steps and the final state."""
        init = self.state_of(operands)
        # The count must be batched and sharded as the condition is.
        zero = self.cond(operands, init).astype("int32") * 0
        return self.differentiable_while(
            lambda carry: self.cond(operands, carry[1]),
            lambda carry: (carry[0] + 1, self.body(operands, carry[1])),
            (zero, init),
        )


def select_state(predicate: jax.Array, new: State, old: State) -> State:
    """Returns ``new`` for the examples and shards where ``predicate`` holds, and else ``old``.

    A value that is replicated over a mesh axis on which ``predicate`` varies is always new.
    """
    return [
        lax.select(*match_vma([predicate, a, b]))
        if varying_axes(predicate) <= varying_axes(a)
        else a
        for a, b in zip(new, old, strict=True)
    ]
