"""How the xla_* ops take TensorFlow's arguments, and refuse bad ones."""

import dataclasses
import gc
import inspect
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flax_xla_ops
from flax_xla_ops import xla
from flax_xla_ops.xla._arguments.protos import parse
from tests.helpers import assert_close, assert_matches_finite_differences, normal

X, INTS = normal(3, 4), np.arange(12, dtype="int32").reshape(3, 4)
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


@pytest.mark.parametrize("name", OPS)
def test_errors_name_the_op_and_the_argument(name):
    op, (good, bad) = getattr(xla, name), OPS[name]
    op(**good)
    for argument, values in bad.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=rf"(?s)^{name}: .*\b{argument}\b"):
                op(**good | {argument: value})
    for argument in CONSTANTS & good.keys():
        with pytest.raises(TypeError, match=f"^{name}: {argument} is .*(traced|Tracer)"):
            jax.jit(lambda x, key=argument: op(**good | {key: x}))(np.array(good[argument]))


def test_every_op_has_a_keyword_only_twin():
    names = [name for name in flax_xla_ops.__all__ if name.lower().startswith("xla")]
    twins = {name.lower(): getattr(flax_xla_ops, name) for name in names if name[0] == "X"}
    for name in (name for name in names if name[0] == "x"):
        op, twin = getattr(flax_xla_ops, name), twins.pop(name.replace("_", ""))
        plain, keywords = (inspect.signature(f).parameters for f in (op, twin))
        assert list(plain) == list(keywords)
        assert (list(plain)[-1], plain["name"].default) == ("name", None)
        assert {p.kind for p in keywords.values()} == {inspect.Parameter.KEYWORD_ONLY}
    assert not twins
    assert_close(flax_xla_ops.XlaSplitND(**OPS["xla_split_nd"][0]), [X[:, :2], X[:, 2:]])
    with pytest.raises(TypeError, match="XlaSort: too many positional"):
        flax_xla_ops.XlaSort(X)


def test_name_is_a_scope():
    lowered = jax.jit(partial(xla.xla_dot, **DOT, name="my_product")).lower()
    assert "my_product" in lowered.as_text(debug_info=True)


def test_protos_their_bytes_and_jax_numbers_agree():
    message = parse("", MATMUL, "DotDimensionNumbers")
    for numbers in MATMUL, message, (([1], [0]), ([], [])):
        assert_close(xla.xla_dot(X, X.T, numbers, None), X @ X.T)
    for numbers in None, ("NCW", "OIW", "NCW"), parse("", NCW, "ConvolutionDimensionNumbers"):
        assert_close(xla.xla_conv(**CONV | {"dimension_numbers": numbers}), xla.xla_conv(**CONV))
    with pytest.raises(TypeError, match="dimension_numbers is of type DotDimensionNumbers"):
        xla.xla_conv(**CONV | {"dimension_numbers": message})


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (b"\x0a\x02\x02\x01", "[HIGHEST, HIGH]"),
        (b"\x10\x0b", "accumulation_type = f32"),
        ("highest", "[HIGHEST, HIGHEST]"),
    ],
)
def test_precision_reaches_xla(config, text):
    assert text in jax.jit(lambda x: xla.xla_dot(x, x.T, MATMUL, config)).lower(X).as_text()


@pytest.mark.parametrize(
    ("lhs", "rhs", "result"),
    [
        ("int8", "uint8", "int32"),
        ("int32", "int32", "int8"),
        ("uint8", "uint8", "int16"),
        ("uint32", "int8", "int32"),
        ("int8", "int8", "float32"),
        ("int32", "bfloat16", "float32"),
        ("float32", "float32", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float32", "int32"),
        ("float32", "int8", "complex64"),
    ],
)
def test_any_dtypes_in_v2(lhs, rhs, result):
    a, b = ((INTS * 23 - 99).astype(jnp.dtype(dtype)) for dtype in (lhs, rhs))
    want = (a.astype("int64") @ b.astype("int64").T).astype(jnp.dtype(result))
    assert_close(xla.xla_dot_v2(a, b.T, MATMUL, b"", result), want, 0)
    geometry = [1], [[0, 0]], [], [], 1, NCW, b""
    assert_close(xla.xla_conv_v2(a[..., None], b[..., None], *geometry, result)[..., 0], want, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "uint32", "complex64", "bool"])
