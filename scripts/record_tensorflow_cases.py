"""Records TensorFlow's outputs for random arguments to its Xla* ops.

pip install "tensorflow-cpu==2.22.*" "numpy<2.6"
python -m scripts.record_tensorflow_cases --each 10 tests/data/tensorflow_random.json
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2 as protos

from tests.xla.recordings import decode, encode

Arguments = dict[str, Any]
REAL = ["float32", "float32", "bfloat16", "float16", "int32", "int8", "uint8"]
ANY = [*REAL, "bool", "complex64"]
ARITHMETIC_OPS = ["conv", "dot", "einsum", "reduce", "scatter"]  # compared up to rounding
FUNCTION_ARGUMENTS = {"reducer", "computation", "select", "scatter", "update_computation"}


class ArgumentSampler:
    """Draws random arguments. Each method named after an op returns a valid set for that op."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def ints(self, low: int, high: int, shape: int | Sequence[int] | None = None) -> Any:
        """Returns an integer from ``low`` to ``high`` inclusive, or nested lists of them."""
        return np.asarray(self.rng.integers(low, high + 1, shape)).tolist()

    def pick(self, *choices: Any) -> Any:
        return choices[self.ints(0, len(choices) - 1)]

    def permutation(self, count: int) -> list[int]:
        return self.rng.permutation(count).tolist()

    def subset(self, count: int, total: int) -> list[int]:
        return sorted(self.permutation(total)[:count])

    def array(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        """Returns values whose small sums are exact in every dtype."""
        kind, ints = np.dtype(dtype).kind, self.rng.integers(-4, 5, (2, *shape))
        values = {"b": ints[0] > 0, "i": ints[0] * 9, "u": abs(ints[0]) * 9}
        return np.asarray(
            values.get(kind, ints[0] / 2 + (0.5j * ints[1] if kind == "c" else 0))
        ).astype(dtype)

    def shape(self, least_rank: int = 1, least: int = 1) -> list[int]:
        return self.ints(least, 4, self.ints(least_rank, 3))

    def reducer(self, dtype: str) -> tuple[dict[str, str], np.ndarray]:
        """Returns a reducer and its identity."""
        if dtype == "bool":
            name, init_value = self.pick(("logical_or", False), ("logical_and", True))
        else:
            is_integer = np.dtype(dtype).kind in "iu"
            low, high = (
                (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
            )
            products = [("mul", 1)] if np.dtype(dtype).itemsize != 2 else []
            name, init_value = self.pick(("add", 0), ("max", low), ("min", high), *products)
        return {"function": name}, np.array(init_value).astype(dtype)

    def xla_conv(self, dtypes: Sequence[str] | None = None, batch_groups: int = 1) -> Arguments:
        rank, groups = self.ints(1, 2), self.ints(1, 2) if batch_groups == 1 else 1
        lhs, rhs, out = (self.permutation(rank + 2) for _ in range(3))
        numbers = protos.ConvolutionDimensionNumbers(
            input_batch_dimension=lhs[0],
            input_feature_dimension=lhs[1],
            input_spatial_dimensions=lhs[2:],
            kernel_output_feature_dimension=rhs[0],
            kernel_input_feature_dimension=rhs[1],
            kernel_spatial_dimensions=rhs[2:],
            output_batch_dimension=out[0],
            output_feature_dimension=out[1],
            output_spatial_dimensions=out[2:],
        )
        inputs, outputs, batch = self.ints(1, 2, 3)
        x = [batch * batch_groups, inputs * groups, *self.ints(2, 4, rank)]
        w = [outputs * groups * batch_groups, inputs, *self.ints(1, 3, rank)]
        dtypes = dtypes or [self.pick("float32", "float32", "int32", "complex64")] * 2
        return {
            "lhs": self.array(x, dtypes[0]).transpose(np.argsort(lhs)),
            "rhs": self.array(w, dtypes[1]).transpose(np.argsort(rhs)),
            "window_strides": self.ints(1, 2, rank),
            "padding": self.ints(-1, 2, (rank, 2)),
            "lhs_dilation": self.ints(1, 2, rank),
            "rhs_dilation": self.ints(1, 2, rank),
            "feature_group_count": groups,
            "dimension_numbers": numbers.SerializeToString(),
            "precision_config": b"",
        }

    def mixed_dtypes(self) -> tuple[str, ...]:
        """Returns the dtypes of two operands and of their result."""
        return self.pick(
            ("int8", "int8", "int32"),
            ("int8", "int32", "int32"),
            ("uint8", "uint8", "int32"),
            ("bfloat16", "float32", "float32"),
            ("bfloat16", "bfloat16", "float32"),
            ("float16", "float16", "float32"),
        )

    def xla_conv_v2(self) -> Arguments:
        (*dtypes, result), groups = self.mixed_dtypes(), self.ints(1, 2)
        more = {"preferred_element_type": np.dtype(result), "batch_group_count": groups}
        return self.xla_conv(dtypes, groups) | more

    def xla_dot(self, dtypes: Sequence[str] | None = None) -> Arguments:
        batch, contracting = self.ints(0, 2), self.ints(0, 2)
        shared = self.ints(1, 3, batch + contracting)
        shapes = [shared + self.ints(1, 3, self.ints(0, 1)) for _ in range(2)]
        lhs, rhs = (self.permutation(len(shape)) for shape in shapes)
        numbers = protos.DotDimensionNumbers(
            lhs_batch_dimensions=lhs[:batch],
            rhs_batch_dimensions=rhs[:batch],
            lhs_contracting_dimensions=lhs[batch : len(shared)],
            rhs_contracting_dimensions=rhs[batch : len(shared)],
        )
        dtypes = dtypes or [self.pick(*REAL, "complex64")] * 2
        config = protos.PrecisionConfig(operand_precision=self.pick([], [2, 2], [0, 1]))
        return {
            "lhs": self.array(shapes[0], dtypes[0]).transpose(np.argsort(lhs)),
            "rhs": self.array(shapes[1], dtypes[1]).transpose(np.argsort(rhs)),
            "dimension_numbers": numbers.SerializeToString(),
            "precision_config": config.SerializeToString(),
        }

    def xla_dot_v2(self) -> Arguments:
        downcasts = ("int32", "int32", "int8"), ("float32", "float32", "bfloat16")
        *dtypes, result = self.pick(self.mixed_dtypes(), self.mixed_dtypes(), *downcasts)
        return self.xla_dot(dtypes) | {"preferred_element_type": np.dtype(result)}

    def xla_einsum(self) -> Arguments:
        sizes = dict(zip("abcd", self.ints(1, 3, 4), strict=True))
        a, b = ("".join(self.rng.choice([*sizes], self.ints(0, 3))) for _ in range(2))
        out = "".join(self.rng.permutation(sorted({*a, *b}))[: self.ints(0, 3)])
        dtype = self.pick("float32", "bfloat16", "complex64")
        operands = (self.array([sizes[label] for label in labels], dtype) for labels in (a, b))
        return dict(zip("ab", operands, strict=True)) | {"equation": f"{a},{b}->{out}"}

    def xla_broadcast_helper(self) -> Arguments:
        shape, dtype = self.shape(), self.pick(*REAL)
        dims = self.subset(self.ints(0, len(shape)), len(shape))
        pair = [self.array(shape, dtype), self.array([shape[dim] for dim in dims], dtype)]
        lhs, rhs = self.pick(pair, pair[::-1])
        return {"lhs": lhs, "rhs": rhs, "broadcast_dims": np.array(dims, "int32")}

    def xla_dynamic_slice(self) -> Arguments:
        shape = self.shape()
        return {
            "input": self.array(shape, self.pick(*ANY)),
            "start_indices": np.array(self.ints(-3, 5, len(shape)), "int32"),
            "size_indices": [self.ints(0, size) for size in shape],
        }

    def xla_dynamic_update_slice(self) -> Arguments:
        x, starts, sizes = self.xla_dynamic_slice().values()
        return {"input": x, "update": self.array(sizes, x.dtype), "indices": starts}

    def xla_pad(self) -> Arguments:
        shape, dtype = self.shape(minimum=0), self.pick(*ANY)
        return {
            "input": self.array(shape, dtype),
            "padding_value": self.array([], dtype),
            "padding_low": self.ints(-3, 3, len(shape)),
            "padding_high": self.ints(-2, 3, len(shape)),
            "padding_interior": self.ints(0, 2, len(shape)),
        }

    def indexing_arguments(self) -> tuple[Any, ...]:
        """Returns an operand shape, indices, slice sizes, the gathered shape and proto fields."""
        shape = self.shape()
        dims = self.permutation(len(shape))
        batching = dims[: self.ints(0, min(1, len(dims) - 1))]
        others = dims[len(batching) :]
        indexed = others[: self.ints(1, len(others))]
        collapsed = sorted(dim for dim in others if self.pick(True, False))
        sizes = [1 if d in batching + collapsed else self.ints(1, n) for d, n in enumerate(shape)]
        outer = [shape[dim] for dim in batching] + self.ints(1, 4, self.ints(0, 1))
        vector_dim = self.ints(0, len(outer))
        indices = np.moveaxis(
            np.array(self.ints(-1, 3, (*outer, len(indexed))), "int32"), -1, vector_dim
        )
        if len(indexed) == 1 and vector_dim == len(outer) and self.pick(True, False):
            indices = indices[..., 0]
        window = [size for dim, size in enumerate(sizes) if dim not in batching + collapsed]
        offsets = self.subset(len(window), len(window) + len(outer))
        parts = iter(outer), iter(window)
        slices = [next(parts[dim in offsets]) for dim in range(len(window) + len(outer))]
        paired = [int(vector_dim == 0)] if batching else []
        return (
            shape,
            indices,
            sizes,
            slices,
            (offsets, collapsed, indexed, vector_dim, batching, paired),
        )

    def xla_gather(self) -> Arguments:
        shape, indices, sizes, _, fields = self.indexing_arguments()
        return {
            "operand": self.array(shape, self.pick(*ANY)),
            "start_indices": indices,
            "slice_sizes": sizes,
            "dimension_numbers": serialize(protos.GatherDimensionNumbers, fields),
            "indices_are_sorted": False,
        }

    def xla_scatter(self) -> Arguments:
        (shape, indices, _, slices, fields), dtype = self.indexing_arguments(), self.pick(*REAL)
        name = self.pick("add", "sub", "mul", "max", "min", "second", "double_add")
        return {
            "operand": self.array(shape, dtype),
            "scatter_indices": indices,
            "updates": self.array(slices, dtype),
            "update_computation": {"function": name},
            "dimension_numbers": serialize(protos.ScatterDimensionNumbers, fields),
            "indices_are_sorted": False,
        }

    def xla_reduce(self) -> Arguments:
        shape, dtype = self.shape(minimum=0), self.pick(*REAL, "bool")
        reducer, init_value = self.reducer(dtype)
        return {
            "input": self.array(shape, dtype),
            "init_value": init_value,
            "dimensions_to_reduce": self.permutation(len(shape))[: self.ints(0, len(shape))],
            "reducer": reducer,
        }

    def xla_variadic_reduce_v2(self) -> Arguments:
        shape = [self.ints(1, 40), self.ints(1, 2)]
        return {
            "inputs": [self.array(shape, "float32"), self.array(shape, "int32")],
            "init_values": [np.float32(-np.inf), np.int32(99)],
            "dimensions_to_reduce": self.pick([0], [1], [1, 0]),
            "reducer": {"function": "argmax"},
        }

    def xla_reduce_window(self) -> Arguments:
        shape, dtype = self.ints(2, 5, self.ints(1, 2)), self.pick(*REAL, "bool")
        (reducer, init_value), rank = self.reducer(dtype), len(shape)
        return {
            "input": self.array(shape, dtype),
            "init_value": init_value,
            "window_dimensions": self.ints(1, 3, rank),
            "window_strides": self.ints(1, 3, rank),
            "base_dilations": self.ints(1, 2, rank),
            "window_dilations": self.ints(1, 2, rank),
            "padding": self.ints(-1, 3, (rank, 2)),
            "computation": reducer,
        }

    def xla_select_and_scatter(self) -> Arguments:
        shape, dtype = self.ints(3, 6, self.ints(1, 2)), self.pick(*REAL)
        window, strides = self.ints(1, 3, (2, len(shape)))
        padding = [self.ints(0, size - 1, 2) for size in window]
        pooled = (np.add(shape, np.sum(padding, 1)) - window) // strides + 1
        return {
            "operand": self.array(shape, dtype),
            "window_dimensions": window,
            "window_strides": strides,
            "padding": padding,
            "source": self.array(pooled, dtype),
            "init_value": self.pick(np.zeros((), dtype), self.array([], dtype)),
            "select": {"function": self.pick("ge", "gt", "le", "lt")},
            "scatter": {"function": self.pick("add", "max", "mul")},  # XLA fixes no order
        }

    def xla_sort(self) -> Arguments:
        x = self.array(self.shape(minimum=0), self.pick(*REAL, "bool"))
        if x.dtype.kind not in "iub":
            special = self.rng.choice([np.inf, -np.inf, np.nan, -0.0], x.shape).astype(x.dtype)
            x = np.where(self.rng.random(x.shape) < 0.4, special, x)
        return {"input": x}

    def xla_variadic_sort(self) -> Arguments:
        shape = self.ints(1, 7, self.ints(1, 2))
        return {
            "inputs": [self.array(shape, self.pick("float32", "int32")) for _ in range(2)],
            "dimension": self.ints(-len(shape), len(shape) - 1),
            "comparator": {"function": self.pick("lt", "gt", "abs_lt", "lex_lt")},
            "is_stable": True,
        }

    def xla_dequantize(self) -> Arguments:
        return {
            "input": self.rng.integers(0, 2**32, self.ints(1, 3, self.ints(1, 2)), "uint32"),
            "min_range": round(self.rng.uniform(-9, 1), 2),
            "max_range": round(self.rng.uniform(1, 99), 2),
            "mode": "MIN_COMBINED",
            "transpose_output": self.pick(True, False),
        }

    def xla_rng_bit_generator(self) -> Arguments:
        algorithm, words = self.pick((1, 2), (1, 3), (2, 2), (3, 2), (3, 3))
        return {
            "algorithm": algorithm,
            "initial_state": self.rng.integers(0, 2**64, words, "uint64"),
            "shape": np.array(self.shape(least_rank=0), "int32"),
            "dtype": np.dtype(self.pick("uint8", "uint32", "uint64")),
        }


def serialize(message: Any, values: Sequence[Any]) -> bytes:
    """Returns the bytes of a ``message`` whose fields, in order of number, have ``values``."""
    names = [field.name for field in sorted(message.DESCRIPTOR.fields, key=lambda f: f.number)]
    return message(**dict(zip(names, values, strict=True))).SerializeToString()


def run_op(op: str, kwargs: Arguments) -> list[np.ndarray]:
    """Compiles and runs a TensorFlow op on encoded arguments, and returns its outputs."""
    arguments = {key: decode(value, tf) for key, value in kwargs.items()}
    first = next(iter(arguments.values()))
    scalars = [tf.TensorSpec((), x.dtype) for x in tf.nest.flatten(first) if hasattr(x, "dtype")]
    for key in arguments.keys() & {*FUNCTION_ARGUMENTS, "comparator"}:
        specs = scalars * 2 if key != "comparator" else [s for s in scalars for _ in "ab"]
        arguments[key] = trace_function(arguments[key], specs)
    compiled = tf.function(lambda: getattr(gen_xla_ops, op)(**arguments), jit_compile=True)
    return [np.asarray(result.numpy()) for result in tf.nest.flatten(compiled())]


def trace_function(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Any:
    return tf.function(lambda *args: function(*args), autograph=False).get_concrete_function(*specs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--each", type=int, default=10, help="cases to try for each op")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sampler, lines = ArgumentSampler(options.seed), []
    # TensorFlow aborts on some cases, so they run in a process that can be replaced.
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker = new_worker()
    for op in sorted(name for name in vars(ArgumentSampler) if name.startswith("xla_")):
        for _ in range(options.each):
            kwargs = {key: encode(value) for key, value in getattr(sampler, op)().items()}
            try:
                expected = worker.submit(run_op, op, kwargs).result()
            except (tf.errors.OpError, TypeError, ValueError) as error:
                print(f"TensorFlow refuses a case of {op}: {str(error).strip()[:120]}")
                continue
            except BrokenExecutor:
                print(f"TensorFlow crashes on a case of {op}.")
                worker = new_worker()
                continue
            is_arithmetic = any(word in op for word in ARITHMETIC_OPS)
            case = {"op": op, "kwargs": kwargs, "expected": encode(expected)}
            lines.append(json.dumps(case | {"compare": "close" if is_arithmetic else "exact"}))
    options.output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
