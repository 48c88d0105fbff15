"""TensorFlow's ``Xla*`` ops, under TensorFlow's names and with its arguments.

Each ``xla_name`` has a twin ``XlaName`` that takes only keywords. Protos may be messages,
their bytes, or JAX's equivalents. TensorFlow is never imported.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flax_xla_ops.xla._bounded import (
    BoundedArray,
    xla_remove_dynamic_dimension_size,
    xla_set_bound,
    xla_set_dynamic_dimension_size,
)
from flax_xla_ops.xla._collectives import xla_all_reduce, xla_reduce_scatter, xla_replica_id
from flax_xla_ops.xla._contractions import (
    xla_broadcast_helper,
    xla_conv,
    xla_conv_v2,
    xla_dot,
    xla_dot_v2,
    xla_einsum,
)
from flax_xla_ops.xla._control_flow import xla_if, xla_optimization_barrier, xla_while
from flax_xla_ops.xla._decorators import make_camel_case_alias
from flax_xla_ops.xla._linalg import xla_self_adjoint_eig, xla_svd
from flax_xla_ops.xla._numerics import xla_dequantize, xla_reduce_precision, xla_rng_bit_generator
from flax_xla_ops.xla._reductions import (
    xla_reduce,
    xla_reduce_window,
    xla_select_and_scatter,
    xla_variadic_reduce,
    xla_variadic_reduce_v2,
)
from flax_xla_ops.xla._sharding import (
    xla_sharding,
    xla_spmd_full_to_shard_shape,
    xla_spmd_shard_to_full_shape,
)
from flax_xla_ops.xla._slices import (
    xla_concat_nd,
    xla_dynamic_slice,
    xla_dynamic_update_slice,
    xla_gather,
    xla_pad,
    xla_scatter,
    xla_split_nd,
)
from flax_xla_ops.xla._sorting import xla_key_value_sort, xla_sort, xla_variadic_sort
from flax_xla_ops.xla._transfers import xla_recv, xla_recv_from_host, xla_send, xla_send_to_host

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

_TWINS = [make_camel_case_alias(globals()[name]) for name in __all__ if name.startswith("xla_")]
globals().update({twin.__name__: twin for twin in _TWINS})
__all__ += [twin.__name__ for twin in _TWINS]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
