"""What every ``xla_*`` function shares: its name in errors, its scope and its CamelCase alias."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, cast

import jax

from flax_xla_ops._core.types import Function
from flax_xla_ops.spmd._shards.per_shard import takes_shards
from flax_xla_ops.xla._arguments.errors import prefix_errors


def xla_op(function: Function) -> Function:
    """Defines an op that, given ``Shards``, runs on each device's local arrays."""
    return xla_op_across_devices(takes_shards(function))


def xla_op_across_devices(function: Function) -> Function:
    """Defines an op that handles ``Shards`` itself."""
    return cast(Function, _make_op(function, function.__name__, inspect.signature(function)))


def make_camel_case_alias(op: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a keyword-only alias of ``op``, such as ``XlaConvV2`` for ``xla_conv_v2``."""
    words = op.__name__.split("_")
    alias_name = "".join("ND" if word == "nd" else word.capitalize() for word in words)
    signature = inspect.signature(op)
    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in signature.parameters.values()]
    alias = _make_op(vars(op)["__wrapped__"], alias_name, signature.replace(parameters=keywords))
    summary = f"This alias of ``{op.__name__}`` takes only keywords."
    alias.__doc__ = f"{summary}\n\n{inspect.getdoc(op) or ''}"
    alias.__module__ = "flax_xla_ops.xla"
    return alias


def _make_op(
    function: Callable[..., Any], op_name: str, signature: inspect.Signature
) -> Callable[..., Any]:
    """Wraps ``function`` to run in the scope of its ``name``, with ``op_name`` before errors."""

    @wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        with prefix_errors(op_name):
            scope = signature.bind(*args, **kwargs).arguments.get("name")
            with jax.named_scope(scope) if scope else nullcontext():
                return function(*args, **kwargs)

    op.__name__ = op.__qualname__ = op_name
    op.__signature__ = signature  # type: ignore[attr-defined]
    return op
