"""Converts between the dtypes in memory and the floats that a kernel computes with."""

import numpy as np

from flax_xla_ops._lowering.codegen.function import Value, current_function
from flax_xla_ops._lowering.codegen.vector import Vector, float_type, vector_type, where

STORAGE_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "bfloat16": "i16",  # LLVM's own bfloat would need a run-time library on most CPUs
    "bool": "i8",
    "uint8": "i8",
    "uint16": "i16",
    "uint32": "i32",
    "int64": "i64",
}
"""The LLVM type that holds each dtype."""


def decode(stored: Value, dtype: np.dtype) -> Vector:
    """Converts a vector of ``dtype``, which is no wider than the function's floats."""
    element = STORAGE_TYPES[dtype.name]
    if dtype.name == "bfloat16":
        bits = _cast("zext", stored, "i16", "i32")
        stored, element = _cast("bitcast", _apply("shl", bits, 16), "i32", "float"), "float"
    if element == float_type():
        return Vector(stored)
    return Vector(_cast("uitofp" if element[0] == "i" else "fpext", stored, element, float_type()))


def encode(x: Vector, dtype: np.dtype) -> Value:
    """Converts ``x`` to a vector of ``dtype``, rounding to the nearest even."""
    element = STORAGE_TYPES[dtype.name]
    if element == float_type():
        return x.value
    if dtype.name == "bfloat16":
        # Rounding could carry a NaN's payload into its sign, so all NaNs become the usual one.
        bits = _cast("bitcast", where(x.is_nan(), np.nan, x).value, "float", "i32")
        half = _apply("add", _apply("and", _apply("lshr", bits, 16), 1), 0x7FFF)
        return _cast("trunc", _apply("lshr", _apply("add", bits, half), 16), "i32", "i16")
    if element[0] == "i":  # whole numbers below 2**31, such as a tap's
        integers = _cast("fptosi", x.value, float_type(), "i32")
        return integers if element == "i32" else _cast("trunc", integers, "i32", element)
    return _cast("fptrunc", x.value, float_type(), element)


def round_to(x: Vector, dtype: np.dtype) -> Vector:
    return decode(encode(x, dtype), dtype)


def _cast(op: str, value: Value, source: str, result: str) -> Value:
    expression = f"{op} {vector_type(source)} {value} to {vector_type(result)}"
    return current_function().define_pure(expression)


def _apply(op: str, bits: Value, other: Value | int) -> Value:
    operand = other if isinstance(other, Value) else f"splat (i32 {other})"
    return current_function().define_pure(f"{op} {vector_type('i32')} {bits}, {operand}")
