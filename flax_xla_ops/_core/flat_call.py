"""Turns any call into a function of a flat list of arrays, which JAX can transform."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import KeyPath

from flax_xla_ops._core.pytrees import is_array, map_leaves
from flax_xla_ops._core.types import PyTree


class FlatCall:
    """The call ``fn(*args, **kwargs)``, which can be repeated with its arrays replaced.

    ``fn`` may itself be a pytree that holds arrays, as an NNX module is. Each call works on a
    copy of the pytrees, so the originals are never mutated.

    Attributes:
        parts: The pytree ``{"fn": fn, "args": args, "kwargs": kwargs}``.
        arrays: The leaves of ``parts`` that are arrays.
        paths: The key path of each of ``arrays`` within ``parts``.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}. Pass the function itself, then its arguments.")
        self.parts: PyTree = {"fn": fn, "args": args, "kwargs": kwargs}
        self.arrays: list[jax.Array] = []
        self.paths: list[KeyPath] = []

        def record_array(path: KeyPath, leaf: Any) -> Any:
            if is_array(leaf):
                self.paths.append(path)
                self.arrays.append(leaf)
            return leaf

        map_leaves(record_array, self.parts)

    def __call__(self, arrays: Iterable[jax.Array]) -> tuple[PyTree, PyTree]:
        """Makes the call on ``arrays``, and returns its output and its mutated ``parts``."""
        remaining = iter(arrays)
        parts = map_leaves(lambda _, x: next(remaining) if is_array(x) else x, self.parts)
        return parts["fn"](*parts["args"], **parts["kwargs"]), parts

    def collect_results(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Makes the call on ``arrays``, and lists the arrays that it returns or stores.

        Stored arrays, such as running statistics, count so that XLA does not drop their work.
        """
        output, parts = self(arrays)
        input_ids = set(map(id, arrays))
        stored = {id(x): x for x in jax.tree.leaves(parts) if id(x) not in input_ids}
        return list(filter(is_array, [*jax.tree.leaves(output), *stored.values()]))