def test_python_scalars_take_the_dtype_beside_them(dtype):
    def run(value):
        return xla.xla_pad(jnp.zeros(1, dtype), value, [1], [0], [0])

    for result in run(1), jax.jit(run)(True if dtype == "bool" else 1):
        assert (result.dtype, result.tolist()) == (dtype, [1, 0])


@pytest.mark.parametrize(("condition", "steps"), [(lambda n: 3 - n, 3), (lambda n: jnp.ones(0), 0)])
def test_numeric_and_array_conditions(condition, steps):
    assert xla.xla_while([0], condition, lambda n: n + 1) == [steps]


def test_a_weakly_typed_array_is_not_a_python_number():
    large, numbers = jnp.full(2, 300), (([0], [0]), ([], []))
    assert xla.xla_dot_v2(large, jnp.ones(2, "int8"), numbers, None, jnp.int32) == 600
    with pytest.raises(TypeError, match="update has dtype int8"):
        xla.xla_dynamic_update_slice(large, jnp.ones(1, "int8"), [0])


def test_any_callable_is_a_function():
    @dataclasses.dataclass(slots=True)
    class Scaled:
        factor: int

        def __call__(self, a, b):
            return a + self.factor * b

    assert xla.xla_reduce(INTS[0], 0, [0], Scaled(2)) == 12


def test_functions_are_not_kept_alive():
    def reducer(a, b):
        return a + 2 * b

    xla.xla_reduce(X, 0.0, [0], reducer)
    alive = weakref.ref(reducer)
    del reducer
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(("algorithm", "words"), [(1, 2), (1, 3), (2, 2)])
def test_a_uint32_state_gives_the_same_bits(algorithm, words):
    states = np.random.default_rng(0).integers(2**64, size=(2, words), dtype="uint64")
    generate = partial(xla.xla_rng_bit_generator, algorithm, shape=[3, 2], dtype=np.uint32)
    got = jax.vmap(generate)(states.view("uint32"))
    with jax.enable_x64(True):
        for state, *results in zip(states, *got, strict=True):
            for a, b in zip(results, generate(state), strict=True):
                np.testing.assert_array_equal(a, np.asarray(b).view("uint32"))


def test_reduce_precision_has_derivatives():
    assert_matches_finite_differences(lambda x: xla.xla_reduce_precision(x, 11, 50), X)


def test_reductions_honour_dynamic_sizes():
    @jax.jit
    def run(rows, columns):
        x = xla.xla_set_dynamic_dimension_size(X, 0, rows)
        x = xla.xla_set_dynamic_dimension_size(x, 1, columns)
        return [xla.xla_reduce(x, 1.0, dims, lax.add) for dims in ([0], [1], [0, 1], [])]

    for rows, columns in (2, 3), (0, 1), (9, 4):
        part = X[:rows, :columns]
        want = [1 + part.sum(0), 1 + part.sum(1), np.asarray(1 + part.sum()), part]
        assert_close(list(map(np.asarray, run(rows, columns))), want)


def test_other_ops_ask_for_a_dynamic_size_to_be_removed():
    x = xla.xla_set_dynamic_dimension_size(X, 1, 2)
    for use in xla.xla_sort, jnp.sin, lambda x: x + 1, lambda x: xla.xla_concat_nd([x], [1, 1]):
        with pytest.raises(TypeError, match="Call xla_remove_dynamic_dimension_size first"):
            use(x)
    assert_close(xla.xla_remove_dynamic_dimension_size(x, 1), X)
