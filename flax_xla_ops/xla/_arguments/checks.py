"""TensorFlow's rules for arrays, lists and constants.

The module is imported as ``check``. Its functions take each argument's name, for their errors, and
most return the value in canonical form.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.types import Shape
from flax_xla_ops.xla._arguments.dtypes import cast, is_untyped
from flax_xla_ops.xla._arguments.errors import prefix_errors
from flax_xla_ops.xla._arguments.types import StaticInt, StaticInts

Item = TypeVar("Item")

# The keys appear in error messages.
_DTYPE_KINDS: dict[str, tuple[DTypeLike, ...]] = {
    "numbers": (jnp.number,),
    "floats": (jnp.floating,),
    "real or complex floats": (jnp.inexact,),
    "integers": (jnp.integer,),
    "unsigned integers": (jnp.unsignedinteger,),
    "real numbers or booleans": (jnp.floating, jnp.integer, jnp.bool_),
    "booleans": (jnp.bool_,),
}


# Arrays


def array(name: str, value: object, kind: str | None = None) -> jax.Array:
    """Returns ``value`` as an array, whose dtype must be of ``kind``, a key of ``_DTYPE_KINDS``."""
    with prefix_errors(name):
        # jnp.asarray is slow on a tracer.
        x = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if kind:
        _check_kind(f"{name} has dtype", x.dtype, kind)
    return x


def scalar(name: str, x: jax.Array) -> jax.Array:
    if x.ndim:
        raise ValueError(f"{name} has shape {x.shape}. Pass a scalar.")
    return x


def non_scalar(name: str, x: jax.Array) -> jax.Array:
    if not x.ndim:
        raise ValueError(f"{name} is a scalar. Pass an array of rank 1 or more.")
    return x


def indices(name: str, value: Any) -> jax.Array:
    """Returns integers that may be traced. Without 64-bit mode, huge ones saturate, not wrap."""
    if not _has_jax_array(value):
        with prefix_errors(name):
            value = np.asarray(value, None if np.size(value) else int)
        if value.dtype.kind in "iu":
            limits = jnp.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
            value = value.clip(limits.min, limits.max)
    return array(name, value, "integers")


def array_of_dtype(name: str, value: object, dtype: np.dtype, reason: str) -> jax.Array:
    """Returns ``value`` as an array, which must have ``dtype`` or be Python numbers that fit it."""
    if is_untyped(value) and not _has_jax_array(value):
        with prefix_errors(name):
            exact = np.asarray(value)
        with np.errstate(all="ignore"):
            if jnp.issubdtype(dtype, jnp.inexact) or exact.dtype.kind == "c":
                fits = exact.dtype.kind != "c" or dtype.kind == "c"
            else:
                fits = np.array_equal(exact.astype(dtype), exact)
            if fits:
                return jnp.asarray(exact.astype(dtype))
        raise TypeError(f"{name} is {value!r}, which does not fit dtype {dtype}, {reason}.")
    x = array(name, value)
    if x.dtype != dtype and not (is_untyped(value) and jnp.result_type(x, dtype) == dtype):
        raise TypeError(f"{name} has dtype {x.dtype}. It must have dtype {dtype}, {reason}.")
    return cast(x, dtype)


def same_dtype(values: Mapping[str, object], kind: str | None = None) -> list[jax.Array]:
    """Returns ``values`` as arrays of one dtype. Python numbers take that of the first array."""
    typed = [name for name, value in values.items() if not is_untyped(value)]
    first = (typed or [*values])[0]
    dtype = jnp.result_type(*(array(name, values[name]) for name in typed[:1] or values))
    if kind:
        _check_kind(f"{first} has dtype", dtype, kind)
    return [array_of_dtype(name, x, dtype, f"as {first} has") for name, x in values.items()]


def same_shape(arrays: Mapping[str, jax.Array]) -> Shape:
    """Returns the shape that all of ``arrays`` must have."""
    (first_name, first), *others = arrays.items()
    for name, x in others:
        if x.shape != first.shape:
            raise ValueError(
                f"{name} has shape {x.shape}, but {first_name} has {first.shape}. "
                "Give them one shape."
            )
    return first.shape


def fits_within(subject: str, sizes: Sequence[int], shape: Shape) -> None:
    """Raises unless there is one size for each dimension of ``shape``, and none exceeds it."""
    pairs = zip(sizes, shape, strict=False)
    if len(sizes) != len(shape) or any(is_static(a, b) and a > b for a, b in pairs):
        raise ValueError(f"{subject}, which does not fit in an array of shape {shape}.")


# Lists


def sequence(name: str, values: Sequence[Item]) -> list[Item]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name} is of type {type(values).__name__}. Pass a list.")
    return list(values)


def array_list(name: str, values: Sequence[object]) -> list[jax.Array]:
    return [array(f"{name}[{i}]", x) for i, x in enumerate(sequence(name, values))]


def named_items(name: str, values: Sequence[Item]) -> dict[str, Item]:
    """Returns the items of a non-empty list, under the names ``name[0]``, ``name[1]`` and so on."""
    if not sequence(name, values):
        raise ValueError(f"{name} is empty. Pass at least one array.")
    return {f"{name}[{i}]": x for i, x in enumerate(values)}


# Constants


def constant(
    name: str, value: object, shape: Sequence[int | None], minimum: int | None = None
) -> Any:
    """Returns integers that are known while tracing, as tuples nested to the depth of ``shape``.

    An empty ``shape`` asks for one integer, and ``None`` in it allows any length.
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        raise TypeError(
            f"{name} is traced, but must be a constant. Pass Python integers or a NumPy array; "
            "under jit, list it in static_argnames."
        )
    given = np.array(value.tolist() if hasattr(value, "tolist") else value, object)
    if given.size == 0 and shape and shape[0] in (0, None):
        return ()
    has_shape = given.ndim == len(shape) and all(
        expected in (size, None) for size, expected in zip(given.shape, shape, strict=True)
    )
    items = [x.item() if isinstance(x, np.generic | jax.Array) else x for x in given.flat]
    if not has_shape or not all(_is_integer(x, minimum) for x in items):
        sizes = " by ".join(str(size) for size in shape if size is not None)
        expected = f"a list of {sizes} integers".replace("  ", " ") if shape else "an integer"
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} is {value!r}. Pass {expected}{bound}.")
    return _to_tuples(np.array(items, object).reshape(given.shape).tolist())


