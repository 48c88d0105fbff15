"""Good and bad arguments for each op."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers import normal

X, INTS = normal(3, 4), np.arange(12, dtype="int32").reshape(3, 4)
# Serialised dimension numbers for a dot, a gather or scatter, and a convolution.
MATMUL = bytes.fromhex("0a0101120100")
ROWS = bytes.fromhex("0a01011201001a01002001")
NCW = bytes.fromhex("1801320102400150015a0102620102")
CONV = {
    "lhs": X[None],
    "rhs": normal(2, 3, 2),
    "window_strides": [1],
    "padding": [[0, 0]],
    "lhs_dilation": [],
    "rhs_dilation": [],
    "feature_group_count": 1,
    "dimension_numbers": NCW,
    "precision_config": b"",
}
DOT = {"lhs": X, "rhs": X.T, "dimension_numbers": MATMUL, "precision_config": b""}
WINDOW = {"window_dimensions": [1, 2], "window_strides": [1, 2], "padding": [[0, 0], [0, 0]]}
INDEXING = {"dimension_numbers": ROWS, "indices_are_sorted": False}
REDUCE = {"dimensions_to_reduce": [0], "reducer": lax.add}

# For each op, good arguments and then bad values for some of them.
OPS = {
    "xla_conv": (
        CONV,
        {
            "lhs": [X],
            "rhs": [INTS[None], normal(2, 5, 2)],
            "window_strides": [[1, 1], [0], [1.0]],
            "padding": [[0, 0], "SAME"],
            "lhs_dilation": [[0]],
            "feature_group_count": [0, 2],
            "dimension_numbers": [b"\xff", b"", MATMUL, 3],
            "precision_config": [b"\x0a\x01\x07", b"\x08", "fast"],
        },
    ),
    "xla_conv_v2": (
        CONV | {"preferred_element_type": "float32", "batch_group_count": 1},
        {"preferred_element_type": [None, "wide", bool], "batch_group_count": [2]},
    ),
    "xla_dot": (
        DOT,
        {
            "lhs": [X[0], X > 0],
            "rhs": [INTS.T, X],
            "dimension_numbers": [NCW, b"\x0a\x05", (([-1], [0]), ([], []))],
        },
    ),
    "xla_einsum": (
        {"a": X, "b": X, "equation": "ab,cb->ac"},
        {"a": [X[0]], "b": [INTS], "equation": ["ab->a", "ab,bc->ac", "ab,cb->az", None]},
    ),
    "xla_broadcast_helper": (
        {"lhs": X, "rhs": X[0], "broadcast_dims": [1]},
        {"rhs": [INTS[0]], "broadcast_dims": [[], [0], [2], [-1], [0, 1]]},
    ),
    "xla_dynamic_slice": (
        {"input": X, "start_indices": [0, 0], "size_indices": [1, 1]},
        {
            "input": ["text", None],
            "start_indices": [[0], [0.0, 0.0], 0],
            "size_indices": [[1], [4, 1], [-1, 1]],
        },
    ),
    "xla_dynamic_update_slice": (
        {"input": X, "update": X[:1], "indices": [0, 0]},
        {"update": [X[0], X.T, INTS], "indices": [[0]]},
    ),
    "xla_pad": (
        {
            "input": INTS,
            "padding_value": 0,
            "padding_low": [0, 0],
            "padding_high": [0, 0],
            "padding_interior": [0, 0],
        },
        {
            "padding_value": [0.5, [0], np.float32(0), 2**40],
            "padding_low": [[0], [-4, 0]],
            "padding_interior": [[-1, 0]],
        },
    ),
    "xla_gather": (
        {"operand": X, "start_indices": [0], "slice_sizes": [1, 4]} | INDEXING,
        {
            "start_indices": [[0.5], [[0, 0]], 0],
            "slice_sizes": [[1], [1, 5], [2, 4]],
            "dimension_numbers": [b"\x20\x07", b"\x01", NCW],
            "indices_are_sorted": ["yes"],
        },
    ),
    "xla_scatter": (
        {"operand": X, "scatter_indices": [0], "updates": X[:1], "update_computation": lax.add}
        | INDEXING,
        {
            "scatter_indices": [[0, 1]],
            "updates": [INTS[:1], X[0]],
            "update_computation": [None, jnp.sin, lax.gt],
            "dimension_numbers": [b"\xff"],
        },
    ),
    "xla_split_nd": (
        {"input": X, "N": 2, "num_splits": [1, 2], "paddings": []},
        {"N": [3], "num_splits": [[2], [2, 1], [0, 2]], "paddings": [[0], [0, -2]]},
    ),
    "xla_concat_nd": (
        {"inputs": [X, X], "num_concats": [1, 2], "paddings": []},
        {"inputs": [X, [], [X], [X, X.T], [X, INTS]], "num_concats": [[2]], "paddings": [[4, 0]]},
    ),
    "xla_reduce": (
        {"input": X, "init_value": 0} | REDUCE,
        {
            "init_value": [X[0], np.int32(0), 1j],
            "dimensions_to_reduce": [[2], [-1], [0, 0], 0],
            "reducer": [jnp.sin, lax.gt, max, lambda a, b: (a, b)],
        },
    ),
    "xla_variadic_reduce": (
        {"input": [X], "init_value": [0]} | REDUCE,
        {"input": [X, [X, INTS]], "init_value": [[0, 0]]},
    ),
    "xla_variadic_reduce_v2": (
        {
            "inputs": [X, INTS],
            "init_values": [0, 0],
            "dimensions_to_reduce": [0],
            "reducer": lambda a, b, c, d: (a + c, b + d),
        },
        {
            "inputs": [[X, INTS.T]],
            "init_values": [[0, 0.5]],
            "reducer": [lambda a, b, c, d: (b, a)],
        },
    ),
    "xla_reduce_window": (
        {
            "input": X,
            "init_value": 0,
            "base_dilations": [1, 1],
            "window_dilations": [1, 1],
            "computation": lax.add,
        }
        | WINDOW,
        {
            "window_dimensions": [[2], [0, 1]],
            "base_dilations": [[1]],
            "padding": [[[0, 0]]],
            "computation": [lax.gt],
        },
    ),
    "xla_select_and_scatter": (
        {"operand": X, "source": X[:, :2], "init_value": 0, "select": lax.ge, "scatter": lax.add}
        | WINDOW,
        {"source": [X, INTS[:, :2]], "select": [lax.add], "scatter": [lax.ge]},
    ),
    "xla_sort": ({"input": X}, {"input": [1.0, X * 1j]}),
    "xla_key_value_sort": ({"keys": X, "values": INTS}, {"keys": [X * 1j], "values": [INTS.T]}),
    "xla_variadic_sort": (
        {"inputs": [X], "dimension": -1, "comparator": lax.lt, "is_stable": True},
        {"inputs": [[X, X.T], []], "dimension": [2, -3], "comparator": [lax.add, jnp.sin]},
    ),
    "xla_self_adjoint_eig": (
        {"a": X[:, :3], "lower": True, "max_iter": 9, "epsilon": 0.1},
        {"a": [X, X[0], INTS[:, :3]], "lower": ["L"]},
    ),
    "xla_svd": (
        {"a": X, "max_iter": 9, "epsilon": 0.1, "precision_config": ""},
        {"a": [X[0], X * 1j, INTS], "precision_config": [b"\xff"]},
    ),
    "xla_if": (
        {
            "cond": True,
            "inputs": [X],
            "then_branch": jnp.sin,
            "else_branch": jnp.cos,
            "Tout": [np.float32],
        },
        {
            "cond": [1.0, [True]],
            "inputs": [X],
            "then_branch": [jnp.sum, lax.add],
            "else_branch": [jnp.isnan],
            "Tout": [[], [np.int32], np.float32],
        },
    ),
    "xla_while": (
        {"input": [X], "cond": lambda x: x[0, 0] < 9, "body": lambda x: x + 1},
        {
            "input": [X],
            "cond": [lambda x: (True, True), None],
            "body": [jnp.sum, jnp.isnan, lambda x: (x, x)],
        },
    ),
    "xla_dequantize": (
        {
            "input": INTS.view("uint32"),
            "min_range": 0,
            "max_range": 1,
            "mode": "MIN_COMBINED",
            "transpose_output": False,
        },
        {"input": [INTS, np.uint32(1)], "min_range": [[0.0]], "mode": ["MIN_FIRST", "SCALED"]},
    ),
    "xla_reduce_precision": (
        {"operand": X, "exponent_bits": 5, "mantissa_bits": 3},
        {"operand": [INTS], "exponent_bits": [0], "mantissa_bits": [-1]},
    ),
    "xla_rng_bit_generator": (
        {"algorithm": 2, "initial_state": np.ones(4, "uint32"), "shape": [2], "dtype": np.uint32},
        {
            "algorithm": [0, 4],
            "initial_state": [np.ones(2, "uint64"), np.ones(6, "uint32"), np.ones(4, "int32")],
            "shape": [[-1]],
            "dtype": [np.uint64, np.int32],
        },
    ),
    "xla_set_dynamic_dimension_size": (
        {"input": X, "dim_index": 0, "size": 2},
        {"dim_index": [2, -1], "size": [4, -1, 1.0, [1]]},
    ),
    "xla_remove_dynamic_dimension_size": ({"input": X, "dim_index": 0}, {"dim_index": [2]}),
    "xla_set_bound": ({"input": 1, "bound": 3}, {"input": [1.5, [1], np.int8(1)], "bound": [[3]]}),
    "xla_sharding": ({"input": X, "sharding": b""}, {"sharding": [b"\xff", b"\x0d\0\0\0\0"]}),
}

# The arguments that may not be traced.
CONSTANTS = {
    "window_strides",
    "padding",
    "lhs_dilation",
    "feature_group_count",
    "broadcast_dims",
    "size_indices",
    "padding_low",
    "slice_sizes",
    "num_splits",
    "num_concats",
    "dimensions_to_reduce",
    "window_dimensions",
    "dimension",
    "lower",
    "mantissa_bits",
    "algorithm",
    "shape",
    "dim_index",
    "bound",
    "N",
}
