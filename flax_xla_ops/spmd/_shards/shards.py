"""``Shards``, which stands for one local array on each device, and how to compute on it."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._core.meshes import colocate
from flax_xla_ops._core.types import PyTree, Shape
from flax_xla_ops.spmd._shards.context import (
    ShardContext,
    TraceFlags,
    get_shard_context,
    merge_contexts,
    use_shard_context,
)
from flax_xla_ops.spmd._shards.shard_map import safe_shard_map

_ADVICE = "call it through spmd.per_shard, or on the result of spmd.shard_to_full"


class _AdviceInRepr(type):
    """Puts advice into JAX's errors, which quote the type of an invalid argument.

    A ``__jax_array__`` that raises could give the same advice, but would break ``array * shards``.
    """

    def __repr__(cls) -> str:
        return f"<class 'Shards', which is one array on each device: {_ADVICE}>"


def _lift(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    """Returns a method of ``Shards`` that applies ``function`` to the local arrays."""

    def method(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = jax.tree.flatten((args[::-1] if reflected else args, kwargs), is_shards)

        def call_locally(values: list[Any]) -> Any:
            args, kwargs = jax.tree.unflatten(treedef, values)
            return function(*args, **kwargs)

        return run_on_shards(call_locally, leaves, find_common_context(leaves))

    return method


def _lift_method(name: str) -> Callable[..., Any]:
    return _lift(lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs))


def _lift_binary(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the method for a binary operator, and its reflected method."""
    return _lift(function), _lift(function, reflected=True)


@jax.tree_util.register_pytree_node_class
class Shards(metaclass=_AdviceInRepr):
    """One local array on each device, as ``full_to_shard`` returns it. It is a pytree.

    Operators, indexing, ``astype``, ``reshape``, ``transpose``, ``sum``, ``mean``, ``max`` and
    ``min`` act on each local array, and so do the ``xla_*`` ops, the collectives and our layers.
    Call any other function through ``per_shard``.

    Attributes:
        stacked: All of the local arrays, with one more trailing dimension for each of ``axes``.
            These come last so that ``vmap`` and ``scan`` see the local dimensions first.
        axes: The mesh axes over which the local arrays may vary.
        context: The library's record of the mesh, and of how the full arrays were split and padded.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     2 * spmd.full_to_shard(jnp.ones((8, 3)), jax.P("data"))
        Shards(float32[2, 3] on each device, varying over ('data',))
    """

    def __init__(self, stacked: PyTree, axes: tuple[str, ...], context: ShardContext) -> None:
        self.stacked, self.axes, self.context = stacked, axes, context

    def tree_flatten(self) -> tuple[tuple[PyTree], tuple[tuple[str, ...], ShardContext]]:
        """Returns ``stacked`` as the only leaf, and the other attributes as static data."""
        return (self.stacked,), (self.axes, self.context)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[tuple[str, ...], ShardContext], leaves: Sequence[PyTree]
    ) -> "Shards":
        """Rebuilds ``Shards`` from the two results of ``tree_flatten``."""
        return cls(leaves[0], *static)

    @property
    def shape(self) -> Shape:
        """The shape of each local array."""
        return self.stacked.shape[: self.ndim]

    @property
    def ndim(self) -> int:
        """The rank of each local array."""
        return self.stacked.ndim - len(self.axes)

    @property
    def size(self) -> int:
        """The number of elements in each local array."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the local arrays."""
        return self.stacked.dtype

    @property
    def T(self) -> "Shards":
        """The transpose of each local array."""
        return self.transpose()

    def __repr__(self) -> str:
        if not hasattr(self.stacked, "shape"):
            return f"Shards({self.stacked!r})"
        varying = f", varying over {self.axes}" if self.axes else ""
        return f"Shards({self.dtype}{list(self.shape)} on each device{varying})"

    def __len__(self) -> int:
        return range(*self.shape[:1]).stop  # A scalar raises TypeError, as in NumPy.

    def __iter__(self) -> Iterator["Shards"]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.axes or isinstance(self.stacked, jax.core.Tracer):
            raise TypeError(f"This function takes one array, not {self}: {_ADVICE}.")
        return np.asarray(self.stacked, dtype, copy=copy)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no single truth value. Use lax.cond inside spmd.per_shard.")

    __array_ufunc__ = None  # Makes NumPy's operators defer to these.
    __add__, __radd__ = _lift_binary(operator.add)
    __sub__, __rsub__ = _lift_binary(operator.sub)
    __mul__, __rmul__ = _lift_binary(operator.mul)
    __truediv__, __rtruediv__ = _lift_binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _lift_binary(operator.floordiv)
    __mod__, __rmod__ = _lift_binary(operator.mod)
    __pow__, __rpow__ = _lift_binary(operator.pow)
    __matmul__, __rmatmul__ = _lift_binary(operator.matmul)
    __and__, __rand__ = _lift_binary(operator.and_)
    __or__, __ror__ = _lift_binary(operator.or_)
    __xor__, __rxor__ = _lift_binary(operator.xor)
    __lshift__, __rlshift__ = _lift_binary(operator.lshift)
    __rshift__, __rrshift__ = _lift_binary(operator.rshift)
    __lt__, __gt__ = _lift_binary(operator.lt)
    __le__, __ge__ = _lift_binary(operator.le)
    __eq__, __ne__ = _lift(operator.eq), _lift(operator.ne)
    __neg__, __pos__ = _lift(operator.neg), _lift(operator.pos)
    __abs__, __invert__ = _lift(operator.abs), _lift(operator.invert)
    __getitem__ = _lift(operator.getitem)
    astype, reshape, transpose = (
        _lift_method("astype"),
        _lift_method("reshape"),
        _lift_method("transpose"),
    )
    sum, mean, max, min = (
        _lift_method("sum"),
        _lift_method("mean"),
        _lift_method("max"),
        _lift_method("min"),
    )


