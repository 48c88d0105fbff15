"""Making a call again on other arrays, for reports and checks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from flax_xla_ops._core.pytrees import is_array, map_leaves


class FlatCall:
    """A call, split into its arrays and the rest, to be made again on other arrays."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}. Pass the function itself, then its arguments.")
        self.parts = {"fn": fn, "args": args, "kwargs": kwargs}
        self.arrays: list[Any] = []
        self.paths: list[tuple[Any, ...]] = []

        def note(path: tuple[Any, ...], x: Any) -> Any:
            if is_array(x):
                self.paths.append(path)
                self.arrays.append(x)
            return x

        map_leaves(note, self.parts)

    def __call__(self, arrays: Iterable[Any]) -> tuple[Any, Any]:
        """The output, and the copies of the arguments as the function left them."""
        remaining = iter(arrays)
        parts = map_leaves(lambda _, x: next(remaining) if is_array(x) else x, self.parts)
        return parts["fn"](*parts["args"], **parts["kwargs"]), parts

    def results(self, arrays: Sequence[Any]) -> list[Any]:
        """The arrays that the call returns or stores. XLA would drop the work for any other."""
        output, parts = self(arrays)
        given = set(map(id, arrays))
        stored = {id(x): x for x in jax.tree.leaves(parts) if id(x) not in given}
        return list(filter(is_array, [*jax.tree.leaves(output), *stored.values()]))
