"""Calls a generated kernel from JAX code, as an XLA custom call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

import jax
import numpy as np
from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.types import Aval
from flax_xla_ops._lowering.codegen.compiler import name_prefix, register_program
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.target import Target, get_target
from flax_xla_ops._lowering.codegen.view import Buffer, View, row_major_strides
from flax_xla_ops._lowering.decisions import get_decision, is_recording
from flax_xla_ops._lowering.kernels.expression import (
    Expression,
    Input,
    Operation,
    find_leaves,
    map_leaves,
    walk,
)
from flax_xla_ops._lowering.kernels.fusion import Fuser


class Kernel(ABC):
    """A kernel for fixed sizes. Subclasses are frozen dataclasses, whose fields decide the code.

    Calling one is only for implementations that are being lowered: it has no derivative or
    batching rule.
    """

    name: ClassVar[str]
    operand_dtype: np.dtype

    @property
    def fuses(self) -> bool:
        """Whether it takes in the work that produces its operands."""
        return True

    @property
    def dtype(self) -> np.dtype:
        """The float type that it computes in."""
        dtype = find_compute_dtype(self.operand_dtype)
        assert dtype is not None
        return dtype

    @property
    @abstractmethod
    def results(self) -> Sequence[jax.ShapeDtypeStruct]:
        """The arrays that it writes."""

    @abstractmethod
    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        """Adds its stages to ``program``."""

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        get_decision().kernels.append(self.name)
        return _kernel_p.bind(*operands, kernel=self)


def find_compute_dtype(*dtypes: np.dtype) -> np.dtype | None:
    """Returns the float type in which kernels compute on these, or ``None`` if they cannot."""
    names = {dtype.name for dtype in dtypes}
    if names <= {"float32", "float16", "bfloat16"}:
        return np.dtype("float32")
    return np.dtype("float64") if names == {"float64"} else None


def generate_program(kernel: Kernel, operands: Sequence[Expression], target: Target) -> Program:
    """Generates ``kernel`` for operands whose leaves' sources number its input buffers."""
    count = len({leaf.source for leaf in find_leaves(*operands)})
    program = Program(target, kernel.dtype, count + len(kernel.results))
    results = [
        View(Buffer(f"%buffer{i}", x.dtype, math.prod(x.shape)), row_major_strides(x.shape))
        for i, x in enumerate(kernel.results, count)
    ]
    kernel.generate(program, list(map(Input.bind, operands)), results)
    return program


@lru_cache(maxsize=4096)
def _compile(kernel: Kernel, operands: tuple[Expression, ...], target: Target) -> tuple[str, int]:
    """Returns the custom call's name, and the bytes of scratch that it needs."""
    program = generate_program(kernel, operands, target)
    inputs = program.num_buffers - len(kernel.results)
    return register_program(kernel.name, program, inputs), program.scratch_bytes


def _name_operations(operands: Sequence[Expression]) -> list[str]:
    nodes = dict.fromkeys(node for operand in operands for node in walk(operand))
    names = (node.name for node in nodes if isinstance(node, Operation))
    return ["compare" if name.isupper() else name for name in names]


def _lower(ctx: compat.LoweringRuleContext, *operands: Any, kernel: Kernel) -> Sequence[Any]:
    fuser = Fuser(ctx.module_context.module, kernel.dtype)
    expressions = list(map(fuser.read if kernel.fuses else fuser.load, operands))
    leaves: dict[Any, Any] = {leaf.source: leaf for leaf in find_leaves(*expressions)}
    numbers = {source: number for number, source in enumerate(leaves)}
    numbered = tuple(
        map_leaves(lambda leaf: replace(leaf, source=numbers[leaf.source]), x) for x in expressions
    )
    if is_recording():  # the program will never run, so it needs no machine code
        get_decision().fused += _name_operations(numbered)
        name, scratch_bytes = name_prefix(kernel.name), 0
    else:
        name, scratch_bytes = _compile(kernel, numbered, get_target())
    ctx = ctx.replace(
        avals_in=[Aval(tuple(source.type.shape), leaf.dtype) for source, leaf in leaves.items()],
        avals_out=[*ctx.avals_out, Aval((scratch_bytes,), np.dtype("uint8"))],
    )
    return list(jax.ffi.ffi_lowering(name)(ctx, *leaves))[:-1]


_kernel_p = Primitive("kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(lambda *_, kernel: [Aval(x.shape, x.dtype) for x in kernel.results])
# A cached rule is lowered in a function of its own, where it could not see what makes its operands.
compat.register_lowering(_kernel_p, _lower, cacheable=False)
