"""Finding arrays and NNX state in any object, without importing Flax."""

from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.pytrees import is_variable

ATOMS = frozenset({NoneType, bool, int, str, type, FunctionType})
"""Common types that hold nothing."""

# The search runs on every call, and a logger or a data loader leads on to much of the process.
_MOST_NESTED_OBJECTS = 3


def is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUTMm"
    return isinstance(x, jax.Array | jax.Ref)


def is_nnx_object(x: Any) -> bool:
    """Modules, optimizers and ``Rngs``, whether or not their class is a pytree."""
    return type(type(x)).__module__.startswith("flax.nnx") and not is_variable(x)


def is_state(x: Any) -> bool:
    return is_variable(x) or is_nnx_object(x) or isinstance(x, jax.Array)


def is_plain(x: Any) -> bool:
    """Whether an object's attributes are all that there is to it."""
    return type(x).__new__ in (object.__new__, SimpleNamespace.__new__) and hasattr(x, "__dict__")


def parts(x: Any) -> Iterable[Any]:
    """What an object that is no pytree holds, if a copy of it can be made from that."""
    if isinstance(x, MethodType):
        return x.__func__, x.__self__
    if type(x) is partial:
        return x.func, x.args, x.keywords
    return vars(x).values() if is_plain(x) else ()


def holds(is_wanted: Callable[[Any], bool], x: Any, depth: int = _MOST_NESTED_OBJECTS) -> bool:
    if isinstance(x, dict):  # JAX would refuse keys that it cannot sort
        children: Iterable[Any] = x.values()
    elif isinstance(x, list | tuple):
        children = x
    elif is_wanted(x):
        return True
    elif jax.tree_util.all_leaves([x]):
        children, depth = parts(x) if depth else (), depth - 1
    else:
        children = jax.tree.leaves(x, lambda child: child is not x)
    return any(holds(is_wanted, child, depth) for child in children if type(child) not in ATOMS)
