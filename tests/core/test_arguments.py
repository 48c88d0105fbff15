"""Static arguments: their canonical forms, and errors that name them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops._core.arguments import (
    canonicalize_axes,
    check_divides,
    parse_dims,
    parse_int,
    parse_padding,
    parse_per_dim,
    to_hashable,
)


def test_parse_int_returns_a_python_integer():
    assert repr(parse_int("n", np.int8(3))) == "3"
    assert parse_int("n", 0, minimum=0) == 0


@pytest.mark.parametrize("value", [0, 2.0, "2", None], ids=repr)
def test_parse_int_refuses(value):
    with pytest.raises(ValueError, match=rf"n is {value!r}\. .* at least 1"):
        parse_int("n", value)


def test_parse_per_dim_gives_one_integer_for_each_dimension():
    assert parse_per_dim("strides", 3, 2) == (3, 3)
    assert repr(parse_per_dim("strides", np.array([2, 3]), 2)) == "(2, 3)"
    assert parse_per_dim("strides", None, 2) == (1, 1)
    assert parse_per_dim("width", None, 2, minimum=0) == (0, 0)


@pytest.mark.parametrize("value", [0, (1,), (1, 1, 1), (1, 0), (1, 1.5)], ids=repr)
def test_parse_per_dim_refuses(value):
    with pytest.raises(ValueError, match=r"strides is .* Pass 2 integers"):
        parse_per_dim("strides", value, 2)


def test_parse_padding_takes_names_integers_and_pairs():
    assert parse_padding("same", 2, ("SAME",)) == "SAME"
    assert parse_padding(1, 2, ()) == ((1, 1), (1, 1))
    assert parse_padding([2, (0, -1)], 2, ()) == ((2, 2), (0, -1))


@pytest.mark.parametrize("padding", ["VALID", 1.5, None, [1], [1, (1, 2, 3)]], ids=repr)
def test_parse_padding_refuses(padding):
    with pytest.raises(ValueError, match=r"padding is .* Pass 'SAME', an integer, or 2"):
        parse_padding(padding, 2, ("SAME",))


def test_parse_dims_keeps_the_order():
    assert parse_dims("dims", [2, 0], 3) == (2, 0)
    assert parse_dims("dims", [], 0) == ()


@pytest.mark.parametrize("value", [0, [3], [-1], [1, 1], [0.0]], ids=repr)
def test_parse_dims_refuses(value):
    with pytest.raises(ValueError, match=r"dims is .* rank 3"):
        parse_dims("dims", value, 3)


def test_canonicalize_axes_sorts_and_wraps():
    x = np.zeros((2, 3, 4))
    assert canonicalize_axes(x, -1) == (2,)
    assert canonicalize_axes(x, (-1, 0, 2)) == (0, 2)
    with pytest.raises(ValueError, match=r"feature_axes is -4, .* from -3 to 2"):
        canonicalize_axes(x, -4, "feature_axes")


def test_check_divides():
    check_divides("groups", 3, "features", 6)
    with pytest.raises(ValueError, match="groups is 4, which does not divide the 6 features"):
        check_divides("groups", 4, "features", 6)


def test_to_hashable_converts_nested_containers():
    value = [np.array([[1, 2]]), jnp.array(3), range(2), "SAME", None]
    assert to_hashable(value) == (((1, 2),), 3, (0, 1), "SAME", None)


def test_to_hashable_keeps_a_named_tuple():
    numbers = to_hashable(lax.ConvDimensionNumbers([0, 1], [1, 0], [0, 1]))
    assert numbers.rhs_spec == (1, 0)


def test_to_hashable_refuses_a_tracer():
    with pytest.raises(TypeError, match="must be constants"):
        jax.eval_shape(lambda n: to_hashable([n]), 1)
