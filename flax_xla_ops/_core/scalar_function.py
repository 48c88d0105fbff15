"""Traces a user's function on scalars, such as a reducer or comparator, to apply it to arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.jaxprs import get_avals
from flax_xla_ops._core.manual_axes import match_vma, varying_axes
from flax_xla_ops._core.types import Aval, PyTree

# These need no vmap to apply to arrays.
_ELEMENTWISE_PRIMITIVES = lax.add_p, lax.max_p, lax.min_p, lax.ge_p, lax.le_p, lax.gt_p, lax.lt_p
# Masking the gradient of a closed-over array copies it for every element of the arguments.
_MAX_MASKED_SIZE = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScalarFunction:
    """A function traced on scalars, as a pytree that can be passed to jitted code.

    Attributes:
        closed_over: The arrays that the function closes over. They are the pytree's leaves, so
            they get gradients.
        jaxpr: The function, with flattened arguments and results.
    """

    closed_over: list[jax.Array]
    jaxpr: Jaxpr = field(metadata={"static": True})

    @classmethod
    def trace(cls, function: Callable[..., PyTree], *examples: PyTree) -> "ScalarFunction":
        """Traces ``function`` on scalars with the dtypes and pytree structure of ``examples``."""
        traced = jax.make_jaxpr(function)(*jax.tree.map(_to_scalar_aval, examples))
        leaves, treedef = jax.tree.flatten(examples)
        closure_axes = varying_axes(*traced.consts)
        if closure_axes - varying_axes(*leaves):
            # Results are fed back as arguments, so both must vary wherever the closure does.
            varying = jax.tree.unflatten(treedef, match_vma(leaves, closure_axes))
            return cls.trace(function, *varying)
        return cls(list(traced.consts), traced.jaxpr)

    @classmethod
    def trace_predicate(
        cls, name: str, function: Callable[..., PyTree], *examples: PyTree
    ) -> "ScalarFunction":
        """Traces the argument called ``name``, and checks that it returns one boolean."""
        traced = cls.trace(function, *examples)
        if [(aval.shape, aval.dtype) for aval in traced.out_avals] != [((), bool)]:
            found = ", ".join(aval.str_short() for aval in traced.out_avals) or "nothing"
            raise TypeError(f"{name} returns {found}. It must return one boolean scalar.")
        return traced

    def __call__(self, *arrays: jax.Array, where: jax.Array | None = None) -> list[jax.Array]:
        """Applies the function elementwise, and returns its flattened results.

        Args:
            *arrays: The flattened arguments, all of one shape.
            where: A mask of that shape. Where it is false, no derivative passes through the
                function, not even a NaN.
        """
        if where is None and (primitive := self.primitive) and primitive in _ELEMENTWISE_PRIMITIVES:
            return [primitive.bind(*self.match_vma(arrays))]

        def apply(where: jax.Array | None, *scalars: jax.Array) -> list[jax.Array]:
            closed_over = [_mask_gradient(jnp.asarray(x), where) for x in self.closed_over]
            arguments = [_mask_gradient(x, where) for x in scalars]
            results = compat.eval_jaxpr(self.jaxpr, closed_over, *arguments)
            return [
                _mask_gradient(y, where) for y in self.match_vma(list(map(jnp.asarray, results)))
            ]

        for _ in range(arrays[0].ndim):
            apply = jax.vmap(apply)
        return apply(where, *self.match_vma(arrays))

    def match_vma(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        """Casts ``values`` to vary over the manual axes that the function's arguments do."""
        return match_vma(values, varying_axes(*self.in_avals))

    @property
    def in_avals(self) -> list[Aval]:
        """The avals of the flattened arguments."""
        return get_avals(self.jaxpr.invars)

    @property
    def out_avals(self) -> list[Aval]:
        """The avals of the flattened results."""
        return get_avals(self.jaxpr.outvars)

    @property
    def used_arguments(self) -> list[bool]:
        """For each argument, whether any result depends on it."""
        return compat.dce_jaxpr(self.jaxpr, [True] * len(self.jaxpr.outvars))[1]

    @property
    def primitive(self) -> Primitive | None:
        """The one primitive that the function applies to its arguments, if it does nothing else."""
        jaxpr = self.jaxpr
        while len(jaxpr.eqns) == 1 and not jaxpr.constvars:
            (eqn,) = jaxpr.eqns
            if (list(eqn.invars), list(eqn.outvars)) != (list(jaxpr.invars), list(jaxpr.outvars)):
                break
            if (body := compat.get_jit_body(eqn)) is None:
                return eqn.primitive
            jaxpr = body
        return None


def _to_scalar_aval(x: jax.Array) -> Aval:
    aval = jax.typeof(x)
    replicated = jax.NamedSharding(aval.sharding.mesh, jax.P())
    return aval.update(shape=(), sharding=replicated, weak_type=False)


def _mask_gradient(x: jax.Array, where: jax.Array | None) -> jax.Array:
    """Returns ``x``, but stops its gradient unless the scalar ``where`` is true."""
    is_small = isinstance(x.size, int) and x.size <= _MAX_MASKED_SIZE
    if where is None or not is_small or not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    if varying_axes(where) - varying_axes(x):  # devices that share x cannot each mask it
        return x
    return jnp.where(where, x, lax.stop_gradient(x))
