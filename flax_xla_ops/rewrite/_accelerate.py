"""``accelerate``."""

import copy
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, Generic, TypeVar

import jax

from flax_xla_ops.rewrite._arguments import flatten
from flax_xla_ops.rewrite._arguments.contents import is_array
from flax_xla_ops.rewrite._report import Report, report_on
from flax_xla_ops.rewrite._rules import SWAP

Result = TypeVar("Result")


def accelerate(fn: Callable[..., Result]) -> "Accelerated[Result]":
    """``fn``, with its convolutions, pools, sorts and tiny products swapped for the tuned ones.

    It reaches into nested ``jit``, loops, branches, ``checkpoint``, custom derivative rules
    and ``shard_map``, and recognises gradients, so ``fn`` may be a whole training step. The
    result is compiled on its first call, and works under every JAX transformation.

    Arrays among the arguments are traced, and everything else is static. Updates to NNX
    modules, optimizers and ``Rngs`` reach the caller. As with ``jax.jit``, what ``fn`` closes
    over is compiled in, so pass a model that changes as an argument.

    Args:
        fn: A function, a method or an NNX module. One that ``jax.jit`` or ``nnx.jit`` has
            wrapped keeps its static arguments, shardings and donations.

    Returns:
        A function like ``fn``. Its ``report`` method lists what is swapped and what is left.

    Examples:
        >>> fast = accelerate(lambda x, k: jax.lax.top_k(x, k)[0])
        >>> print(fast(jnp.array([1.0, 5.0, 3.0]), 2))
        [5. 3.]
        >>> [entry.op for entry in fast.report(jnp.ones(3), 2).swapped]
        ['top_k']
    """
    if not callable(fn):
        raise TypeError(f"fn is {fn!r}. Pass the function itself: accelerate(fn)(*args).")
    return Accelerated(fn)


class Accelerated(Generic[Result]):
    """What ``accelerate`` returns."""

    def __init__(self, fn: Callable[..., Result]) -> None:
        # An object's attributes are its state, of which a copy would go stale.
        update_wrapper(self, fn, updated=("__dict__",) if isinstance(fn, FunctionType) else ())
        self._fn = fn
        self._run = _keeping_its_jit() if _is_jitted(fn) else _compiled()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        call = flatten.Reader()
        layout = call.layout((self._fn, args, tuple(kwargs.items())))
        return flatten.finish(call, *self._run(layout, *call.arrays))

    def report(self, /, *args: Any, **kwargs: Any) -> Report:
        """Lists what this call would swap and leave. Nothing runs, and no argument changes.

        A ``jax.ShapeDtypeStruct`` may stand for any array.
        """
        call = flatten.Reader(is_traced=lambda x: is_array(x) or type(x) is jax.ShapeDtypeStruct)
        layout = call.layout((self._fn, args, tuple(kwargs.items())))
        return report_on(jax.make_jaxpr(partial(flatten.run, layout))(*call.arrays).jaxpr)

    def __get__(self, instance: Any, owner: Any = None) -> "Accelerated[Result]":
        if instance is None or not hasattr(type(self._fn), "__get__"):
            return self
        bound = copy.copy(self)
        vars(bound).update(dict.fromkeys(("_fn", "__wrapped__"), MethodType(self._fn, instance)))
        return bound

    def __repr__(self) -> str:
        return f"accelerate({self._fn!r})"


def _swapping(layout: flatten.Layout, *arrays: Any) -> Any:
    return SWAP.call(partial(flatten.run, layout), *arrays)


def _compiled() -> Callable[..., Any]:
    """A new function each time, so that what JAX caches for it is freed with it."""

    @partial(jax.jit, static_argnums=0)
    def accelerated(layout: flatten.Layout, *arrays: Any) -> Any:
        return _swapping(layout, *arrays)

    return accelerated


def _keeping_its_jit() -> Callable[..., Any]:
    """Runs the function's own ``jit``, which inside another would lose its donations."""

    @partial(jax.jit, static_argnums=(0, 1))
    def stock(_mesh: Any, layout: flatten.Layout, *arrays: Any) -> Any:
        return flatten.run(layout, *arrays)

    def run(layout: flatten.Layout, *arrays: Any) -> Any:
        with jax.core.eval_context():
            mesh = jax.sharding.get_mesh()  # the trace names its devices
        traced = stock.trace(mesh, layout, *arrays)
        program = traced.jaxpr
        if len(program.in_avals) != len(arrays):  # it closes over tracers
            return _swapping(layout, *arrays)
        results = jax.core.eval_jaxpr(SWAP(program.jaxpr), program.consts, *arrays)
        return traced.out_tree.unflatten(results)

    return run


def _is_jitted(fn: Any) -> bool:
    while isinstance(fn, partial | MethodType):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    return isinstance(fn, jax.stages.Wrapped | Accelerated)
