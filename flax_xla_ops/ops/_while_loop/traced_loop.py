"""A loop once lax has traced it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

State = list[jax.Array]


@dataclass(frozen=True)
class Loop:
    """lax's loop. Its operands are what the two functions close over, then the state."""

    while_loop: Callable[..., Any]
    """Runs the loops of its derivatives, so that they can be differentiated in turn."""
    checkpoints: int
    cond_jaxpr: ClosedJaxpr
    body_jaxpr: ClosedJaxpr
    cond_nconsts: int
    body_nconsts: int

    @property
    def closed_over(self) -> int:
        """How many operands come before the state."""
        return self.cond_nconsts + self.body_nconsts

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        a, b = self.cond_nconsts, self.closed_over
        return list(operands[:a]), list(operands[a:b]), list(operands[b:])

    def goes_on(self, operands: Sequence[Any], state: State) -> jax.Array:
        return jaxpr_as_fun(self.cond_jaxpr)(*self.split(operands)[0], *state)[0]

    def step(self, operands: Sequence[Any], state: State) -> State:
        return list(
            map(jnp.asarray, jaxpr_as_fun(self.body_jaxpr)(*self.split(operands)[1], *state))
        )

    @property
    def run(self) -> Callable[..., Any]:
        return partial(self.while_loop, checkpoints=self.checkpoints)

    def stock(self, *operands: Any) -> State:
        goes_on, step = partial(self.goes_on, operands), partial(self.step, operands)
        return lax.while_loop(goes_on, step, self.split(operands)[2])

    def counted(self, operands: Sequence[Any]) -> tuple[jax.Array, State]:
        """How many steps it takes, and its last state."""
        first = self.split(operands)[2]
        zero = self.goes_on(operands, first).astype("int32") * 0  # placed as the condition is
        return self.run(
            lambda at: self.goes_on(operands, at[1]),
            lambda at: (at[0] + 1, self.step(operands, at[1])),
            (zero, first),
        )
