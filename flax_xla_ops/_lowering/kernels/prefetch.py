"""Fetches the inputs of later tiles during this one's arithmetic, so that neither waits."""

import math

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import Counter
from flax_xla_ops._lowering.codegen.index import Int
from flax_xla_ops._lowering.codegen.target import CACHE_LINE
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.tiles import Tiling

_MIN_BYTES = 1 << 20
"""Smaller arrays are likely to be in the cache already."""
_MAX_LINES_PER_STEP = 2


class Prefetcher:
    """Moves evenly through the large arrays of ``source``, a little ahead of the tiles.

    Args:
        source: ``[batch, *spatial, channels]``.
        tiling: Its tiles, which each task visits in order.
        number: The current tile.
        steps: About how often ``advance`` runs for each tile. 0 fetches nothing, for a loop that
            is already limited by its loads.
    """

    def __init__(self, source: Input, tiling: Tiling, number: Int, steps: float) -> None:
        sizes = (tiling.batch, *(dim.dim.size for dim in tiling.dims))
        self._views = [
            view
            for view in source.views.values()
            if view.buffer.size * view.buffer.dtype.itemsize >= _MIN_BYTES
            and view.strides[-1] == 1
            and view.strides[-2] * math.prod(sizes) == view.buffer.size
        ]
        if not (self._views and steps) or tiling.count < 4:
            self._views = []
            return
        buffer = self._views[0].buffer
        self._line = CACHE_LINE // buffer.dtype.itemsize
        per_tile = buffer.size // tiling.count
        self._step = min(math.ceil(per_tile / steps), _MAX_LINES_PER_STEP * self._line)
        # Tiles that lie side by side share their rows, so all of them need the next rows first.
        lead = 1 + math.prod(tiling.grid[2:]) * (math.prod(tiling.grid[2:]) > 1)
        self._position = Counter((number + lead) * per_tile)

    def advance(self) -> None:
        if not self._views:
            return
        position = self._position.get()
        for view in self._views:
            for line in range(ceil_div(self._step, self._line)):
                view.prefetch(position + line * self._line)
        self._position.set(position + self._step)
