"""Decompositions whose derivatives hold at tied and zero values."""

from flax_xla_ops.ops.linalg.eigen import eigh
from flax_xla_ops.ops.linalg.matrix_functions import matrix_function
from flax_xla_ops.ops.linalg.singular import svd

__all__ = ["eigh", "matrix_function", "svd"]
