"""Compares a function on the mesh with the same function on one device."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import KeyPath, PyTreeDef

from flax_xla_ops._core.dtypes import unwrap_key
from flax_xla_ops._core.flat_call import FlatCall
from flax_xla_ops._core.pytrees import is_array
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.spmd._mesh import format_mesh
from flax_xla_ops.spmd._shards.shards import is_shards
from flax_xla_ops.spmd._testing.placement import get_array_mesh, make_addressable, move_to_mesh
from flax_xla_ops.spmd._testing.tolerances import (
    compute_tolerance,
    describe_mismatch,
    estimate_rounding_noise,
    find_output_epsilons,
    is_inexact,
    to_numpy,
)

Results = dict[str, Any]
"""Arrays and static values, each under the name that an error message gives it."""

_MAX_MISMATCHES_SHOWN = 8

_HOW_TO_REWRITE = """\
fn runs on the mesh, but not on one device. It must not hold on to the mesh or its size:
  - Pass the arrays and modules that fn closes over as arguments: write \
assert_matches_one_device(lambda model, x: model(x), model, x), \
not assert_matches_one_device(lambda x: model(x), x).
  - Call jax.shard_map inside fn, without mesh=, because its result keeps the mesh of its first \
call: write lambda x: jax.shard_map(f, in_specs=..., out_specs=...)(x).
  - Write jax.P(...) in place of jax.NamedSharding(mesh, jax.P(...)), also in jit's in_shardings \
and out_shardings, and call this under jax.set_mesh(mesh).
  - Where fn needs the mesh, call jax.sharding.get_abstract_mesh() inside it. In per-shard code, \
take sizes from jax.lax.axis_size."""


def assert_matches_one_device(
    fn: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Checks that ``fn(*args, **kwargs)`` gives the same results on the mesh as on one device.

    It compares the outputs, the state that ``fn`` leaves in its arguments, and the gradients with
    respect to every inexact array argument under a seeded random cotangent. The mesh is the
    current one, or else that of the arguments. The reference run has a mesh with the same axes,
    all of size 1, so ``shard_map`` and collectives work in it. Both runs multiply matrices at the
    highest precision. With several processes, every one must make this call.

    An input within rounding of a kink, such as ReLU's, may fall on either side of it. A few
    gradients then differ although ``fn`` is right: try other inputs.

    It warns about what it cannot check: everything if there is no mesh of several devices, and
    the gradients if JAX cannot differentiate ``fn`` even on one device.

    Args:
        fn: A function or a module. It must not hold on to the mesh: pass arrays and modules as
            arguments, call ``jax.shard_map`` inside it without ``mesh=``, and write ``jax.P`` in
            place of ``jax.NamedSharding``. Nor may it fix the number of devices, as a list of
            ``ppermute`` pairs does. Random numbers drawn per shard differ, as they should.
        *args: Pytrees of arrays, including NNX modules. Other leaves are static. They are never
            changed or donated.
        rtol: The error allowed, relative to each value. The default suits the least precise
            float that the value was computed from: 1e-5 for float32, 1.6e-2 for bfloat16.
        atol: The absolute error allowed in addition. The default is ``rtol`` times the array's
            typical value, plus the rounding noise that it shows on one device, so a gradient
            that cancels to zero passes. Integers and random keys must be equal.
        **kwargs: Keyword arguments for ``fn``, treated like ``args``.

    Raises:
        AssertionError: If the runs disagree. It names each leaf, the error and its position.
        TypeError: If an argument or an output holds ``Shards``, or an argument is abstract.
        ValueError: If ``fn`` runs on the mesh but not on one device, as when it holds on to the
            mesh. The message says how to rewrite the call.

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
          gradient with respect to args[0] differs in 8 of 8 values...
    """
    for name, tolerance in {"rtol": rtol, "atol": atol}.items():
        if tolerance is not None and not tolerance >= 0:
            raise ValueError(f"{name} is {tolerance!r}. Pass a number of at least 0, or None.")
    _check_no_shards("The arguments hold", (fn, args, kwargs))
    call = FlatCall(fn, args, kwargs)
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in call.arrays):
        raise TypeError("An argument has no values to run on. Pass real arrays, outside any jit.")
    meshes = (jax.sharding.get_mesh(), *map(get_array_mesh, call.arrays))
    mesh = next((m for m in meshes if m is not None and not m.empty), None)
    if mesh is None or mesh.size == 1:
        warnings.warn(
            "Nothing was compared: there is no current mesh of several devices. Call this under "
            "jax.set_mesh(spmd.make_mesh(...)); JAX_NUM_CPU_DEVICES=4 splits a CPU into four.",
            stacklevel=2,
        )
        return
    with jax.default_matmul_precision("highest"):
        mismatches = _find_mismatches(call, mesh, rtol, atol)
    if mismatches:
        lines = [f"The mesh {format_mesh(mesh.shape)} and one device disagree."]
        lines += mismatches[:_MAX_MISMATCHES_SHOWN]
        if len(mismatches) > _MAX_MISMATCHES_SHOWN:
            lines.append(f"and {len(mismatches) - _MAX_MISMATCHES_SHOWN} more.")
        raise AssertionError("\n  ".join(lines))


