"""Measures what a compiled function sends between devices, and the memory that it needs."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from flax_xla_ops._core.flat_call import FlatCall
from flax_xla_ops._core.source_paths import find_library_paths
from flax_xla_ops._core.types import AnyMesh
from flax_xla_ops.spmd._report import hlo
from flax_xla_ops.spmd._report.formatting import format_html, format_text


@dataclass(frozen=True)
class Collective:
    """One place in a compiled program where devices exchange data.

    Attributes:
        op: The HLO opcode, such as ``"all-reduce"``.
        axes: The mesh axes that it spans, in the mesh's order.
        bytes: The size of one execution's result on one device.
        count: How often it executes in one call, counting loop trips. See ``exact``.
        source: The ``file:line`` that caused it, then ``" (backward)"`` in a backward pass.
        scope: The transformations and named scopes around it.
        unknown_trips: Whether it is in a loop of unknown length, which counts as one trip.
        conditional: Whether it is in a branch, which counts as always taken.

    Examples:
        >>> gather = spmd.Collective("all-gather", ("data",), bytes=96, count=3, source="a.py:7")
        >>> gather.total_bytes, gather.exact
        (288, True)
    """

    op: str
    axes: tuple[str, ...]
    bytes: int
    count: int
    source: str
    scope: str = ""
    unknown_trips: bool = False
    conditional: bool = False

    @property
    def total_bytes(self) -> int:
        """The bytes of all its executions in one call: ``bytes * count``."""
        return self.bytes * self.count

    @property
    def exact(self) -> bool:
        """Whether ``count`` is right for any values of the arguments."""
        return not (self.unknown_trips or self.conditional)


@dataclass(frozen=True)
class Memory:
    """The memory that a compiled program needs on each device, in bytes.

    Attributes:
        arguments: The size of the inputs.
        outputs: The size of the results.
        temporaries: The size of the intermediate buffers.
        donated: The size of the buffers that count in both ``arguments`` and ``outputs``.
    """

    arguments: int
    outputs: int
    temporaries: int
    donated: int = 0

    @property
    def total(self) -> int:
        """The sum of all buffers, with donated ones counted once."""
        return self.arguments + self.outputs + self.temporaries - self.donated


@dataclass(frozen=True, repr=False)
class Report:
    """The result of ``report``. It prints as a table, and a notebook draws it with bars.

    Attributes:
        collectives: Every ``Collective``, with the largest traffic first.
        memory: The bytes on each device, as ``arguments``, ``outputs``, ``temporaries``,
            ``donated`` and ``total``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     x = spmd.shard(jnp.ones((8, 3)), jax.P("data"))
        ...     result = spmd.report(lambda x: x.sum(0), x)
        >>> result.total_bytes, result.exact, result.memory.arguments
        (12, True, 24)
    """

    collectives: list[Collective]
    memory: Memory

    @property
    def total_bytes(self) -> int:
        """The bytes that all collectives produce on one device in one call. See ``exact``."""
        return sum(c.total_bytes for c in self.collectives)

    @property
    def exact(self) -> bool:
        """Whether no collective is in a branch or in a loop of unknown length."""
        return all(c.exact for c in self.collectives)

    def __repr__(self) -> str:
        return format_text(self)

    def _repr_html_(self) -> str:
        return format_html(self)


def report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles ``fn(*args, **kwargs)`` and lists its collectives and memory, without running it.

    The mesh is the current one, or else that of the arguments. The figures are the compiler's:
    it may merge several collectives, which then share one source, and on the CPU it upcasts
    low-precision floats before it sends them.

    Args:
        fn: A function or a module. One that ``jax.jit`` or ``nnx.jit`` has wrapped keeps
            its shardings, static arguments and donations.
        *args: Pytrees of arrays or ``jax.ShapeDtypeStruct``, including NNX modules. Other leaves
            are static. Updates that ``fn`` makes to a module count as outputs, and never reach
            the caller's module.
        **kwargs: Keyword arguments for ``fn``, treated like ``args``.

    Returns:
        A ``Report``, which prints as a table.

    Raises:
        RuntimeError: If the backend does not describe its compiled programs.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     x = spmd.shard(jnp.ones((8, 3)), jax.P("data"))
        ...     (found,) = spmd.report(lambda x: x.sum(0), x).collectives
        >>> found.op, found.axes, found.bytes, found.count
        ('all-reduce', ('data',), 12, 1)
    """
    call = FlatCall(fn, args, kwargs)
    if isinstance(fn, jax.stages.Wrapped):
        compiled = fn.lower(*args, **kwargs).compile()
    else:
        compiled = jax.jit(call.collect_results).lower(call.arrays).compile()
    text, analysis = compiled.as_text(), compiled.memory_analysis()
    if text is None or analysis is None:
        raise RuntimeError(
            f"The {jax.default_backend()} backend does not describe its compiled programs. "
            "Make the report on the CPU, with JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES."
        )
    instructions = hlo.find_collectives(
        text, _find_mesh_shape(compiled, call.arrays), find_library_paths()
    )
    collectives = [_to_collective(instruction, fn) for instruction in instructions]
    memory = Memory(
        arguments=analysis.argument_size_in_bytes,
        outputs=analysis.output_size_in_bytes,
        temporaries=analysis.temp_size_in_bytes,
        donated=analysis.alias_size_in_bytes,
    )
    return Report(sorted(collectives, key=lambda c: -c.total_bytes), memory)


def _find_mesh_shape(
    compiled: jax.stages.Compiled, arrays: Sequence[jax.Array]
) -> Mapping[str, int]:
    shardings = [getattr(x, "sharding", None) for x in arrays]
    # A function may also bring a mesh of its own, which only the compiled program shows.
    shardings += jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    meshes: list[AnyMesh] = [jax.sharding.get_abstract_mesh()]
    meshes += [s.mesh for s in shardings if isinstance(s, jax.NamedSharding)]
    return next((mesh.shape for mesh in meshes if mesh.size > 1), {})


def _to_collective(instruction: hlo.CollectiveInstruction, fn: Callable[..., Any]) -> Collective:
    # See test_transposed_operations_are_named_transpose.
    is_backward = re.search(r"(?:^|[/(])transpose\(", instruction.scope)
    # XLA records no source line when it reshards an argument or an output.
    source = instruction.source or _locate_definition(fn)
    return Collective(
        op=instruction.op,
        axes=instruction.axes,
        bytes=instruction.bytes,
        count=instruction.executions.times,
        source=f"{source} (backward)" if is_backward else source,
        scope=instruction.scope,
        unknown_trips=instruction.executions.unknown_trips,
        conditional=instruction.executions.conditional,
    )


def _locate_definition(fn: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown"
