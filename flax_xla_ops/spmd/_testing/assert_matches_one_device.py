"""``assert_matches_one_device``: a sharded function against itself, unsharded."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from flax_xla_ops._core.flat_call import FlatCall
from flax_xla_ops._core.pytrees import is_array
from flax_xla_ops.spmd._mesh import format_mesh
from flax_xla_ops.spmd._shards.shards import Shards
from flax_xla_ops.spmd._testing.placement import Transplant, mesh_of, moved, replicated
from flax_xla_ops.spmd._testing.tolerances import (
    allowance,
    difference,
    epsilons,
    is_inexact,
    on_host,
    rounding_noise,
)

Leaves = dict[str, Any]
"""Results by the name that an error gives them."""

_MOST_LINES = 8


def assert_matches_one_device(
    fn: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Checks that ``fn(*args, **kwargs)`` gives on the mesh what it gives on one device.

    Compares the outputs, the state that ``fn`` leaves in its arguments, and the gradients
    by every inexact array argument under a seeded random cotangent. The mesh is JAX's
    current one, else the arguments'. The second run has a mesh with the same axes, all of
    size 1, so ``shard_map`` and collectives work in it. Both multiply matrices at the
    highest precision. With several processes, every one must make this call.

    An input within rounding of a kink, such as ReLU's, may fall on either side of it, and
    then a few gradients differ for a fair reason: try other inputs.

    It warns of what it cannot check: everything if there is no mesh of several devices,
    and the gradients if JAX cannot differentiate ``fn`` even on one.

    Args:
        fn: A function or a module. It must not fix the number of devices, as a list of
            ``ppermute`` pairs does. Random numbers drawn per shard differ, as they should.
        *args: Pytrees of arrays, NNX modules among them; other leaves are static. They
            are never changed or donated.
        rtol: The error allowed, relative to each value. By default it suits the narrowest
            float that the value was computed from: 1e-5 for float32, 1.6e-2 for bfloat16.
        atol: The error allowed on top. By default, ``rtol`` of the array's typical value,
            plus the rounding noise that it shows on one device. So a gradient that
            cancels to zero passes. Integers and random keys must be equal.
        **kwargs: As ``args``.

    Raises:
        AssertionError: Naming each leaf that differs, by how much and where.
        TypeError: If an argument or an output holds ``Shards``.
        ValueError: If ``fn`` runs on the mesh but not on one device.

    Examples:
        >>> def centred(x):  # Wrong: each device subtracts a mean of its own.
        ...     return jax.shard_map(lambda x: x - x.mean(), in_specs=spec, out_specs=spec)(x)
        >>> spec = jax.P("data")
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     x = spmd.shard(jnp.arange(8.0), spec)
        ...     spmd.assert_matches_one_device(lambda x: x - x.mean(), x)
        ...     spmd.assert_matches_one_device(centred, x)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: The mesh data=4 and one device disagree.
          output differs in 8 of 8 values, most by 3 at (0,): -0.5 on the mesh, -3.5 on one...
          gradient by args[0] differs in 8 of 8 values...
    """
    for name, given in {"rtol": rtol, "atol": atol}.items():
        if given is not None and not given >= 0:
            raise ValueError(f"{name} is {given!r}. Pass a number of at least 0, or None.")
    _refuse_shards("The arguments hold", (fn, args, kwargs))
    call = FlatCall(fn, args, kwargs)
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in call.arrays):
        raise TypeError("An argument has no values to run on. Pass real arrays, outside any jit.")
    meshes = (jax.sharding.get_mesh(), *map(mesh_of, call.arrays))
    mesh = next((found for found in meshes if found is not None and not found.empty), None)
    if mesh is None or mesh.size == 1:
        warnings.warn(
            "Nothing was compared: no mesh of several devices is in force. Call this under "
            "jax.set_mesh(spmd.make_mesh(...)); JAX_NUM_CPU_DEVICES=4 splits a CPU into four.",
            stacklevel=2,
        )
        return
    with jax.default_matmul_precision("highest"):
        faults = _faults(call, mesh, rtol, atol)
    if faults:
        more = [f"and {len(faults) - _MOST_LINES} more."] if len(faults) > _MOST_LINES else []
        lines = [
            f"The mesh {format_mesh(mesh.shape)} and one device disagree.",
            *faults[:_MOST_LINES],
            *more,
        ]
        raise AssertionError("\n  ".join(lines))