class _Program:
    """A function from a list of arrays to ``Results``, traced for one mesh.

    Attributes:
        abstract_results: The results, with a ``ShapeDtypeStruct`` in place of each array.
        array_types: Only those ``ShapeDtypeStruct``s.
        epsilons: For each array, the epsilon of the least precise float that it depends on.
    """

    def __init__(self, function: Callable[..., Results], mesh: Mesh, inputs: PyTree) -> None:
        self._mesh, self._inputs = mesh, inputs
        self.abstract_results: Results = {}

        def array_results(inputs: Sequence[jax.Array]) -> list[jax.Array]:
            results = function(inputs)
            self.abstract_results = {
                name: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array(x) else x
                for name, x in results.items()
            }
            return [unwrap_key(x) for x in results.values() if is_array(x)]

        with jax.set_mesh(mesh):
            self._jitted = jax.jit(array_results)
            traced = self._jitted.trace(inputs)
            traced.lower()  # A sharding on another mesh may raise only during lowering.
        self.array_types = {name: x for name, x in self.abstract_results.items() if is_array(x)}
        epsilons = find_output_epsilons(traced.jaxpr.jaxpr)
        self.epsilons = dict(zip(self.array_types, epsilons, strict=True))

    def run(self, scale: float = 1) -> dict[str, jax.Array]:
        """Returns the array results, with every inexact input multiplied by ``scale``."""
        with jax.set_mesh(self._mesh):
            inputs = self._inputs if scale == 1 else [_scale(x, scale) for x in self._inputs]
            return dict(zip(self.array_types, self._jitted(inputs), strict=True))


def _find_mismatches(
    call: FlatCall, mesh: Mesh, rtol: float | None, atol: float | None
) -> list[str]:
    """Returns one line for each result that differs between ``mesh`` and one device."""
    device = np.full((1,) * len(mesh.shape), mesh.local_devices[0])
    one_device = Mesh(device, mesh.axis_names, axis_types=mesh.axis_types)
    sharded_inputs = [move_to_mesh(x, mesh) for x in call.arrays]
    reference_inputs = [move_to_mesh(x, one_device) for x in call.arrays]

    forward = functools.partial(_compute_outputs_and_state, call)
    sharded = _Program(forward, mesh, sharded_inputs)
    try:
        reference = _Program(forward, one_device, reference_inputs)
    except Exception as error:
        raise ValueError(f"{_HOW_TO_REWRITE}\nThe error was: {error}") from error
    if mismatches := list(_compare_types(sharded.abstract_results, reference.abstract_results)):
        return mismatches

    pairs = [(sharded, reference)]
    outputs = [x for name, x in reference.array_types.items() if name.startswith("output")]
    rng = np.random.default_rng(0)
    cotangents = [_random_like(x, rng) for x in outputs if is_inexact(x)]
    if cotangents and any(map(is_inexact, reference_inputs)):
        backward = functools.partial(_compute_gradients, call)
        try:
            reference = _Program(backward, one_device, [*reference_inputs, *cotangents])
        except (NotImplementedError, TypeError, ValueError) as error:
            warnings.warn(
                f"Gradients were not compared: fn has none, even on one device. {error}",
                stacklevel=3,
            )
        else:
            pairs.append((_Program(backward, mesh, [*sharded_inputs, *cotangents]), reference))
    return [line for pair in pairs for line in _compare_values(*pair, rtol, atol)]


def _compute_outputs_and_state(call: FlatCall, arrays: Sequence[jax.Array]) -> Results:
    output, arguments = call(arrays)
    _check_no_shards("fn returns or stores", (output, arguments))
    outputs, treedef = jax.tree.flatten_with_path(output)
    state = jax.tree.leaves_with_path(arguments)
    return {
        "the structure of the output": _format_structure(treedef),
        **{f"output{jax.tree_util.keystr(path)}": x for path, x in outputs},
        **{f"state {_format_path(path)}": x for path, x in state if _is_numeric(x)},
    }


