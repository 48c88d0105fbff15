"""``accelerate``, and the callable that it returns."""

import copy
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, Generic, TypeAlias, TypeVar

import jax
from jax.sharding import Mesh

from flax_xla_ops._core import compat
from flax_xla_ops.rewrite._arguments.contents import is_traceable
from flax_xla_ops.rewrite._arguments.flatten import (
    CallDef,
    FlatOutput,
    Flattener,
    run_on_copies,
    write_back,
)
from flax_xla_ops.rewrite._report import Report, make_report
from flax_xla_ops.rewrite._rules import REWRITER

Result = TypeVar("Result")

_Runner: TypeAlias = Callable[..., FlatOutput]
"""Takes a ``CallDef`` and the call's arrays, and runs the rewritten call."""


def accelerate(fn: Callable[..., Result]) -> "Accelerated[Result]":
    """Returns ``fn`` with its convolutions, pools, sorts and tiny matmuls swapped for tuned ones.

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

    Raises:
        TypeError: If ``fn`` is not callable.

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
    """A function whose stock primitives are swapped for tuned ones, as ``accelerate`` returns it.

    It has the name, docstring and signature of ``fn``, and binds as a method if ``fn`` does.

    Args:
        fn: As in ``accelerate``.

    Examples:
        >>> fast_sort = accelerate(jnp.sort)
        >>> print(fast_sort.__name__, fast_sort(jnp.array([3, 1, 2])))
        sort [1 2 3]
    """

    def __init__(self, fn: Callable[..., Result]) -> None:
        # A callable object's attributes are its state, and a copy of them would go stale.
        update_wrapper(self, fn, updated=("__dict__",) if isinstance(fn, FunctionType) else ())
        self._fn = fn
        self._run = _make_runner_reusing_jit() if _is_jitted(fn) else _make_runner_with_new_jit()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        """Calls the rewritten function, and copies its updates back to the arguments.

        Args:
            *args: As in ``fn``.
            **kwargs: As in ``fn``.

        Returns:
            What ``fn`` returns.

        Raises:
            ValueError: If ``fn`` changes an argument in a way that cannot be copied back.
        """
        flat = Flattener()
        call_def = flat.flatten_call(self._fn, args, kwargs)
        return write_back(flat, *self._run(call_def, *flat.arrays))

    def report(self, /, *args: Any, **kwargs: Any) -> Report:
        """Lists what a call would swap and leave. Nothing runs, and no argument changes.

        Args:
            *args: As in ``fn``. A ``jax.ShapeDtypeStruct`` may stand for any array.
            **kwargs: Likewise.

        Returns:
            A ``Report``, which prints as a table.

        Examples:
            >>> report = accelerate(jnp.sort).report(jax.ShapeDtypeStruct((100,), "float32"))
            >>> [(entry.op, entry.shapes) for entry in report.swapped]
            [('sort', ((100,),))]
        """
        flat = Flattener(is_traced=lambda x: is_traceable(x) or type(x) is jax.ShapeDtypeStruct)
        call_def = flat.flatten_call(self._fn, args, kwargs)
        return make_report(jax.make_jaxpr(partial(run_on_copies, call_def))(*flat.arrays).jaxpr)

    def __get__(self, instance: object, owner: type | None = None) -> "Accelerated[Result]":
        if instance is None or not hasattr(type(self._fn), "__get__"):
            return self
        bound = copy.copy(self)  # shares this object's compiled programs
        vars(bound).update(dict.fromkeys(("_fn", "__wrapped__"), MethodType(self._fn, instance)))
        return bound

    def __repr__(self) -> str:
        return f"accelerate({self._fn!r})"


def _is_jitted(fn: Callable[..., Any]) -> bool:
    while isinstance(fn, partial | MethodType):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    return isinstance(fn, jax.stages.Wrapped | Accelerated)


def _make_runner_with_new_jit() -> _Runner:
    """Returns a new jitted function each time, so that what JAX caches for it is freed with it."""

    @partial(jax.jit, static_argnums=0)
    def accelerated(call_def: CallDef, *arrays: jax.Array) -> FlatOutput:
        return _run_rewritten(call_def, *arrays)

    return accelerated


def _make_runner_reusing_jit() -> _Runner:
    """Returns a runner that keeps the function's own ``jit`` outermost, and so its donations."""

    # This is only traced, never run: jit serves to cache the trace.
    @partial(jax.jit, static_argnums=(0, 1))
    def stock(_mesh: Mesh, call_def: CallDef, *arrays: jax.Array) -> FlatOutput:
        return run_on_copies(call_def, *arrays)

    def run(call_def: CallDef, *arrays: jax.Array) -> FlatOutput:
        with compat.eval_context():
            mesh = jax.sharding.get_mesh()  # part of the cache key, as a trace names its devices
        traced = stock.trace(mesh, call_def, *arrays)
        closed_jaxpr = traced.jaxpr
        if len(closed_jaxpr.in_avals) != len(arrays):  # the function closes over tracers
            return _run_rewritten(call_def, *arrays)
        results = compat.eval_jaxpr(REWRITER(closed_jaxpr.jaxpr), closed_jaxpr.consts, *arrays)
        return compat.unflatten_outputs(traced, results)

    return run


def _run_rewritten(call_def: CallDef, *arrays: jax.Array) -> FlatOutput:
    return REWRITER.call(partial(run_on_copies, call_def), *arrays)
