"""What every ``xla_*`` function shares: its name in errors and profiles, and its twin."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

import jax

from flax_xla_ops.spmd._shards.per_shard import takes_shards

Op = TypeVar("Op", bound=Callable[..., Any])


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Puts ``culprit`` before the message of any error about arguments."""
    try:
        yield
    except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
        error.args = (f"{culprit}: {error}",)
        raise


def xla_op(function: Op) -> Op:
    """An op that, given ``Shards``, runs on each device's local arrays."""
    return xla_op_across_devices(takes_shards(function))


def xla_op_across_devices(function: Op) -> Op:
    """Runs an op in the scope of its ``name`` argument, and names it in errors."""
    return cast(Op, _named(function, function.__name__, inspect.signature(function)))


def make_camel_case_alias(op: Callable[..., Any]) -> Callable[..., Any]:
    """``XlaConvV2`` from ``xla_conv_v2``: the same op, taking only keywords."""
    words = op.__name__.split("_")
    title = "".join("ND" if word == "nd" else word.capitalize() for word in words)
    signature = inspect.signature(op)
    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in signature.parameters.values()]
    twin = _named(vars(op)["__wrapped__"], title, signature.replace(parameters=keywords))
    twin.__doc__ = f"``{op.__name__}``, taking only keywords."
    twin.__module__ = "flax_xla_ops.xla"
    return twin


def _named(function: Callable[..., Any], title: str, signature: inspect.Signature) -> Any:
    @wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        with blaming(title):
            name = signature.bind(*args, **kwargs).arguments.get("name")
            with jax.named_scope(name) if name else nullcontext():
                return function(*args, **kwargs)

    op.__name__ = op.__qualname__ = title
    op.__signature__ = signature  # type: ignore[attr-defined]
    return op
