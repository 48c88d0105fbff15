"""The trainer behind the command line. Datasets are in ``flax_xla_ops.training.data``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Options", "evaluate", "restore", "train"]

if TYPE_CHECKING:
    from flax_xla_ops.training.loop import train
    from flax_xla_ops.training.options import Options
    from flax_xla_ops.training.scoring import evaluate
    from flax_xla_ops.training.trained import restore
else:
    _MODULES = {"Options": "options", "evaluate": "scoring", "restore": "trained", "train": "loop"}

    # Lazy, so that the command line can parse its arguments without importing JAX.
    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
