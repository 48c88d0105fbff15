"""TensorFlow's rules for arrays, constants and dtypes. Each check takes the argument's name."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops.xla._decorators import blaming

_KINDS: dict[str, tuple[Any, ...]] = {
    "numbers": (jnp.number,),
    "floats": (jnp.floating,),
    "real or complex floats": (jnp.inexact,),
    "integers": (jnp.integer,),
    "unsigned integers": (jnp.unsignedinteger,),
    "real numbers or booleans": (jnp.floating, jnp.integer, jnp.bool_),
    "booleans": (jnp.bool_,),
}


def array(name: str, value: Any, kind: str | None = None) -> jax.Array:
    """``value`` as an array. ``kind`` is a key of ``_KINDS``."""
    with blaming(name):
        x = value if isinstance(value, jax.Array) else jnp.asarray(value)  # slow on a tracer
    if kind:
        _check_kind(f"{name} has dtype", x.dtype, kind)
    return x


def array_list(name: str, values: Any) -> list[jax.Array]:
    return [array(f"{name}[{i}]", x) for i, x in enumerate(listed(name, values))]


def listed(name: str, values: Any, *, may_be_empty: bool = True) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name} is of type {type(values).__name__}. Pass a list.")
    if not values and not may_be_empty:
        raise ValueError(f"{name} is empty. Pass at least one array.")
    return list(values)


def alike(values: dict[str, Any], kind: str | None = None) -> list[jax.Array]:
    """Arrays of one dtype. Python numbers take it from the arrays beside them."""
    typed = [name for name, value in values.items() if not _is_untyped(value)]
    leader = (typed or [*values])[0]
    deciding = [leader] if typed else values
    dtype = jnp.result_type(*(array(name, values[name]) for name in deciding))
    if kind:
        _check_kind(f"{leader} has dtype", dtype, kind)
    return [of_dtype(name, value, dtype, f"as {leader} has") for name, value in values.items()]


def of_dtype(name: str, value: Any, dtype: np.dtype, why: str) -> jax.Array:
    """``value``, which must have ``dtype`` unless it is Python numbers that fit."""
    if _is_untyped(value) and not any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
        with blaming(name):
            exact = np.asarray(value)
        with np.errstate(all="ignore"):
            if jnp.issubdtype(dtype, jnp.inexact) or exact.dtype.kind == "c":
                fits = exact.dtype.kind != "c" or dtype.kind == "c"
            else:
                fits = np.array_equal(exact.astype(dtype), exact)
            if fits:
                return jnp.asarray(exact.astype(dtype))
        raise TypeError(f"{name} is {value!r}, which does not fit dtype {dtype}, {why}.")
    x = array(name, value)
    if x.dtype != dtype and not (_is_untyped(value) and jnp.result_type(x, dtype) == dtype):
        raise TypeError(f"{name} has dtype {x.dtype}. It must have dtype {dtype}, {why}.")
    return cast_to(dtype, x)


def cast_to(dtype: np.dtype, x: jax.Array) -> jax.Array:
    """``astype``, which is slow under eager differentiation even with nothing to do."""
    return x if x.dtype == dtype and not x.weak_type else x.astype(dtype)


def is_weak_scalar(x: jax.Array) -> bool:
    """Whether it stands for a Python number. ``jnp.full(3, 1.0)`` is weak too, but an array."""
    return x.weak_type and not x.ndim


def scalar(name: str, x: jax.Array) -> jax.Array:
    if x.ndim:
        raise ValueError(f"{name} has shape {x.shape}. Pass a scalar.")
    return x


def one_shape(arrays: dict[str, jax.Array]) -> tuple[int, ...]:
    (leader, first), *others = arrays.items()
    for name, x in others:
        if x.shape != first.shape:
            raise ValueError(
                f"{name} has shape {x.shape}, but {leader} has {first.shape}. Give them one shape."
            )
    return first.shape


def numbered(name: str, values: Any) -> dict[str, Any]:
    """The items of a list that may not be empty, each under its own name."""
    return {f"{name}[{i}]": x for i, x in enumerate(listed(name, values, may_be_empty=False))}


def indices(name: str, value: Any) -> jax.Array:
    """Integers that may be traced. Without 64-bit types, huge ones saturate and do not wrap."""
    if not any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
        with blaming(name):
            value = np.asarray(value, None if np.size(value) else int)
        if value.dtype.kind in "iu":
            limits = jnp.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
            value = value.clip(limits.min, limits.max)
    return array(name, value, "integers")


def constant(name: str, value: Any, shape: Sequence[int | None], least: int | None = None) -> Any:
    """Integers known while tracing, as nested tuples. ``None`` in ``shape`` is any length."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        raise TypeError(
            f"{name} is traced, but must be a constant. Pass Python integers or a NumPy array; "
            "under jit, list it in static_argnames."
        )
    found = np.array(value.tolist() if hasattr(value, "tolist") else value, object)
    if found.size == 0 and shape and shape[0] in (0, None):
        return ()
    fits = found.ndim == len(shape) and all(map(lambda a, b: b in (a, None), found.shape, shape))
    items = [x.item() if isinstance(x, np.generic | jax.Array) else x for x in found.flat]
    if not fits or not all(_is_integer(x, least) for x in items):
        sizes = " by ".join(str(size) for size in shape if size is not None)
        wanted = f"a list of {sizes} integers".replace("  ", " ") if shape else "an integer"
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} is {value!r}. Pass {wanted}{bound}.")
    return _nested(np.array(items, object).reshape(found.shape).tolist())