def optional_ints(name: str, value: StaticInts | None) -> tuple[int, ...]:
    """Returns any number of constant integers. ``None`` stands for an empty list."""
    return constant(name, () if value is None else value, [None])


def dilations(name: str, value: StaticInts | None, rank: int) -> tuple[int, ...]:
    """Returns ``rank`` positive integers. An empty list stands for ones."""
    given = optional_ints(name, value)
    return constant(name, given, [rank], minimum=1) if given else (1,) * rank


def dimension(name: str, value: StaticInt, rank: int, *, allow_negative: bool = False) -> int:
    """Returns the non-negative index of one dimension of an array of ``rank``."""
    dim, minimum = constant(name, value, []), -rank if allow_negative else 0
    if not minimum <= dim < rank:
        raise ValueError(
            f"{name} is {dim}, but the array has rank {rank}. "
            f"Pass a dimension of at least {minimum} and below {rank}."
        )
    return dim % rank


def dtype(name: str, value: DTypeLike, kind: str | None = None) -> np.dtype:
    """Returns a NumPy dtype, given NumPy's, JAX's or TensorFlow's."""
    with prefix_errors(name):
        if value is None:
            raise TypeError("pass a dtype, not None.")
        result = jnp.dtype(getattr(value, "as_numpy_dtype", value))
    if kind:
        _check_kind(f"{name} is", result, kind)
    return result


def flag(name: str, value: bool) -> bool:
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}. Pass the constant True or False.")
    return bool(value)


def string(name: str, value: str | bytes) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} is {value!r}. Pass a string.")
    return value.decode() if isinstance(value, bytes) else value


def one_of(name: str, value: Any, choices: Sequence[Item]) -> Item:
    value = value.decode() if isinstance(value, bytes) else value
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass {' or '.join(map(repr, choices))}.")
    return value


def _check_kind(subject: str, dtype: np.dtype, kind: str) -> None:
    if not any(jnp.issubdtype(dtype, allowed) for allowed in _DTYPE_KINDS[kind]):
        raise TypeError(f"{subject} {dtype}, but this op takes {kind}.")


def _has_jax_array(value: object) -> bool:
    return any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))


def _is_integer(x: Any, minimum: int | None) -> bool:
    if type(x) is int:
        return minimum is None or x >= minimum
    return jax.export.is_symbolic_dim(x)


def _to_tuples(value: object) -> object:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
