"""``Shards``, and running a function on the local arrays that they stand for."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._core.meshes import colocate
from flax_xla_ops.spmd._shards.context import (
    ShardContext,
    TraceFlags,
    get_shard_context,
    use_shard_context,
)
from flax_xla_ops.spmd._shards.shard_map import safe_shard_map

_ADVICE = "call it through spmd.per_shard, or on the result of spmd.shard_to_full"


class _Advising(type):
    """JAX's errors quote a wrong argument's type. A raising ``__jax_array__`` would say the
    same, but would break ``array * shards``."""

    def __repr__(cls) -> str:
        return f"<class 'Shards', which is one array on each device: {_ADVICE}>"


def _method(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args[::-1] if reflected else args, kwargs), is_shards)

        def local(values: list[Any]) -> Any:
            args, kwargs = jax.tree.unflatten(structure, values)
            return function(*args, **kwargs)

        return run_on_shards(local, leaves, find_common_context(leaves))

    return method


def _named(name: str) -> Callable[..., Any]:
    return _method(lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs))


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(function), _method(function, reflected=True)


@jax.tree_util.register_pytree_node_class
class Shards(metaclass=_Advising):
    """One local array on each device, as ``full_to_shard`` returns it. It is a pytree.

    Operators, indexing, ``astype``, ``reshape``, ``transpose``, ``sum``, ``mean``, ``max`` and
    ``min`` act on each local array, and so do the ``xla_*`` ops, the collectives and our layers.
    Call any other function through ``per_shard``.

    Attributes:
        stacked: All of the local arrays, with one more trailing dimension for each of ``axes``.
            They trail so that ``vmap`` and ``scan`` see the local dimensions first.
        axes: The mesh axes along which the local arrays may differ.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     2 * spmd.full_to_shard(jnp.ones((8, 3)), jax.P("data"))
        Shards(float32[2, 3] on each device, differing along ('data',))
    """

    def __init__(self, stacked: Any, axes: tuple[str, ...], context: ShardContext) -> None:
        self.stacked, self.axes, self.context = stacked, axes, context

    def tree_flatten(self) -> tuple[tuple[Any], tuple[tuple[str, ...], ShardContext]]:
        return (self.stacked,), (self.axes, self.context)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Sequence[Any]) -> "Shards":
        return cls(leaves[0], *static)

    @property
    def shape(self) -> tuple[int, ...]:
        """One device's."""
        return self.stacked.shape[: self.ndim]

    @property
    def ndim(self) -> int:
        return self.stacked.ndim - len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.stacked.dtype

    @property
    def T(self) -> "Shards":
        return self.transpose()

    def __repr__(self) -> str:
        if not hasattr(self.stacked, "shape"):
            return f"Shards({self.stacked!r})"
        differing = f", differing along {self.axes}" if self.axes else ""
        return f"Shards({self.dtype}{list(self.shape)} on each device{differing})"

    def __len__(self) -> int:
        return range(*self.shape[:1]).stop

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.axes or isinstance(self.stacked, jax.core.Tracer):
            raise TypeError(f"This function takes one array, not {self}: {_ADVICE}.")
        return np.asarray(self.stacked, dtype, copy=copy)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no one truth value. Use lax.cond inside spmd.per_shard.")

    __array_ufunc__ = None  # so that NumPy's operators defer to ours
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)
    __neg__, __pos__ = _method(operator.neg), _method(operator.pos)
    __abs__, __invert__ = _method(operator.abs), _method(operator.invert)
    __getitem__ = _method(operator.getitem)
    astype, reshape, transpose = _named("astype"), _named("reshape"), _named("transpose")
    sum, mean, max, min = _named("sum"), _named("mean"), _named("max"), _named("min")


def is_shards(x: Any) -> bool:
    return isinstance(x, Shards)


def squeeze_size_one_axes(x: Shards) -> Shards:
    """Nothing differs along a mesh axis of one device."""
    sizes = x.context.mesh.shape
    lone = [x.ndim + i for i, axis in enumerate(x.axes) if sizes[axis] == 1]
    if not lone:
        return x
    others = tuple(axis for axis in x.axes if sizes[axis] > 1)
    return Shards(lax.squeeze(x.stacked, lone), others, x.context)


