"""Picks a method for a convolution from its geometry, type and number of devices.

The thresholds are where the methods' measured times cross; ``docs/convolution.md``
states the rules in words.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax

from flax_xla_ops._core.shapes import largest_divisor
from flax_xla_ops._lowering.portable.conv import decompose, space_to_depth, winograd
from flax_xla_ops._lowering.portable.conv.broadcast import BROADCAST_PRODUCTS
from flax_xla_ops._lowering.portable.conv.im2col import MATRIX_PRODUCT
from flax_xla_ops._lowering.portable.conv.native import NATIVE, NATIVE_BY_PHASE
from flax_xla_ops._lowering.portable.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.conv.shifted import SHIFTED_PRODUCTS
from flax_xla_ops._lowering.portable.conv.winograd import WINOGRAD

_VECTOR_WIDTH = 16
_PIXELS_PER_CHUNK = 4096
# Past this, glibc maps a buffer anew on each call, and page faults outweigh any saving.
_MOST_SCRATCH_BYTES = 32 << 20
_CACHED_BYTES = 12 << 20
_MOST_COPIES_ON_A_MESH = 64
_WINOGRAD_START = 10**7
"""What launching its passes costs, in multiplications."""
# With the rows split over one mesh axis and replicated over another, older partitioners
# add a convolution's kernel gradient up once for each replica.
_XLA_OVERCOUNTS = jax.__version_info__ < (0, 12, 1)


class Plan(NamedTuple):
    method: Method
    reason: str


_STOCK = Plan(NATIVE, "nothing is measured faster")
_ONE_POSITION = Plan(MATRIX_PRODUCT, "the window is one position")
_NO_OVERLAP = Plan(MATRIX_PRODUCT, "the windows do not overlap")
_HOLES = "XLA would multiply by the holes in the input"


def plan(problem: Problem) -> Plan:
    """The first rule that applies."""
    if problem.groups > 1:
        return _grouped(problem)
    if problem.taps == 1:
        return _ONE_POSITION
    return _dense_on_a_mesh(problem) if problem.on_a_mesh else _dense(problem)


def _grouped(problem: Problem) -> Plan:
    if problem.window_dims and (
        min(problem.inputs, problem.outputs) == 1 or problem.inputs * problem.outputs <= 4
    ):
        return Plan(SHIFTED_PRODUCTS, "the groups are too narrow for matrix products")
    if not problem.on_a_mesh:
        return _by_broadcast(problem) or _merging(_wide_groups, problem, problem.groups)
    on_each_device, uneven = divmod(problem.groups, problem.partitioning.devices)
    if not uneven and _copies(problem) <= _MOST_COPIES_ON_A_MESH:
        batched = Plan(MATRIX_PRODUCT, "a batched product follows any split of the arrays")
        return _merging(lambda _: batched, problem, on_each_device)
    looped = _merging(_group_by_group, problem, problem.groups)
    return Plan(decompose.on_whole_channels(looped.method), looped.reason)


def _by_broadcast(problem: Problem) -> Plan | None:
    strided = problem.kernel_gradient and any(
        window_dim.stride > 1 for window_dim in problem.window_dims
    )
    most_outputs = 32 if strided or problem.input_is_dilated else 24
    if problem.taps == 1 or problem.outputs > most_outputs:
        return None
    method = BROADCAST_PRODUCTS
    if problem.kernel_gradient and not problem.batch_is_symbolic:  # each example has its own sums
        sums = _bytes(problem, problem.taps * problem.groups * problem.inputs * problem.outputs)
        if (size := largest_divisor(problem.batch, _CACHED_BYTES // sums)) < problem.batch:
            method = decompose.in_chunks(method, size)
    return Plan(method, "the outputs of a group fill only a few vectors")


def _merging(then: Callable[[Problem], Plan], problem: Problem, neighbours: int) -> Plan:
    """Widens narrow groups towards a vector, merging only within runs of ``neighbours``."""
    most = _VECTOR_WIDTH // max(problem.inputs, problem.outputs)
    count = largest_divisor(neighbours, most)
    # The zeros between merged groups would carry one vmapped example's NaN to the next.
    if count == 1 or (problem.groups_are_examples and not problem.kernel_gradient):
        return then(problem)
    wider = decompose.merged(problem, count)
    inner = then(wider) if wider.groups > 1 else plan(wider)
    return Plan(decompose.merging_groups(inner.method, count), inner.reason)


def _wide_groups(problem: Problem) -> Plan:
    if problem.taps == 1:
        return _ONE_POSITION
    return _by_winograd(problem) or _group_by_group(problem)


def _group_by_group(problem: Problem) -> Plan:
    inner = plan(decompose.one_group(problem))
    return Plan(decompose.group_by_group(inner.method), inner.reason)


def _dense_on_a_mesh(problem: Problem) -> Plan:
    if problem.kernel_gradient and problem.partitioning.several_axes and _XLA_OVERCOUNTS:
        few_copies = _copies(problem) <= _MOST_COPIES_ON_A_MESH
        method = MATRIX_PRODUCT if few_copies else SHIFTED_PRODUCTS
        return Plan(method, "this JAX's own convolution can be wrong on such a mesh")
    if len(problem.window_dims) > 2 and problem.input_is_dilated:
        return Plan(MATRIX_PRODUCT, _HOLES)
    return Plan(NATIVE, "XLA exchanges the least between devices")


def _dense(problem: Problem) -> Plan:
    if len(problem.window_dims) > 2:
        if problem.input_is_dilated:
            return Plan(_chunked(MATRIX_PRODUCT, problem), _HOLES)
        inner = plan(decompose.one_plane(problem))
        return Plan(decompose.plane_by_plane(inner.method), inner.reason)
    if _is_thin(problem) and (by_broadcast := _by_broadcast(problem)):
        return by_broadcast
    if fewer_products := _by_winograd(problem):
        return fewer_products
    if problem.input_is_dilated:
        return _transposed(problem)
    if _copies(problem) <= 1 and problem.inputs >= _VECTOR_WIDTH:
        return _NO_OVERLAP
    if _is_small_map(problem):
        return Plan(MATRIX_PRODUCT, "copying the windows costs little beside the kernel")
    wide = problem.outputs >= 128 and problem.inputs >= _VECTOR_WIDTH
    if problem.kernel_gradient and wide and len(problem.window_dims) == 2:
        chunk = _chunk_size(problem) * problem.pixels // problem.batch
        if _bytes(problem, chunk * problem.taps * problem.inputs) <= _MOST_SCRATCH_BYTES:
            reason = "copying the windows costs less than transposing both operands"
            return Plan(_chunked(MATRIX_PRODUCT, problem), reason)
    return _STOCK


def _transposed(problem: Problem) -> Plan:
    apart = all(window_dim.span <= window_dim.input_dilation for window_dim in problem.window_dims)
    if apart and problem.taps > _VECTOR_WIDTH:  # XLA would multiply by the holes
        return _NO_OVERLAP
    # XLA stores every tap's product for every input, then adds them up.
    inputs = problem.batch * math.prod(window_dim.size for window_dim in problem.window_dims)
    if _bytes(problem, inputs * problem.taps * problem.outputs) <= _MOST_SCRATCH_BYTES // 2:
        return _STOCK
    if apart:
        return _NO_OVERLAP
    return Plan(NATIVE_BY_PHASE, "XLA's own temporaries would not fit in the cache")


def _by_winograd(problem: Problem) -> Plan | None:
    """Where its products and copies cost less than the direct method's."""
    if problem.direct_only or problem.batch_is_symbolic or problem.dtype.kind != "f":
        return None
    window_dims = problem.window_dims
    if len(window_dims) != 2 or any(window_dim.dilation > 1 for window_dim in window_dims):
        return None
    method, plain, strided = (
        WINOGRAD,
        problem,
        any(window_dim.stride > 1 for window_dim in window_dims),
    )
    if strided or problem.input_is_dilated:
        if problem.groups > 1 or (strided and problem.input_is_dilated):
            return None
        method, plain = (
            space_to_depth.space_to_depth(WINOGRAD),
            space_to_depth.space_to_depth_problem(problem),
        )
    if plain.window not in ((2, 2), (3, 3), (4, 4)):
        return None
    direct = problem.pixels / problem.batch * problem.taps * problem.inputs * problem.outputs
    direct *= _direct_slowness(problem) / math.prod(
        window_dim.input_dilation for window_dim in window_dims
    )

    scratch = {}  # for each size of chunk that pays, the largest first
    for size in (n for n in range(_chunk_size(problem), 0, -1) if problem.batch % n == 0):
        tiling = winograd.Tiling.best(replace(plain, batch=size))
        one_more_pass = 0 if plain is problem else winograd.COST_OF_A_COPY * tiling.stored / 3
        start = _WINOGRAD_START * size / problem.batch / problem.groups
        if start + tiling.cost + one_more_pass < size * direct:
            scratch[size] = _bytes(problem, 2 * tiling.stored * problem.groups)
    chunk = min(scratch, key=lambda size: max(scratch[size], _CACHED_BYTES), default=None)
    if chunk is None or scratch[chunk] > _MOST_SCRATCH_BYTES:
        return None
    chunked = method if chunk == problem.batch else decompose.in_chunks(method, chunk)
    return Plan(decompose.with_late_kernel(chunked), "wide, small kernels need fewer products")


