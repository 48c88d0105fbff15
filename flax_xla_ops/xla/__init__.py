"""TensorFlow's ``Xla*`` ops, under TensorFlow's names and with its arguments.

Each ``xla_name`` has an alias ``XlaName`` that takes only keywords. TensorFlow is never imported.

- A proto may be the message, its bytes, or JAX's equivalent.
- Strides, padding, sizes and dimensions are constants: lists or concrete arrays. Start indices,
  initial values and dynamic sizes may be traced.
- A Python number takes the dtype of the array beside it.
- Given ``spmd.Shards``, an op runs on each device's local arrays.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flax_xla_ops.xla._bounded import (
    BoundedArray,
    xla_remove_dynamic_dimension_size,
    xla_set_bound,
    xla_set_dynamic_dimension_size,
)
from flax_xla_ops.xla._broadcast import xla_broadcast_helper
from flax_xla_ops.xla._collectives import xla_all_reduce, xla_reduce_scatter, xla_replica_id
from flax_xla_ops.xla._contractions import xla_conv, xla_conv_v2, xla_dot, xla_dot_v2, xla_einsum
from flax_xla_ops.xla._control_flow import xla_if, xla_optimization_barrier, xla_while
from flax_xla_ops.xla._decorators import make_camel_case_alias
from flax_xla_ops.xla._gather_scatter import xla_gather, xla_scatter
from flax_xla_ops.xla._linalg import xla_self_adjoint_eig, xla_svd
from flax_xla_ops.xla._quantization import xla_dequantize, xla_reduce_precision
from flax_xla_ops.xla._random_bits import xla_rng_bit_generator
from flax_xla_ops.xla._reductions import xla_reduce, xla_variadic_reduce, xla_variadic_reduce_v2
from flax_xla_ops.xla._sharding import (
    xla_sharding,
    xla_spmd_full_to_shard_shape,
    xla_spmd_shard_to_full_shape,
)
from flax_xla_ops.xla._slices import xla_dynamic_slice, xla_dynamic_update_slice, xla_pad
from flax_xla_ops.xla._sorting import xla_key_value_sort, xla_sort, xla_variadic_sort
from flax_xla_ops.xla._split_concat import xla_concat_nd, xla_split_nd
from flax_xla_ops.xla._transfers import xla_recv, xla_recv_from_host, xla_send, xla_send_to_host
from flax_xla_ops.xla._windows import xla_reduce_window, xla_select_and_scatter

__all__ = [
    "BoundedArray",
    "xla_all_reduce",
    "xla_broadcast_helper",
    "xla_concat_nd",
    "xla_conv",
    "xla_conv_v2",
    "xla_dequantize",
    "xla_dot",
    "xla_dot_v2",
    "xla_dynamic_slice",
    "xla_dynamic_update_slice",
    "xla_einsum",
    "xla_gather",
    "xla_if",
    "xla_key_value_sort",
    "xla_optimization_barrier",
    "xla_pad",
    "xla_recv",
    "xla_recv_from_host",
    "xla_reduce",
    "xla_reduce_precision",
    "xla_reduce_scatter",
    "xla_reduce_window",
    "xla_remove_dynamic_dimension_size",
    "xla_replica_id",
    "xla_rng_bit_generator",
    "xla_scatter",
    "xla_select_and_scatter",
    "xla_self_adjoint_eig",
    "xla_send",
    "xla_send_to_host",
    "xla_set_bound",
    "xla_set_dynamic_dimension_size",
    "xla_sharding",
    "xla_sort",
    "xla_split_nd",
    "xla_spmd_full_to_shard_shape",
    "xla_spmd_shard_to_full_shape",
    "xla_svd",
    "xla_variadic_reduce",
    "xla_variadic_reduce_v2",
    "xla_variadic_sort",
    "xla_while",
]

_ALIASES = [make_camel_case_alias(globals()[name]) for name in __all__ if name.startswith("xla_")]
globals().update({alias.__name__: alias for alias in _ALIASES})
__all__ += [alias.__name__ for alias in _ALIASES]

if TYPE_CHECKING:  # type checkers cannot see the aliases

    def __getattr__(name: str) -> Callable[..., Any]: ...
