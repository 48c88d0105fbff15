"""How the xla_* ops take TensorFlow's arguments, and refuse bad ones."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops import xla
from flax_xla_ops.xla._arguments.protos import parse_proto
from tests.helpers import assert_close
from tests.xla.op_arguments import CONSTANTS, CONV, INTS, MATMUL, NCW, OPS, X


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


def test_protos_their_bytes_and_jax_numbers_agree():
    message = parse_proto("", MATMUL, "DotDimensionNumbers")
    for numbers in MATMUL, message, (([1], [0]), ([], [])):
        assert_close(xla.xla_dot(X, X.T, numbers, None), X @ X.T)
    for numbers in None, ("NCW", "OIW", "NCW"), parse_proto("", NCW, "ConvolutionDimensionNumbers"):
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
    ids=["operand_precision", "algorithm", "lax name"],
)
def test_precision_reaches_xla(config, text):
    assert text in jax.jit(lambda x: xla.xla_dot(x, x.T, MATMUL, config)).lower(X).as_text()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "uint32", "complex64", "bool"])
def test_python_scalars_take_the_dtype_beside_them(dtype):
    def run(value):
        return xla.xla_pad(jnp.zeros(1, dtype), value, [1], [0], [0])

    for result in run(1), jax.jit(run)(True if dtype == "bool" else 1):
        assert (result.dtype, result.tolist()) == (dtype, [1, 0])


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