def is_shards(x: Any) -> bool:
    return isinstance(x, Shards)


def squeeze_size_one_axes(x: Shards) -> Shards:
    """Drops the mesh axes of size 1 from ``x.axes``, since nothing can vary over them."""
    sizes = x.context.mesh.shape
    dims = [x.ndim + i for i, axis in enumerate(x.axes) if sizes[axis] == 1]
    if not dims:
        return x
    axes = tuple(axis for axis in x.axes if sizes[axis] > 1)
    return Shards(lax.squeeze(x.stacked, dims), axes, x.context)


def find_common_context(leaves: Sequence[Any]) -> ShardContext:
    """Merges the contexts of the ``Shards`` among ``leaves``, or raises if their meshes differ."""
    contexts = [x.context for x in leaves if is_shards(x)]
    meshes = [context.mesh for context in contexts if not context.mesh.empty]
    if not (current := jax.sharding.get_abstract_mesh()).empty:
        meshes.append(current)
    if len(set(meshes)) > 1:
        if current.manual_axes:
            raise ValueError(
                "This per-shard code uses Shards that were made outside it. "
                "Pass them to per_shard as arguments."
            )
        raise ValueError(
            f"These Shards and the current mesh do not agree: {set(meshes)}. "
            "Call shard_to_full under the mesh that made them."
        )
    unsplit = [d for context in contexts if context.mesh.empty for d in context.sharded_dims]
    if meshes and unsplit:
        raise ValueError(
            f"An array was to be split along {unsplit[0].axes} when there was no mesh, and is now "
            "used with one. Enter the mesh with jax.set_mesh before calling full_to_shard."
        )
    return merge_contexts(meshes[0] if meshes else current, contexts)