def _compute_gradients(call: FlatCall, inputs: Sequence[jax.Array]) -> Results:
    """Returns the call's VJP. ``inputs`` are its arrays, then each inexact output's cotangent."""
    arrays, cotangents = inputs[: len(call.arrays)], inputs[len(call.arrays) :]

    def inexact_outputs(primals: dict[int, jax.Array]) -> list[jax.Array]:
        output, _ = call(primals.get(i, x) for i, x in enumerate(arrays))
        return [jnp.asarray(y) for y in jax.tree.leaves(output) if is_inexact(y)]

    ys, pullback = jax.vjp(inexact_outputs, {i: x for i, x in enumerate(arrays) if is_inexact(x)})
    # The zeros give each cotangent the Explicit sharding of its output.
    (gradients,) = pullback([jnp.zeros_like(y) + c for y, c in zip(ys, cotangents, strict=True)])
    return {
        f"gradient with respect to {_format_path(call.paths[i])}": x for i, x in gradients.items()
    }


def _compare_types(got: Results, want: Results) -> Iterator[str]:
    """Yields a line for each result whose shape, dtype or static value differs."""

    def describe(results: Results, name: str) -> str:
        if name not in results:
            return "missing"
        x = results[name]
        return f"{x.dtype} of shape {x.shape}" if is_array(x) else repr(x)

    for name in got | want:
        on_mesh, on_one = describe(got, name), describe(want, name)
        # Each run makes its own functions, whose reprs differ in their addresses.
        if on_mesh != on_one and " at 0x" not in on_mesh:
            yield f"{name} is {on_mesh} on the mesh, but {on_one} on one device."


def _compare_values(
    sharded: _Program, reference: _Program, rtol: float | None, atol: float | None
) -> Iterator[str]:
    """Runs both programs, and yields a line for each array whose values differ."""
    got, want = sharded.run(), reference.run()
    # Measuring the noise takes several more runs, so it is done only after a mismatch.
    noise = functools.cache(functools.partial(estimate_rounding_noise, reference.run))
    for name, x in got.items():
        replicas, expected = _distinct_replicas(x), to_numpy(want[name])
        epsilon, tolerance = reference.epsilons[name], np.zeros(expected.shape)
        if inexact := is_inexact(x):
            tolerance = compute_tolerance(expected, epsilon, rtol, atol)
        for replica in replicas:
            mismatch = describe_mismatch(replica, expected, tolerance)
            if mismatch and inexact and atol is None:
                mismatch = describe_mismatch(replica, expected, tolerance + noise(epsilon)[name])
            if mismatch:
                note = "" if replica is replicas[0] else " Its replicas differ from each other."
                yield f"{name} {mismatch}{note}"
                break


def _distinct_replicas(x: jax.Array) -> list[np.ndarray]:
    """Returns ``x`` on the host, then one copy for each device whose shard disagrees with it."""
    replicas = [first := to_numpy(make_addressable(x))]
    for shard in x.addressable_shards:
        if not np.array_equal(data := to_numpy(shard.data), first[shard.index], equal_nan=True):
            replicas.append(first.copy())
            replicas[-1][shard.index] = data
    return replicas


def _scale(x: jax.Array, scale: float) -> jax.Array | np.ndarray:
    if not is_inexact(x):
        return x
    scaled = np.asarray(to_numpy(x) * scale).astype(x.dtype)
    return jax.device_put(scaled, x.sharding) if getattr(x, "committed", False) else scaled


def _random_like(x: jax.ShapeDtypeStruct, rng: np.random.Generator) -> np.ndarray:
    values = rng.normal(size=x.shape)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return np.asarray(values + 1j * rng.normal(size=x.shape), x.dtype)
    return np.asarray(values, x.dtype)


def _is_numeric(x: Any) -> bool:
    return is_array(x) or isinstance(x, int | float)


def _format_path(path: KeyPath) -> str:
    """Formats a path into a ``FlatCall`` as the user would write it, such as ``args[0].bias``."""
    return path[0].key + jax.tree_util.keystr(tuple(path[1:]))


def _format_structure(treedef: PyTreeDef) -> str:
    """Formats a tree's containers without their static data, which may name the mesh."""
    node, children = treedef.node_data(), ", ".join(map(_format_structure, treedef.children()))
    return f"{node[0].__name__}({children})" if node else "*"


def _check_no_shards(subject: str, tree: PyTree) -> None:
    if any(map(is_shards, jax.tree.leaves(tree, is_shards))):
        raise TypeError(
            f"{subject} Shards, whose shapes depend on the mesh. Pass and return full "
            "arrays: call full_to_shard and shard_to_full inside fn."
        )
