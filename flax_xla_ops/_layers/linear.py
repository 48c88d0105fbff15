"""Logic of the dense, einsum and embedding layers.

A "hook" is the attribute through which a stock layer calls its matmul or convolution, such as
``dot_general``.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops import ops
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops.ops._quantization import check_quantize

MatmulFn: TypeAlias = Callable[..., jax.Array]


def select_matmul(hook: MatmulFn | None, default: MatmulFn, quantize: str | None) -> MatmulFn:
    """Returns the user's own ``hook``, or else ``default`` with ``quantize`` applied."""
    check_quantize(quantize)
    # A copied layer passes on the hook that an earlier call returned, which may be a partial.
    is_default = hook is None or getattr(hook, "func", hook) is default
    if quantize is None:
        return default if hook is None else hook
    if not is_default:
        raise ValueError(
            f"quantize is {quantize!r}, but the matmul function is {hook!r}. Pass only one."
        )
    return _bind_quantize(default, quantize)


@cache  # partials compare by identity, and layers with unequal attributes compile separately
def _bind_quantize(matmul: MatmulFn, quantize: str) -> MatmulFn:
    return partial(matmul, quantize=quantize)


class UpcastingMatmul:
    """Wraps a layer's hook for one call, and upcasts a low-precision result to float32.

    Stock then adds the bias in float32, so the bias's gradient is summed in float32 too.
    """

    def __init__(self, matmul: MatmulFn) -> None:
        self._matmul = matmul
        self._output_dtype: np.dtype | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        y = self._matmul(*args, **kwargs)
        # See test_flax_passes_the_kernel_last_to_a_hook.
        kernel = [x for x in args if isinstance(x, jax.Array)][-1]
        self._output_dtype = jnp.result_type(y, kernel)  # the bias has the kernel's dtype
        return upcast(y)

    def downcast(self, y: jax.Array) -> jax.Array:
        """Casts the layer's output back to the dtype that stock gives it."""
        return y if self._output_dtype in (None, y.dtype) else y.astype(self._output_dtype)


def parse_einsum_str(einsum_str: str) -> str:
    """Returns the equation without spaces, checked to have two operands and an explicit output."""
    equation = einsum_str.replace(" ", "")
    if "->" not in equation or equation.count(",") != 1:
        raise ValueError(f"einsum_str is {equation!r}. Give it two operands and '->'.")
    return equation


def lookup(table: jax.Array, inputs: jax.Array) -> jax.Array:
    """Returns the rows of an embedding table. As in stock, a one-row table serves every index."""
    if not jnp.issubdtype(inputs.dtype, jnp.integer):
        raise ValueError(f"inputs has dtype {inputs.dtype}. Pass integers.")
    return ops.embed(table, jnp.zeros_like(inputs) if len(table) == 1 else inputs)
