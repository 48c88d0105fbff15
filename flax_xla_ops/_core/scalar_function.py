"""Users' functions on scalars (reducers, comparators), as arguments for jitted code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Primitive, primitives
from jax.interpreters import partial_eval

from flax_xla_ops._core.manual_axes import match_vma, varying_axes

_MOST_COPIED_PER_ELEMENT = 8
_ELEMENTWISE = lax.add_p, lax.max_p, lax.min_p, lax.ge_p, lax.le_p, lax.gt_p, lax.lt_p


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScalarFunction:
    """A traced function. What it closes over are its leaves, and so get gradients."""

    closed_over: list[Any]
    jaxpr: Jaxpr = field(metadata={"static": True})

    @classmethod
    def trace(cls, function: Callable[..., Any], *examples: Any) -> "ScalarFunction":
        """Traces ``function`` on scalars of the types of ``examples``, which are pytrees."""
        traced = jax.make_jaxpr(function)(*jax.tree.map(_scalar_type, examples))
        if varying_axes(*traced.consts) - varying_axes(*jax.tree.leaves(examples)):
            # Its results will meet its arguments, so both must vary as its closure does.
            leaves, structure = jax.tree.flatten(examples)
            varied = match_vma(leaves, varying_axes(*traced.consts))
            return cls.trace(function, *jax.tree.unflatten(structure, varied))
        return cls(list(traced.consts), traced.jaxpr)

    @classmethod
    def trace_predicate(
        cls, name: str, function: Callable[..., Any], *examples: Any
    ) -> "ScalarFunction":
        """``trace``, for the argument called ``name``, which must return one boolean."""
        traced = cls.trace(function, *examples)
        if [(kind.shape, kind.dtype) for kind in traced.result_types] != [((), bool)]:
            found = ", ".join(kind.str_short() for kind in traced.result_types) or "nothing"
            raise TypeError(f"{name} returns {found}. It must return one boolean scalar.")
        return traced

    @property
    def argument_types(self) -> list[Any]:
        return [var.aval for var in self.jaxpr.invars]

    @property
    def result_types(self) -> list[Any]:
        return [var.aval for var in self.jaxpr.outvars]

    @property
    def primitive(self) -> Primitive | None:
        """The primitive that it is, if it does nothing but apply one to its arguments."""
        jaxpr = self.jaxpr
        while len(jaxpr.eqns) == 1 and not jaxpr.constvars:
            (eqn,) = jaxpr.eqns
            if (list(eqn.invars), list(eqn.outvars)) != (list(jaxpr.invars), list(jaxpr.outvars)):
                break
            if eqn.primitive is not primitives.jit_p:
                return eqn.primitive
            jaxpr = eqn.params["jaxpr"].jaxpr
        return None

    @property
    def reads(self) -> list[bool]:
        """Which arguments its results depend on."""
        return partial_eval.dce_jaxpr(self.jaxpr, [True] * len(self.jaxpr.outvars))[1]

    def typed(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        """Types ``values`` as varying over the ``shard_map`` axes that its arguments do."""
        return match_vma(values, varying_axes(*self.argument_types))

    def __call__(self, *arrays: jax.Array, live: jax.Array | None = None) -> list[jax.Array]:
        """Applies it elementwise to arrays of one shape, and returns its results flat.

        Where ``live`` is false the results are constants: no derivative passes, not even a NaN.
        """
        if live is None and (primitive := self.primitive) and primitive in _ELEMENTWISE:
            return [primitive.bind(*self.typed(arrays))]

        def apply(live: jax.Array | None, *scalars: jax.Array) -> list[jax.Array]:
            def guarded(x: jax.Array) -> jax.Array:
                small = isinstance(x.size, int) and x.size <= _MOST_COPIED_PER_ELEMENT
                if live is None or not small or not jnp.issubdtype(x.dtype, jnp.inexact):
                    return x
                # Devices that share x cannot each hold it back.
                shared = varying_axes(live) - varying_axes(x)
                return x if shared else jnp.where(live, x, lax.stop_gradient(x))

            closed_over = [guarded(jnp.asarray(x)) for x in self.closed_over]
            results = jax.core.eval_jaxpr(self.jaxpr, closed_over, *map(guarded, scalars))
            return list(map(guarded, self.typed([jnp.asarray(result) for result in results])))

        for _ in range(arrays[0].ndim):
            apply = jax.vmap(apply)
        return apply(live, *self.typed(arrays))


def _scalar_type(x: jax.Array) -> Any:
    kind = jax.typeof(x)
    whole = jax.NamedSharding(kind.sharding.mesh, jax.P())
    return kind.update(shape=(), sharding=whole, weak_type=False)