class _Run:
    """``function(arrays)``, which gives ``Leaves``, traced for one mesh."""

    def __init__(self, function: Callable[..., Leaves], mesh: Mesh, arrays: Sequence[Any]) -> None:
        self.mesh, self.arrays = mesh, arrays
        self.traced_leaves: Leaves = {}

        def only_arrays(arrays: Sequence[Any]) -> list[Any]:
            leaves = function(arrays)
            self.traced_leaves = {
                name: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x
                for name, x in leaves.items()
            }
            return [_plain(x) for x in leaves.values() if is_array(x)]

        with jax.set_mesh(mesh):
            self.jitted = jax.jit(only_arrays)
            traced = self.jitted.trace(arrays)
            traced.lower()  # a foreign mesh may show only here
        self.types = {name: x for name, x in self.traced_leaves.items() if is_array(x)}
        self.epsilons = dict(zip(self.types, epsilons(traced.jaxpr.jaxpr), strict=True))

    def __call__(self, scale: float = 1) -> Leaves:
        """The arrays that it gives, with its inexact inputs multiplied by ``scale``."""
        with jax.set_mesh(self.mesh):
            arrays = self.arrays if scale == 1 else [_scaled(x, scale) for x in self.arrays]
            return dict(zip(self.types, self.jitted(arrays), strict=True))


def _faults(call: FlatCall, mesh: Mesh, rtol: float | None, atol: float | None) -> list[str]:
    device = np.full((1,) * len(mesh.shape), mesh.local_devices[0])
    single = Mesh(device, mesh.axis_names, axis_types=mesh.axis_types)
    spread, whole = ([moved(x, to) for x in call.arrays] for to in (mesh, single))

    sharded = _Run(functools.partial(_values, call), mesh, spread)
    unsharded, reference = _on_one_device(call, mesh, single, whole)
    if faults := list(_type_faults(sharded.traced_leaves, reference.traced_leaves)):
        return faults

    pairs = [(sharded, reference)]
    outputs = [x for name, x in reference.types.items() if name.startswith("output")]
    rng = np.random.default_rng(0)
    cotangents = [_random_like(x, rng) for x in outputs if is_inexact(x)]
    if cotangents and any(map(is_inexact, whole)):
        try:
            backward = _Run(functools.partial(_gradients, unsharded), single, whole + cotangents)
        except (NotImplementedError, TypeError, ValueError) as error:
            warnings.warn(
                f"Gradients were not compared: fn has none, even on one device. {error}",
                stacklevel=3,
            )
        else:
            gradients = functools.partial(_gradients, call)
            pairs.append((_Run(gradients, mesh, spread + cotangents), backward))
    return [fault for pair in pairs for fault in _value_faults(*pair, rtol, atol)]


def _on_one_device(
    call: FlatCall, mesh: Mesh, single: Mesh, arrays: list[Any]
) -> tuple[FlatCall, _Run]:
    """``call`` traced for ``single``; or a copy of it, if it holds on to ``mesh``."""
    with contextlib.suppress(Exception):
        return call, _Run(functools.partial(_values, call), single, arrays)
    try:
        copy = FlatCall(**Transplant(mesh, single).tree(call.parts))
        return copy, _Run(functools.partial(_values, copy), single, arrays)
    except Exception as error:
        raise ValueError(
            "fn runs on the mesh, but not on one device. Take sizes from jax.lax.axis_size, "
            "pass sharded arrays as arguments, and call jax.shard_map inside fn, without "
            f"mesh=: its result keeps the mesh of its first call. The error was: {error}"
        ) from error


def _values(call: FlatCall, arrays: Sequence[Any]) -> Leaves:
    output, parts = call(arrays)
    _refuse_shards("fn returns or stores", (output, parts))
    outputs, structure = jax.tree.flatten_with_path(output)
    state = jax.tree.leaves_with_path(parts)
    return {
        "the structure of the output": _outline(structure),
        **{f"output{jax.tree_util.keystr(path)}": x for path, x in outputs},
        **{f"state {_name(path)}": x for path, x in state if _is_data(x)},
    }


