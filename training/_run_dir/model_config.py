"""JSON from which one of the sample models is built again."""

import inspect
from dataclasses import dataclass
from typing import Any

import flax.nnx
import jax

from flax_xla_ops import nnx
from flax_xla_ops.models import MODELS, shard_params

_SET_ELSEWHERE = {"channels", "classes", "vocabulary", "context", "dtype", "layers", "rngs"}


@dataclass(frozen=True)
class ModelConfig:
    """``options`` holds every argument, so a run outlives a change of the defaults."""

    name: str
    options: dict[str, Any]
    dtype: str = "float32"
    layers: str = "xla"

    @classmethod
    def of(
        cls, name: str, sizes: dict[str, int], chosen: dict[str, Any], **how: str
    ) -> "ModelConfig":
        return cls(name, sizes | _defaults(name) | chosen, **how)

    def build(self, seed: int) -> nnx.Module:
        """The model, laid out on the mesh in force."""

        @jax.jit
        def built(seed: jax.Array) -> nnx.Module:
            model = MODELS[self.name].build(
                **self.options, **compute_options(self.dtype, self.layers), rngs=streams(seed)
            )
            shard_params(model)
            return model

        try:
            return built(seed)
        except TypeError as error:
            raise ValueError(f"{self.name} cannot be built with {self.options}: {error}") from error


def compute_options(dtype: str, layers: str) -> dict[str, Any]:
    return {"dtype": dtype, "layers": flax.nnx if layers == "stock" else nnx}


def streams(seed: Any) -> nnx.Rngs:
    """XLA's own generator compiles in a third of the time, but its masks would vary by mesh."""
    return nnx.Rngs(params=jax.random.key(seed, impl="rbg"), dropout=jax.random.key(seed))


def check_options(name: str, chosen: dict[str, Any]) -> None:
    known = _defaults(name)
    if unknown := chosen.keys() - known.keys():
        listed = ", ".join(f"{option}={value}" for option, value in known.items())
        raise ValueError(f"{name} has no option {min(unknown)!r}. It has {listed}.")


def _defaults(name: str) -> dict[str, Any]:
    build: Any = MODELS[name].build
    # NNX's metaclass hides the class's own signature.
    _, *parameters = inspect.signature(getattr(build, "func", build).__init__).parameters.values()
    own = {p.name: p.default for p in parameters if p.name not in _SET_ELSEWHERE}
    return own | getattr(build, "keywords", {})
