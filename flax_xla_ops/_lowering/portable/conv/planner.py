"""Picks a method for a convolution from its geometry, type and number of devices.

The thresholds are where the methods' measured times cross; ``docs/convolution.md``
states the rules in words.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from flax_xla_ops._core import compat
from flax_xla_ops._core.shapes import largest_divisor
from flax_xla_ops._lowering.conv.problem import Method, Plan, Problem
from flax_xla_ops._lowering.portable.conv import decompose, space_to_depth, winograd
from flax_xla_ops._lowering.portable.conv.broadcast import BROADCAST_PRODUCTS
from flax_xla_ops._lowering.portable.conv.im2col import MATRIX_PRODUCT
from flax_xla_ops._lowering.portable.conv.native import NATIVE, NATIVE_BY_PHASE
from flax_xla_ops._lowering.portable.conv.shifted import SHIFTED_PRODUCTS
from flax_xla_ops._lowering.portable.conv.winograd import WINOGRAD

_VECTOR_WIDTH = 16
_PIXELS_PER_CHUNK = 4096
# Past this, glibc maps a buffer anew on each call, and page faults outweigh any saving.
_MAX_SCRATCH_BYTES = 32 << 20
_CACHED_BYTES = 12 << 20
_MAX_COPIES_ON_A_MESH = 64
_WINOGRAD_START = 10**7
"""What launching its passes costs, in multiplications."""


_STOCK = Plan(NATIVE, "nothing is measured faster")
_ONE_POSITION = Plan(MATRIX_PRODUCT, "the window is one position")
_NO_OVERLAP = Plan(MATRIX_PRODUCT, "the windows do not overlap")
_DILATED_INPUT_REASON = "XLA would multiply by the zeros that lhs_dilation inserts"


def plan_conv(problem: Problem) -> Plan:
    """Returns the plan from the first rule that applies."""
    if problem.groups > 1:
        return _plan_grouped(problem)
    if problem.taps == 1:
        return _ONE_POSITION
    return _plan_dense_on_mesh(problem) if problem.on_a_mesh else _plan_dense(problem)


def _plan_grouped(problem: Problem) -> Plan:
    if problem.window_dims and (
        min(problem.inputs, problem.outputs) == 1 or problem.inputs * problem.outputs <= 4
    ):
        return Plan(SHIFTED_PRODUCTS, "the groups are too narrow for matrix products")
    if not problem.on_a_mesh:
        return _plan_broadcast(problem) or _plan_merged_groups(
            _plan_wide_groups, problem, problem.groups
        )
    on_each_device, uneven = divmod(problem.groups, problem.partitioning.devices)
    if not uneven and _count_copies(problem) <= _MAX_COPIES_ON_A_MESH:
        batched = Plan(MATRIX_PRODUCT, "a batched product follows any split of the arrays")
        return _plan_merged_groups(lambda _: batched, problem, on_each_device)
    looped = _plan_merged_groups(_plan_group_loop, problem, problem.groups)
    return Plan(decompose.unshard_channels(looped.method), looped.reason)


def _plan_broadcast(problem: Problem) -> Plan | None:
    strided = problem.kernel_gradient and any(
        window_dim.stride > 1 for window_dim in problem.window_dims
    )
    max_outputs = 32 if strided or problem.input_is_dilated else 24
    if problem.taps == 1 or problem.outputs > max_outputs:
        return None
    method = BROADCAST_PRODUCTS
    if problem.kernel_gradient and not problem.batch_is_symbolic:  # each example has its own sums
        sums = _count_bytes(
            problem, problem.taps * problem.groups * problem.inputs * problem.outputs
        )
        if (size := largest_divisor(problem.batch, _CACHED_BYTES // sums)) < problem.batch:
            method = decompose.loop_over_chunks(method, size)
    return Plan(method, "the outputs of a group fill only a few vectors")


def _plan_merged_groups(
    plan_rest: Callable[[Problem], Plan], problem: Problem, neighbours: int
) -> Plan:
    """Widens narrow groups towards a vector, merging only within runs of ``neighbours``."""
    limit = _VECTOR_WIDTH // max(problem.inputs, problem.outputs)
    count = largest_divisor(neighbours, limit)
    # The zeros between merged groups would carry one vmapped example's NaN to the next.
    if count == 1 or (problem.groups_are_examples and not problem.kernel_gradient):
        return plan_rest(problem)
    wider = decompose.merged_groups_problem(problem, count)
    inner = plan_rest(wider) if wider.groups > 1 else plan_conv(wider)
    return Plan(decompose.merge_groups(inner.method, count), inner.reason)


def _plan_wide_groups(problem: Problem) -> Plan:
    if problem.taps == 1:
        return _ONE_POSITION
    return _plan_winograd(problem) or _plan_group_loop(problem)


def _plan_group_loop(problem: Problem) -> Plan:
    inner = plan_conv(decompose.single_group_problem(problem))
    return Plan(decompose.loop_over_groups(inner.method), inner.reason)


def _plan_dense_on_mesh(problem: Problem) -> Plan:
    may_overcount = compat.XLA_OVERCOUNTS_KERNEL_GRADIENT and problem.partitioning.has_several_axes
    if problem.kernel_gradient and may_overcount:
        few_copies = _count_copies(problem) <= _MAX_COPIES_ON_A_MESH
        method = MATRIX_PRODUCT if few_copies else SHIFTED_PRODUCTS
        return Plan(method, "this JAX's own convolution can be wrong on such a mesh")
    if len(problem.window_dims) > 2 and problem.input_is_dilated:
        return Plan(MATRIX_PRODUCT, _DILATED_INPUT_REASON)
    return Plan(NATIVE, "XLA exchanges the least between devices")


def _plan_dense(problem: Problem) -> Plan:
    if len(problem.window_dims) > 2:
        if problem.input_is_dilated:
            return Plan(_chunk_if_useful(MATRIX_PRODUCT, problem), _DILATED_INPUT_REASON)
        inner = plan_conv(decompose.single_plane_problem(problem))
        return Plan(decompose.fold_depth(inner.method), inner.reason)
    if _is_thin(problem) and (broadcast_plan := _plan_broadcast(problem)):
        return broadcast_plan
    if winograd_plan := _plan_winograd(problem):
        return winograd_plan
    if problem.input_is_dilated:
        return _plan_transposed(problem)
    if _count_copies(problem) <= 1 and problem.inputs >= _VECTOR_WIDTH:
        return _NO_OVERLAP
    if _is_small_map(problem):
        return Plan(MATRIX_PRODUCT, "copying the windows costs little beside the kernel")
    wide = problem.outputs >= 128 and problem.inputs >= _VECTOR_WIDTH
    if problem.kernel_gradient and wide and len(problem.window_dims) == 2:
        chunk = _choose_chunk_size(problem) * problem.pixels // problem.batch
        if _count_bytes(problem, chunk * problem.taps * problem.inputs) <= _MAX_SCRATCH_BYTES:
            reason = "copying the windows costs less than transposing both operands"
            return Plan(_chunk_if_useful(MATRIX_PRODUCT, problem), reason)
    return _STOCK


def _plan_transposed(problem: Problem) -> Plan:
    disjoint = all(
        window_dim.span <= window_dim.input_dilation for window_dim in problem.window_dims
    )
    if disjoint and problem.taps > _VECTOR_WIDTH:  # XLA would multiply by the inserted zeros
        return _NO_OVERLAP
    # XLA stores every tap's product for every input, then adds them up.
    inputs = problem.batch * math.prod(window_dim.size for window_dim in problem.window_dims)
    if _count_bytes(problem, inputs * problem.taps * problem.outputs) <= _MAX_SCRATCH_BYTES // 2:
        return _STOCK
    if disjoint:
        return _NO_OVERLAP
    return Plan(NATIVE_BY_PHASE, "XLA's own temporaries would not fit in the cache")


def _plan_winograd(problem: Problem) -> Plan | None:
    """Returns a Winograd plan if its multiplications and copies beat the direct method."""
    if problem.direct_only or problem.batch_is_symbolic or problem.dtype.kind != "f":
        return None
    window_dims = problem.window_dims
    if len(window_dims) != 2 or any(window_dim.dilation > 1 for window_dim in window_dims):
        return None
    method, plain = WINOGRAD, problem
    strided = any(window_dim.stride > 1 for window_dim in window_dims)
    if strided or problem.input_is_dilated:
        if problem.groups > 1 or (strided and problem.input_is_dilated):
            return None
        method = space_to_depth.space_to_depth(WINOGRAD)
        plain = space_to_depth.space_to_depth_problem(problem)
    if plain.window not in ((2, 2), (3, 3), (4, 4)):
        return None
    direct = problem.pixels / problem.batch * problem.taps * problem.inputs * problem.outputs
    direct *= _estimate_direct_overhead(problem) / math.prod(
        window_dim.input_dilation for window_dim in window_dims
    )

    scratch = {}  # for each size of chunk that pays, the largest first
    for size in (n for n in range(_choose_chunk_size(problem), 0, -1) if problem.batch % n == 0):
        tiling = winograd.Tiling.choose_cheapest(replace(plain, batch=size))
        one_more_pass = 0 if plain is problem else winograd.COST_OF_A_COPY * tiling.stored / 3
        start = _WINOGRAD_START * size / problem.batch / problem.groups
        if start + tiling.cost + one_more_pass < size * direct:
            scratch[size] = _count_bytes(problem, 2 * tiling.stored * problem.groups)
    chunk = min(scratch, key=lambda size: max(scratch[size], _CACHED_BYTES), default=None)
    if chunk is None or scratch[chunk] > _MAX_SCRATCH_BYTES:
        return None
    chunked = method if chunk == problem.batch else decompose.loop_over_chunks(method, chunk)
    return Plan(decompose.delay_kernel(chunked), "wide, small kernels need fewer products")


def _estimate_direct_overhead(problem: Problem) -> float:
    """Returns how many times longer the other methods take than their multiplications alone."""
    if problem.groups > 1:
        return 1.8
    if not problem.kernel_gradient:
        return 1.1
    return 2.5 if problem.inputs < _VECTOR_WIDTH else 1.6 if problem.outputs < 128 else 1.3


def _is_thin(problem: Problem) -> bool:
    """Returns whether there are too few channels for XLA's convolution to fill its registers."""
    max_outputs = 16 if problem.inputs <= 3 else 8
    few = problem.inputs <= 16 and problem.outputs <= max_outputs
    return few and problem.window == (3, 3) and problem.pixels >= 4 * _PIXELS_PER_CHUNK


def _is_small_map(problem: Problem) -> bool:
    max_pixels = problem.outputs * (4 if problem.kernel_gradient else 1)
    return problem.pixels <= max_pixels and problem.inputs >= _VECTOR_WIDTH


def _count_copies(problem: Problem) -> float:
    """Returns how many times over the windows cover the input."""
    return problem.taps / math.prod(window_dim.stride for window_dim in problem.window_dims)


def _count_bytes(problem: Problem, elements: int) -> int:
    return elements * problem.dtype.itemsize


def _choose_chunk_size(problem: Problem) -> int:
    """Returns the divisor of the batch that holds closest to ``_PIXELS_PER_CHUNK``."""
    wanted = _PIXELS_PER_CHUNK * problem.batch / problem.pixels
    candidates = (*range(1, min(problem.batch, 2 * _PIXELS_PER_CHUNK)), problem.batch)
    divisors = (n for n in candidates if problem.batch % n == 0)
    return min(divisors, key=lambda n: max(n / wanted, wanted / n))


def _chunk_if_useful(method: Method, problem: Problem) -> Method:
    size = _choose_chunk_size(problem)
    if size == problem.batch or problem.batch_is_symbolic:
        return method
    return decompose.loop_over_chunks(method, size)
