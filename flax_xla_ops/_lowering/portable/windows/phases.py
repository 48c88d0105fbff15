"""Slides a window over a dilated input without reading its zeros (polyphase decomposition).

With the input dilated by 2, even outputs land on inputs only at some taps, and odd outputs only
at the others. Each such *phase* is an ordinary window, with fewer taps, over the undilated input.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import Index, ceil_div
from flax_xla_ops._core.windows import WindowDim, WindowDims, spatial_dims
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops._lowering.portable.unrolling import fused_sum
from flax_xla_ops._lowering.portable.windows.taps import read_tap, strided_slice

Phases: TypeAlias = tuple[int, ...]
"""The number of phases that are computed together along each spatial dimension."""


@dataclass(frozen=True)
class _PhaseGroup:
    """Neighbouring phases along one dimension that read the same inputs, and so can run as one.

    Attributes:
        window_dim: Their geometry over the undilated input.
        taps: The kernel's taps that each phase uses, as ``[phases, taps]``.
        reads_input: False if every tap falls between inputs, so that the outputs are zero.
    """

    window_dim: WindowDim
    taps: np.ndarray
    reads_input: bool


def sum_over_taps(
    term: Callable[..., jax.Array],
    kernel: jax.Array,
    tiled: Sequence[jax.Array],
    window_dims: WindowDims,
) -> jax.Array:
    """Sums an elementwise function over the taps of each window, in one fused loop.

    Args:
        term: Takes the kernel's weight at one tap, then what each of ``tiled`` holds there.
        kernel: ``[*window, channels or 1]``.
        tiled: Arrays of one shape, from ``HaloTiling.tile_input``.
        window_dims: The geometry over them.

    Returns:
        ``[*batch, *out, channels]``.
    """
    batch, channels = tiled[0].shape[: -1 - len(window_dims)], tiled[0].shape[-1]

    def apply(subkernel: jax.Array, window_dims: WindowDims, phases: Phases) -> jax.Array:
        outs = [window_dim.out for window_dim in window_dims]
        spatial = np.ravel([outs, phases], "F").tolist() if phases else outs
        shape = (*batch, *spatial, channels)
        last = len(shape) - 1
        phase_dims = [*range(len(batch) + 1, last, 2)] if phases else []
        input_dims = [dim for dim in range(last + 1) if dim not in phase_dims]
        weights = lax.collapse(subkernel, 0, len(window_dims))

        def compute_term(index: Index) -> jax.Array:
            weight = lax.squeeze(strided_slice(weights, [0], [(index, 1, 1)]), [0])
            weight = lax.broadcast_in_dim(weight, shape, [*phase_dims, last])
            values = (read_tap(x, index, window_dims) for x in tiled)
            return term(weight, *(lax.broadcast_in_dim(x, shape, input_dims) for x in values))

        return fused_sum(compute_term, len(weights))

    pixel = jax.ShapeDtypeStruct((*batch, channels), tiled[0].dtype)
    return map_phases(apply, kernel, window_dims, pixel)


def map_phases(
    apply: Callable[[jax.Array, WindowDims, Phases], jax.Array],
    kernel: jax.Array,
    window_dims: WindowDims,
    pixel: jax.ShapeDtypeStruct,
) -> jax.Array:
    """Slides ``kernel`` over a dilated input by sliding parts of it over the undilated one.

    Args:
        apply: ``apply(subkernel, window_dims, phases)`` takes ``[*window, *phases, ...]`` of the
            kernel and returns ``[*batch, out0, phases0, out1, phases1, ..., channels]``.
            If the input is not dilated, it is called once with ``phases=()``.
        kernel: ``[*window, ...]``.
        window_dims: The geometry.
        pixel: The result's type at one position: ``[*batch, channels]``.

    Returns:
        ``[*batch, *out, channels]``.
    """
    if all(window_dim.input_dilation == 1 for window_dim in window_dims):
        return apply(kernel, window_dims, ())
    rank = len(window_dims)
    groups_per_dim = list(map(_group_phases, window_dims))
    weights = lax.collapse(kernel, 0, rank)
    tap_indices = np.arange(len(weights)).reshape(kernel.shape[:rank])

    def compute(groups: tuple[_PhaseGroup, ...]) -> jax.Array:
        """Computes the outputs of one group from each dimension."""
        if not all(group.reads_input for group in groups):
            spatial = [size for group in groups for size in (group.window_dim.out, len(group.taps))]
            return jnp.zeros((*pixel.shape[:-1], *spatial, pixel.shape[-1]), pixel.dtype)
        indices = tap_indices[np.ix_(*(group.taps.ravel() for group in groups))]
        indices = indices.reshape([size for group in groups for size in group.taps.shape])
        indices = indices.transpose(*range(1, 2 * rank, 2), *range(0, 2 * rank, 2))
        subkernel = jnp.take(weights, indices, 0, mode="clip")
        return apply(subkernel, tuple(group.window_dim for group in groups), indices.shape[rank:])

    def assemble(groups: tuple[_PhaseGroup, ...]) -> jax.Array:
        """Concatenates all phases of the dimensions for which ``groups`` has not chosen."""
        if len(groups) == rank:
            return compute(groups)
        pieces = [assemble((*groups, group)) for group in groups_per_dim[len(groups)]]
        return lax.concatenate(pieces, pieces[0].ndim - 2 * (rank - len(groups)))

    y = materialize(assemble(()))
    padded_outs = [ceil_div(dim.out, dim.period) * dim.num_phases for dim in window_dims]
    y = y.reshape(*y.shape[: -1 - 2 * rank], *padded_outs, y.shape[-1])
    return strided_slice(y, spatial_dims(y, window_dims), [(0, dim.out, 1) for dim in window_dims])


def interleave_phases(y: jax.Array, phases: Phases) -> jax.Array:
    """Reorders ``[*batch, *out, *phases, channels]`` as ``map_phases`` expects from ``apply``."""
    rank = len(phases)
    return jnp.moveaxis(y, range(-1 - rank, -1), range(-2 * rank, -1, 2))


def _group_phases(dim: WindowDim) -> list[_PhaseGroup]:
    """Returns the phases along one dimension, with neighbours of equal geometry merged."""
    phases = (_describe_phase(dim, phase) for phase in range(dim.num_phases))
    groups = itertools.groupby(phases, lambda phase: (phase.window_dim, phase.reads_input))
    return [
        _PhaseGroup(window_dim, np.concatenate([phase.taps for phase in group]), reads_input)
        for (window_dim, reads_input), group in groups
    ]


def _describe_phase(dim: WindowDim, phase: int) -> _PhaseGroup:
    out = ceil_div(dim.out, dim.period)
    positions = phase * dim.stride - dim.low + dim.dilation * np.arange(dim.window)
    (taps,) = np.nonzero(positions % dim.input_dilation == 0)
    if not taps.size:
        return _PhaseGroup(WindowDim(out, 1, out), np.zeros((1, 1), int), reads_input=False)
    dilation = dim.dilation // math.gcd(dim.dilation, dim.input_dilation)
    low = -int(positions[taps[0]]) // dim.input_dilation
    undilated = WindowDim(dim.size, len(taps), out, dim.inputs_per_period, dilation, low=low)
    return _PhaseGroup(undilated, taps[None], reads_input=True)
