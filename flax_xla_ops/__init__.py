"""XLA's primitives as fast, differentiable drop-in layers.

``ops``, ``spmd``, ``accelerate`` and the ``xla_*`` functions need only JAX.
``from flax_xla_ops import nnx`` loads Flax.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flax_xla_ops._core import allocator as _allocator
from flax_xla_ops._core.allocator import keep_freed_memory as keep_freed_memory

_allocator.apply_default_settings()

if TYPE_CHECKING:
    from flax_xla_ops import ops as ops
    from flax_xla_ops import spmd as spmd
    from flax_xla_ops.rewrite import accelerate as accelerate
    from flax_xla_ops.xla import *  # noqa: F403
else:
    # Import lazily, so that the command line can answer without waiting for JAX to load.
    def __getattr__(name: str) -> Any:
        if name in ("ops", "spmd", "xla"):
            return import_module(f"{__name__}.{name}")
        if name == "accelerate":
            return import_module(f"{__name__}.rewrite").accelerate
        if name == "__all__":
            return ["accelerate", "keep_freed_memory", "ops", "spmd", *__getattr__("xla").__all__]
        if name.startswith(("xla_", "Xla", "Bounded")) and name in __getattr__("__all__"):
            return getattr(__getattr__("xla"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
