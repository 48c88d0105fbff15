"""Windows over a dilated input, without ever touching the holes.

With the input dilated by 2, even outputs meet inputs only at some taps and odd
outputs only at the others. Each such *phase* is an ordinary window with fewer taps.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim, WindowDims, spatial_dims
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops._lowering.portable.unrolling import fused_sum
from flax_xla_ops._lowering.portable.windows.taps import take, tap

Phases: TypeAlias = tuple[int, ...]
"""How many phases run together along each axis."""


@dataclass(frozen=True)
class _Run:
    """Neighbouring phases that read the same inputs, and so can run as one."""

    window_dim: WindowDim
    taps: np.ndarray  # [phases, taps of each]
    meets_input: bool


def by_phase(
    apply: Callable[[jax.Array, WindowDims, Phases], jax.Array],
    kernel: jax.Array,
    window_dims: WindowDims,
    pixel: jax.ShapeDtypeStruct,
) -> jax.Array:
    """Slides ``kernel`` over a dilated input by sliding parts of it over a plain one.

    Args:
        apply: ``apply(part, axes, phases)`` takes ``[*window, *phases, ...]`` of the
            kernel and returns ``[*batch, out0, phases0, out1, phases1, ..., channels]``.
            If no input is dilated, it is called once with ``phases=()``.
        kernel: ``[*window, ...]``.
        axes: The geometry.
        pixel: The result's type at one position: ``[*batch, channels]``.

    Returns:
        ``[*batch, *out, channels]``.
    """
    if all(window_dim.input_dilation == 1 for window_dim in window_dims):
        return apply(kernel, window_dims, ())
    rank = len(window_dims)
    runs = [_runs(window_dim) for window_dim in window_dims]
    taps = lax.collapse(kernel, 0, rank)
    numbers = np.arange(len(taps)).reshape(kernel.shape[:rank])

    def compute(chosen: tuple[_Run, ...]) -> jax.Array:
        grid = numbers[np.ix_(*(run.taps.ravel() for run in chosen))]
        grid = grid.reshape([size for run in chosen for size in run.taps.shape])
        grid = grid.transpose(*range(1, 2 * rank, 2), *range(0, 2 * rank, 2))
        part = jnp.take(taps, grid, 0, mode="clip")
        return apply(part, tuple(run.window_dim for run in chosen), grid.shape[rank:])

    def assemble(chosen: tuple[_Run, ...]) -> jax.Array:
        if len(chosen) < rank:
            pieces = [assemble((*chosen, run)) for run in runs[len(chosen)]]
            return lax.concatenate(pieces, pieces[0].ndim - 2 * (rank - len(chosen)))
        if all(run.meets_input for run in chosen):
            return compute(chosen)
        spatial = [size for run in chosen for size in (run.window_dim.out, len(run.taps))]
        return jnp.zeros((*pixel.shape[:-1], *spatial, pixel.shape[-1]), pixel.dtype)

    y = materialize(assemble(()))
    outs = [
        ceil_div(window_dim.out, window_dim.period) * window_dim.phases
        for window_dim in window_dims
    ]
    y = y.reshape(*y.shape[: -1 - 2 * rank], *outs, y.shape[-1])
    return take(
        y, spatial_dims(y, window_dims), [(0, window_dim.out, 1) for window_dim in window_dims]
    )


def interleave(y: jax.Array, phases: Phases) -> jax.Array:
    """Orders ``[*batch, *out, *phases, channels]`` as ``by_phase`` wants it."""
    rank = len(phases)
    return jnp.moveaxis(y, range(-1 - rank, -1), range(-2 * rank, -1, 2))


def sum_over_taps(
    term: Callable[..., jax.Array],
    kernel: jax.Array,
    tiled: Sequence[jax.Array],
    window_dims: WindowDims,
) -> jax.Array:
    """Sums ``term(kernel[tap], *taps of framed)`` elementwise, in one fused loop.

    ``kernel`` is ``[*window, channels or 1]``.
    """
    batch, channels = tiled[0].shape[: -1 - len(window_dims)], tiled[0].shape[-1]

    def apply(part: jax.Array, window_dims: WindowDims, phases: Phases) -> jax.Array:
        outs = [window_dim.out for window_dim in window_dims]
        spatial = np.ravel([outs, phases], "F").tolist() if phases else outs
        shape = (*batch, *spatial, channels)
        last = len(shape) - 1
        phase_dims = [*range(len(batch) + 1, last, 2)] if phases else []
        input_dims = [dim for dim in range(last + 1) if dim not in phase_dims]
        weights = lax.collapse(part, 0, len(window_dims))

        def term_at(index: Any) -> jax.Array:
            weight = lax.squeeze(take(weights, [0], [(index, 1, 1)]), [0])
            return term(
                lax.broadcast_in_dim(weight, shape, [*phase_dims, last]),
                *(
                    lax.broadcast_in_dim(tap(x, index, window_dims), shape, input_dims)
                    for x in tiled
                ),
            )

        return fused_sum(term_at, len(weights))

    pixel = jax.ShapeDtypeStruct((*batch, channels), tiled[0].dtype)
    return by_phase(apply, kernel, window_dims, pixel)


def _runs(window_dim: WindowDim) -> list[_Run]:
    lhs_dilation, out = window_dim.input_dilation, ceil_div(window_dim.out, window_dim.period)
    dilation = window_dim.dilation // gcd(window_dim.dilation, lhs_dilation)

    def run_of(phase: int) -> _Run:
        positions = (
            phase * window_dim.stride
            - window_dim.low
            + window_dim.dilation * np.arange(window_dim.window)
        )
        (taps,) = np.nonzero(positions % lhs_dilation == 0)
        if not taps.size:
            return _Run(WindowDim(out, 1, out), np.zeros((1, 1), int), False)
        low = -int(positions[taps[0]]) // lhs_dilation
        plain = WindowDim(window_dim.size, len(taps), out, window_dim.advance, dilation, low=low)
        return _Run(plain, taps[None], True)

    singles = map(run_of, range(window_dim.phases))
    return [
        _Run(plain, np.concatenate([run.taps for run in group]), meets_input)
        for (plain, meets_input), group in itertools.groupby(
            singles, lambda run: (run.window_dim, run.meets_input)
        )
    ]
