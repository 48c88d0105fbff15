"""The JSON description from which a run's model is rebuilt."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

import flax.nnx
import jax

from flax_xla_ops import nnx
from flax_xla_ops.models import MODELS, shard_params

# Constructor arguments that come from the data or from other flags, and not from --set.
_RESERVED_OPTIONS = {"channels", "classes", "vocabulary", "context", "dtype", "layers", "rngs"}


@dataclass(frozen=True)
class ModelConfig:
    """A model of ``MODELS`` and its arguments, stored in ``run.json`` as ``about.blueprint``.

    ``options`` includes the default arguments, so that a run survives a change to them.
    """

    name: str
    options: dict[str, Any]
    dtype: str = "float32"
    layers: str = "xla"

    @classmethod
    def with_defaults(
        cls, name: str, sizes: dict[str, int], overrides: dict[str, Any], dtype: str, layers: str
    ) -> Self:
        """Combines the ``sizes`` of the data, the model's defaults and the user's ``overrides``."""
        return cls(name, sizes | _default_options(name) | overrides, dtype, layers)

    def build(self, seed: int) -> nnx.Module:
        """Initialises the model, sharded over the current mesh."""

        @jax.jit
        def init(seed: jax.Array) -> nnx.Module:
            options = runtime_options(self.dtype, self.layers, seed)
            model = MODELS[self.name].build(**self.options, **options)
            shard_params(model)
            return model

        try:
            return init(seed)
        except TypeError as error:
            raise ValueError(f"{self.name} cannot be built with {self.options}: {error}") from error


def runtime_options(dtype: str, layers: str, seed: int | jax.Array) -> dict[str, Any]:
    """Returns the ``dtype``, ``layers`` and ``rngs`` arguments of a model's constructor."""
    # XLA's generator (rbg) compiles in a third of the time, but its dropout masks vary by mesh.
    rngs = nnx.Rngs(params=jax.random.key(seed, impl="rbg"), dropout=jax.random.key(seed))
    return {"dtype": dtype, "layers": flax.nnx if layers == "stock" else nnx, "rngs": rngs}


def check_overrides(name: str, overrides: dict[str, Any]) -> None:
    """Raises if the model has no option for one of ``overrides``."""
    defaults = _default_options(name)
    if unknown := overrides.keys() - defaults.keys():
        listing = ", ".join(f"{option}={value}" for option, value in defaults.items())
        raise ValueError(f"{name} has no option {min(unknown)!r}. It has {listing}.")


def _default_options(name: str) -> dict[str, Any]:
    build: Any = MODELS[name].build  # A class, or a functools.partial of one.
    # NNX's metaclass hides the class's own signature.
    _, *parameters = inspect.signature(getattr(build, "func", build).__init__).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.name not in _RESERVED_OPTIONS}
    return defaults | getattr(build, "keywords", {})