def ones_if_empty(name: str, value: Any, length: int) -> tuple[int, ...]:
    """Dilations."""
    given = constant(name, () if value is None else value, [None])
    return constant(name, given, [length], least=1) if given else (1,) * length


def dimension(name: str, value: Any, rank: int, *, from_end: bool = False) -> int:
    dim, least = constant(name, value, []), -rank if from_end else 0
    if not least <= dim < rank:
        raise ValueError(
            f"{name} is {dim}, but the array has rank {rank}. "
            f"Pass a dimension of at least {least} and below {rank}."
        )
    return dim % rank


def dtype_of(name: str, value: Any, kind: str | None = None) -> np.dtype:
    """A dtype of NumPy's, JAX's or TensorFlow's."""
    with blaming(name):
        if value is None:
            raise TypeError("pass a dtype, not None.")
        dtype = jnp.dtype(getattr(value, "as_numpy_dtype", value))
    if kind:
        _check_kind(f"{name} is", dtype, kind)
    return dtype


def flag(name: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}. Pass the constant True or False.")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    value = value.decode() if isinstance(value, bytes) else value
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass {' or '.join(map(repr, choices))}.")
    return value


def fitting(**arguments: Any) -> AbstractContextManager[None]:
    """Blames an error from lax on these arguments not fitting together."""
    described = (
        f"{name} of shape {x.shape}" if isinstance(x, jax.Array) else f"{name}={x!r}"
        for name, x in arguments.items()
    )
    return blaming(f"with {', '.join(described)}")


def _check_kind(subject: str, dtype: np.dtype, kind: str) -> None:
    if not any(jnp.issubdtype(dtype, allowed) for allowed in _KINDS[kind]):
        raise TypeError(f"{subject} {dtype}, but this op takes {kind}.")


def _is_untyped(value: Any) -> bool:
    return all(
        is_weak_scalar(x) if isinstance(x, jax.Array) else type(x) in (bool, int, float, complex)
        for x in jax.tree.leaves(value, is_leaf=lambda x: x is None)
    )


def _is_integer(x: Any, least: int | None) -> bool:
    if type(x) is int:
        return least is None or x >= least
    return jax.export.is_symbolic_dim(x)


def _nested(value: Any) -> Any:
    return tuple(map(_nested, value)) if isinstance(value, list) else value