def _gradients(call: FlatCall, inputs: Sequence[Any]) -> Leaves:
    """``inputs`` are the call's arrays, then a cotangent for each inexact output."""
    arrays, cotangents = inputs[: len(call.arrays)], inputs[len(call.arrays) :]

    def inexact_outputs(varied: dict[int, Any]) -> list[Any]:
        output, _ = call(varied.get(i, x) for i, x in enumerate(arrays))
        return [jnp.asarray(y) for y in jax.tree.leaves(output) if is_inexact(y)]

    ys, pull_back = jax.vjp(inexact_outputs, {i: x for i, x in enumerate(arrays) if is_inexact(x)})
    # The zeros give each cotangent the Explicit sharding of its output.
    (gradients,) = pull_back([jnp.zeros_like(y) + c for y, c in zip(ys, cotangents, strict=True)])
    return {f"gradient by {_name(call.paths[i])}": x for i, x in gradients.items()}


def _type_faults(got: Leaves, want: Leaves) -> Iterator[str]:
    def described(leaves: Leaves, name: str) -> str:
        x = leaves.get(name)
        if is_array(x):
            return f"{leaves[name].dtype} of shape {leaves[name].shape}"
        return repr(x) if name in leaves else "missing"

    for name in got | want:
        ours, theirs = described(got, name), described(want, name)
        if ours != theirs and " at 0x" not in ours:  # each run makes its own functions
            yield f"{name} is {ours} on the mesh, but {theirs} on one device."


def _value_faults(sharded: _Run, single: _Run, rtol: Any, atol: Any) -> Iterator[str]:
    got, want = sharded(), single()
    noise = functools.cache(functools.partial(rounding_noise, single))
    for name, x in got.items():
        copies, expected = _copies(x), on_host(want[name])
        epsilon, allowed = single.epsilons[name], np.zeros(expected.shape)
        if inexact := is_inexact(x):
            allowed = allowance(expected, epsilon, rtol, atol)
        for copy in copies:
            fault = difference(copy, expected, allowed)
            if fault and inexact and atol is None:
                fault = difference(copy, expected, allowed + noise(epsilon)[name])
            if fault:
                replica = "" if copy is copies[0] else " Its replicas differ from each other."
                yield f"{name} {fault}{replica}"
                break


def _copies(x: jax.Array) -> list[np.ndarray]:
    """``x``, then ``x`` as each device sees it whose replica has drifted from the others."""
    copies = [on_host(replicated(x))]
    for shard in x.addressable_shards:
        if not np.array_equal(data := on_host(shard.data), copies[0][shard.index], equal_nan=True):
            copies.append(copies[0].copy())
            copies[-1][shard.index] = data
    return copies


def _scaled(x: Any, scale: float) -> Any:
    if not is_inexact(x):
        return x
    scaled = np.asarray(on_host(x) * scale).astype(x.dtype)
    return jax.device_put(scaled, x.sharding) if getattr(x, "committed", False) else scaled


def _random_like(x: Any, rng: np.random.Generator) -> np.ndarray:
    values = rng.normal(size=x.shape)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return np.asarray(values + 1j * rng.normal(size=x.shape), x.dtype)
    return np.asarray(values, x.dtype)


def _plain(x: Any) -> Any:
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _is_data(x: Any) -> bool:
    return is_array(x) or isinstance(x, int | float)


def _name(path: Sequence[Any]) -> str:
    return path[0].key + jax.tree_util.keystr(tuple(path[1:]))


def _outline(structure: Any) -> str:
    """A tree's containers, without their static data, which may name the mesh."""
    node, children = structure.node_data(), ", ".join(map(_outline, structure.children()))
    return f"{node[0].__name__}({children})" if node else "*"


def _refuse_shards(subject: str, tree: Any) -> None:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Shards))
    if any(isinstance(x, Shards) for x in leaves):
        raise TypeError(
            f"{subject} Shards, whose shapes depend on the mesh. Pass and return whole "
            "arrays: call full_to_shard and shard_to_full inside fn."
        )
