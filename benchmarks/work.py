"""Counts the arithmetic and the memory traffic that a workload needs, from stock's jaxpr."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jax.extend.core import JaxprEqn, Var

from benchmarks.cases import Workload
from benchmarks.flax_networks import PatchedLibrary

_WINDOW_PRIMITIVES = ("conv_general_dilated", "reduce_window", "select_and_")


@dataclass(frozen=True)
class Work:
    operations: int
    """Floating-point operations of direct convolutions and of matmuls."""
    bytes: int
    """Each convolution's, pool's and norm's operands and results, once."""


def count_work(workload: Workload) -> Work:
    """Traces the workload on stock's layers, without compiling or running it."""
    function, arguments = workload(PatchedLibrary(nnx, BatchNorm=_Norm, LayerNorm=_Norm))
    operations = traffic = 0
    # Flax pads before a causal convolution, and JAX before an average pool's gradient.
    unpadded_bytes: dict[Var, int] = {}
    for equation in _walk(jax.make_jaxpr(function)(*arguments)):
        name = equation.primitive.name
        if name == "pad" or equation.params.get("name") == "_pad":
            unpadded_bytes[equation.outvars[0]] = _count_bytes(equation.invars[0])
        elif name == "conv_general_dilated":
            operations += _count_conv_operations(equation)
        elif name == "dot_general":
            operations += _count_matmul_operations(equation)
        if name.startswith(_WINDOW_PRIMITIVES) or equation.params.get("name") == "_mark_norm":
            arrays = [x for x in (*equation.invars, *equation.outvars) if isinstance(x, Var)]
            traffic += sum(unpadded_bytes.get(x, _count_bytes(x)) for x in arrays)
    return Work(operations, traffic)


def _walk(jaxpr: Any) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for param in equation.params.values():
            if hasattr(param, "eqns"):
                yield from _walk(param)


def _count_bytes(array: Any) -> int:
    return array.aval.size * array.aval.dtype.itemsize


def _count_conv_operations(equation: JaxprEqn) -> int:
    arrays = (*equation.invars, *equation.outvars)
    lhs, rhs, out = (
        [array.aval.shape[dim] for dim in spec]
        for array, spec in zip(arrays, equation.params["dimension_numbers"], strict=True)
    )
    # Along a dimension, any two of the input, kernel and output positions fix the third, so the
    # two smallest sizes bound the products. For an ordinary convolution that is the usual count.
    # It leaves out the zeros of lhs_dilation, and those that pad a transposed one's input.
    products = (
        math.prod(sorted(sizes)[:2]) for sizes in zip(lhs[2:], rhs[2:], out[2:], strict=True)
    )
    return 2 * out[0] * out[1] * rhs[1] * math.prod(products)


def _count_matmul_operations(equation: JaxprEqn) -> int:
    (contracted, _), _ = equation.params["dimension_numbers"]
    depth = math.prod(equation.invars[0].aval.shape[dim] for dim in contracted)
    return 2 * depth * equation.outvars[0].aval.size


class _Norm(nnx.Module):
    """Stands in for a norm, which in a jaxpr would be many small equations, as one each way."""

    def __init__(self, features: int, **_: Any) -> None:
        pass

    def __call__(self, x: jax.Array) -> jax.Array:
        return _norm(x)


@jax.jit
def _mark_norm(*operands: jax.Array) -> jax.Array:
    return -sum(operands)


@jax.custom_vjp
def _norm(x: jax.Array) -> jax.Array:
    return _mark_norm(x)


_norm.defvjp(lambda x: (_mark_norm(x), x), lambda x, cotangent: (_mark_norm(x, cotangent),))