def run_on_shards(
    function: Callable[[list[Any]], PyTree], leaves: Sequence[Any], context: ShardContext
) -> PyTree:
    """Calls ``function(leaves)`` on each device, and wraps the arrays it returns as ``Shards``.

    ``Shards`` arrive as their local array, and JAX arrays replicated. Anything else is static.
    """
    operands: dict[int, Shards] = {
        i: x if isinstance(x, Shards) else Shards(x, (), context)
        for i, x in enumerate(leaves)
        if isinstance(x, Shards | jax.Array)
    }
    # Only tracing shows which axes each output varies over, so the body fills these two lists.
    # That works because shard_map reads out_specs after it has called the body
    # (test_shard_map_reads_out_specs_after_tracing).
    out_specs: list[jax.P] = []
    output_builders: list[Callable[[list[jax.Array]], PyTree]] = []

    def body(*stacks: jax.Array) -> list[jax.Array]:
        values = list(leaves)
        for (i, operand), stack in zip(operands.items(), stacks, strict=True):
            values[i] = lax.squeeze(stack, range(operand.ndim, stack.ndim))
        with use_shard_context(inner := _nest_in_current_context(context)):
            results, treedef = jax.tree.flatten(function(values))
        arrays = {i: jnp.asarray(y) for i, y in enumerate(results) if _is_array_like(y)}
        axes = {i: context.sort_axes(context.manual & varying_axes(y)) for i, y in arrays.items()}
        out_specs.extend(stacked_spec(y.ndim, axes[i]) for i, y in arrays.items())

        def build_output(stacks: list[jax.Array]) -> PyTree:
            with_halos = replace(context, halos=context.halos | inner.flags.halos)
            for (i, y), stack in zip(arrays.items(), stacks, strict=True):
                results[i] = Shards(stack, axes[i], _prune_context(with_halos, axes[i], y))
            return jax.tree.unflatten(treedef, results)

        output_builders.append(build_output)
        return [add_stack_dims(y, axes[i]) for i, y in arrays.items()]

    in_specs = [stacked_spec(x.ndim, x.axes) for x in operands.values()]
    mapped = safe_shard_map(body, context, in_specs, out_specs)
    stacks = mapped(*colocate([x.stacked for x in operands.values()]))
    return output_builders[0](stacks)


def stacked_spec(rank: int, axes: Sequence[str]) -> jax.P:
    """Returns the spec of ``Shards.stacked``, for local arrays that vary over ``axes``."""
    return jax.P(*[None] * rank, *axes)


def add_stack_dims(x: jax.Array, axes: Sequence[str]) -> jax.Array:
    """Appends a size-1 dimension for each of ``axes``, which makes ``x`` a shard of ``stacked``."""
    return lax.expand_dims(x, range(x.ndim, x.ndim + len(axes)))


def _is_array_like(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex)


def _nest_in_current_context(context: ShardContext) -> ShardContext:
    """Returns ``context`` merged with that of any enclosing per-shard code, sharing its flags."""
    if (outer := get_shard_context()) is None:
        return replace(context, flags=TraceFlags())
    return replace(merge_contexts(context.mesh, [outer, context]), flags=outer.flags)


def _prune_context(context: ShardContext, axes: Collection[str], y: jax.Array) -> ShardContext:
    """Returns only the part of ``context`` that describes ``y``, which varies over ``axes``.

    The context is static data of ``Shards``, and a loop's carry must keep its pytree structure.
    """
    relevant = [d for d in context.sharded_dims if d.is_unsharded or set(d.axes) & set(axes)]
    matched_axes = {d.axes for d in relevant if d.is_present_in(y)}
    kept = tuple(
        d for d in relevant if d.is_present_in(y) or d.padding or d.axes not in matched_axes
    )
    sizes = {y.shape[dim] for d in kept if (dim := d.find_in(y)) is not None}
    halos = frozenset(halo for halo in context.halos if halo.rows in sizes)
    return ShardContext(context.mesh, context.manual, kept, halos=halos)
