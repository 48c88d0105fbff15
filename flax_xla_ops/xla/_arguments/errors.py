"""Context for error messages: the op, and the arguments at fault."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import jax


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Puts ``prefix`` before the message of any error that a bad argument can cause."""
    try:
        yield
    except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
        error.args = (f"{prefix}: {error}",)
        raise


def describe_in_errors(**arguments: object) -> AbstractContextManager[None]:
    """Lists ``arguments`` before any error, since lax's messages do not use their names."""
    descriptions = (
        f"{name} of shape {x.shape}" if isinstance(x, jax.Array) else f"{name}={x!r}"
        for name, x in arguments.items()
    )
    return prefix_errors(f"with {', '.join(descriptions)}")