def _direct_slowness(problem: Problem) -> float:
    """How many times longer than their products the other methods take."""
    if problem.groups > 1:
        return 1.8
    if not problem.kernel_gradient:
        return 1.1
    return 2.5 if problem.inputs < _VECTOR_WIDTH else 1.6 if problem.outputs < 128 else 1.3


def _is_thin(problem: Problem) -> bool:
    """Too few channels for XLA's convolution to fill its registers."""
    most_outputs = 16 if problem.inputs <= 3 else 8
    few = problem.inputs <= 16 and problem.outputs <= most_outputs
    return few and problem.window == (3, 3) and problem.pixels >= 4 * _PIXELS_PER_CHUNK


def _is_small_map(problem: Problem) -> bool:
    most_pixels = problem.outputs * (4 if problem.kernel_gradient else 1)
    return problem.pixels <= most_pixels and problem.inputs >= _VECTOR_WIDTH


def _copies(problem: Problem) -> float:
    """How many times over the windows cover the input."""
    return problem.taps / math.prod(window_dim.stride for window_dim in problem.window_dims)


def _bytes(problem: Problem, elements: int) -> int:
    return elements * problem.dtype.itemsize


def _chunk_size(problem: Problem) -> int:
    """The divisor of the batch that holds closest to ``_PIXELS_PER_CHUNK``."""
    wanted = _PIXELS_PER_CHUNK * problem.batch / problem.pixels
    candidates = (*range(1, min(problem.batch, 2 * _PIXELS_PER_CHUNK)), problem.batch)
    divisors = (n for n in candidates if problem.batch % n == 0)
    return min(divisors, key=lambda n: max(n / wanted, wanted / n))


def _chunked(method: Method, problem: Problem) -> Method:
    size = _chunk_size(problem)
    if size == problem.batch or problem.batch_is_symbolic:
        return method
    return decompose.in_chunks(method, size)