def find_common_context(leaves: Sequence[Any]) -> ShardContext:
    """The region in which the ``Shards`` among ``leaves`` meet."""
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
    unsplit = [
        sharded_dim
        for context in contexts
        if context.mesh.empty
        for sharded_dim in context.sharded_dims
    ]
    if meshes and unsplit:
        raise ValueError(
            f"An array was to be split along {unsplit[0].axes} when there was no mesh, and now "
            "meets one. Enter the mesh with jax.set_mesh before calling full_to_shard."
        )
    return merge_contexts(meshes[0] if meshes else current, contexts)


def merge_contexts(mesh: AbstractMesh, contexts: Sequence[ShardContext]) -> ShardContext:
    """All that ``contexts`` know."""

    def joined(name: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(item for context in contexts for item in getattr(context, name)))

    chosen = [context.batch_axes for context in contexts if context.batch_axes is not None]
    return ShardContext(
        mesh,
        frozenset(joined("manual")),
        joined("sharded_dims"),
        chosen[-1] if chosen else None,
        joined("state_sharded_dims"),
        frozenset(joined("halos")),
    )


def run_on_shards(
    run: Callable[[list[Any]], Any], leaves: Sequence[Any], context: ShardContext
) -> Any:
    """``run(leaves)`` on each device. The arrays among its results become ``Shards``.

    ``Shards`` arrive as their local array, and JAX arrays whole. Anything else stays static.
    """
    moving = [i for i, x in enumerate(leaves) if isinstance(x, Shards | jax.Array)]
    operands = [x if is_shards(x) else Shards(x, (), context) for x in (leaves[i] for i in moving)]
    out_specs: list[jax.P] = []  # shard_map reads them only after it has called `local`
    rebuild: list[Callable[[list[jax.Array]], Any]] = []

    def local(*stacks: jax.Array) -> list[jax.Array]:
        values = list(leaves)
        for i, operand, stack in zip(moving, operands, stacks, strict=True):
            values[i] = lax.squeeze(stack, range(operand.ndim, stack.ndim))
        with use_shard_context(here := _within_current(context)):
            results, structure = jax.tree.flatten(run(values))
        found = {i: jnp.asarray(y) for i, y in enumerate(results) if _is_array(y)}
        axes = {i: context.ordered(context.manual & varying_axes(y)) for i, y in found.items()}
        out_specs.extend(stacked_spec(y.ndim, axes[i]) for i, y in found.items())

        def assemble(stacks: list[jax.Array]) -> Any:
            for (i, y), stack in zip(found.items(), stacks, strict=True):
                known = replace(context, halos=context.halos | here.flags.halos)
                results[i] = Shards(stack, axes[i], _inherited(known, axes[i], y))
            return jax.tree.unflatten(structure, results)

        rebuild.append(assemble)
        return [stack_locally(y, axes[i]) for i, y in found.items()]

    in_specs = [stacked_spec(x.ndim, x.axes) for x in operands]
    stacks = safe_shard_map(local, context, in_specs, out_specs)(
        *colocate([x.stacked for x in operands])
    )
    return rebuild[0](stacks)


def stacked_spec(rank: int, axes: Sequence[str]) -> jax.P:
    return jax.P(*[None] * rank, *axes)


def stack_locally(x: jax.Array, axes: Sequence[str]) -> jax.Array:
    return lax.expand_dims(x, range(x.ndim, x.ndim + len(axes)))


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex)


def _within_current(context: ShardContext) -> ShardContext:
    """A nested region still knows its outer one's cuts."""
    if (outer := get_shard_context()) is None:
        return replace(context, flags=TraceFlags())
    return replace(merge_contexts(context.mesh, [outer, context]), flags=outer.flags)


def _inherited(context: ShardContext, axes: Collection[str], y: jax.Array) -> ShardContext:
    """As little as describes ``y``, so that a loop's carry keeps its pytree structure."""
    sharded_dims = [
        sharded_dim
        for sharded_dim in context.sharded_dims
        if sharded_dim.is_whole or not set(sharded_dim.axes).isdisjoint(axes)
    ]
    described = {sharded_dim.axes for sharded_dim in sharded_dims if sharded_dim.fits(y)}
    kept = tuple(
        sharded_dim
        for sharded_dim in sharded_dims
        if sharded_dim.fits(y) or sharded_dim.padding or sharded_dim.axes not in described
    )
    rows = {y.shape[dim] for sharded_dim in kept if (dim := sharded_dim.dim_in(y)) is not None}
    halos = frozenset(halo for halo in context.halos if halo.rows in rows)
    return ShardContext(context.mesh, context.manual, kept, halos=halos)
