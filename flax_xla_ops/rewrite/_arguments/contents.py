"""Finding arrays and NNX state in any object, without importing Flax."""

from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core import compat

ATOMIC_TYPES = frozenset({NoneType, bool, int, str, type, FunctionType})
"""Common types that are never searched."""

# The search runs on every call, and a logger or a data loader can reach much of the process.
_MAX_OBJECT_DEPTH = 3


def is_traceable(x: object) -> bool:
    """Returns whether ``x`` is an array that JAX can trace, or a ``jax.Ref``."""
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUTMm"  # objects, strings and times
    return isinstance(x, jax.Array | jax.Ref)


def is_state(x: object) -> bool:
    """Returns whether ``x`` is a JAX array, or an NNX variable or object."""
    return compat.is_variable(x) or compat.is_nnx_object(x) or isinstance(x, jax.Array)


def is_plain_object(x: object) -> bool:
    """Returns whether ``x`` can be rebuilt from its class and its ``__dict__``."""
    return type(x).__new__ in (object.__new__, SimpleNamespace.__new__) and hasattr(x, "__dict__")


def get_members(x: object) -> Iterable[Any]:
    """Returns what a method, a ``partial`` or a plain object is built from. Others give nothing."""
    if isinstance(x, MethodType):
        return x.__func__, x.__self__
    if type(x) is partial:
        return x.func, x.args, x.keywords
    return vars(x).values() if is_plain_object(x) else ()


def contains(predicate: Callable[[Any], bool], x: object, depth: int = _MAX_OBJECT_DEPTH) -> bool:
    """Returns whether ``x`` or anything in it satisfies ``predicate``.

    ``depth`` limits the nesting of objects that are not pytrees.
    """
    if isinstance(x, dict):  # JAX would refuse keys that it cannot sort
        children: Iterable[Any] = x.values()
    elif isinstance(x, list | tuple):
        children = x
    elif predicate(x):
        return True
    elif jax.tree_util.all_leaves([x]):
        children, depth = get_members(x) if depth else (), depth - 1
    else:
        children = jax.tree.leaves(x, lambda child: child is not x)
    return any(
        contains(predicate, child, depth) for child in children if type(child) not in ATOMIC_TYPES
    )
