"""The CamelCase aliases, and the ``name`` argument."""

import inspect
from functools import partial

import jax
import pytest

import flax_xla_ops
from flax_xla_ops import xla
from tests.helpers import assert_close
from tests.xla.op_arguments import DOT, OPS, X


def test_every_op_has_a_keyword_only_alias():
    names = [name for name in flax_xla_ops.__all__ if name.lower().startswith("xla")]
    aliases = {name.lower(): getattr(flax_xla_ops, name) for name in names if name[0] == "X"}
    for name in (name for name in names if name[0] == "x"):
        op, alias = getattr(flax_xla_ops, name), aliases.pop(name.replace("_", ""))
        plain, keywords = (inspect.signature(f).parameters for f in (op, alias))
        assert list(plain) == list(keywords)
        assert (list(plain)[-1], plain["name"].default) == ("name", None)
        assert {p.kind for p in keywords.values()} == {inspect.Parameter.KEYWORD_ONLY}
    assert not aliases
    assert_close(flax_xla_ops.XlaSplitND(**OPS["xla_split_nd"][0]), [X[:, :2], X[:, 2:]])
    with pytest.raises(TypeError, match="XlaSort: too many positional"):
        flax_xla_ops.XlaSort(X)


def test_an_alias_has_the_docstring_of_its_op():
    first_line, rest = xla.XlaConvV2.__doc__.split("\n\n", 1)
    assert first_line == "This alias of ``xla_conv_v2`` takes only keywords."
    assert rest == inspect.getdoc(xla.xla_conv_v2)


def test_name_is_a_named_scope():
    lowered = jax.jit(partial(xla.xla_dot, **DOT, name="my_product")).lower()
    assert "my_product" in lowered.as_text(debug_info=True)
