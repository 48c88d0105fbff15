"""Making a stock layer sum its bias's gradient in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flax_xla_ops._core.dtypes import widened


class WideProduct:
    """Stands in for a layer's product during one call, so that the bias meets a wide array."""

    def __init__(self, product: Callable[..., jax.Array]) -> None:
        self._product = product
        self._dtype: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        y = self._product(*args, **kwargs)
        self._dtype = jnp.result_type(y, [x for x in args if isinstance(x, jax.Array)][-1])
        return widened(y)

    def narrowed(self, y: jax.Array) -> jax.Array:
        """The layer's output, in the dtype that stock gives it."""
        return y if self._dtype in (None, y.dtype) else y.astype(self._dtype)
