"""A kernel as a whole: its stages of parallel tasks, and the scratch memory that they use."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from jax.typing import DTypeLike

from flax_xla_ops._core.shapes import round_up
from flax_xla_ops._lowering.codegen.function import Function, Value
from flax_xla_ops._lowering.codegen.index import Index, Int, unravel
from flax_xla_ops._lowering.codegen.target import CACHE_LINE, Target
from flax_xla_ops._lowering.codegen.view import Buffer, View, row_major_strides

# Waking another thread takes about as long as this many cycles of work.
_MIN_CYCLES_PER_THREAD = 40_000


class Program:
    """A kernel that is being generated.

    Args:
        target: The machine that it is for.
        dtype: The float type that it computes in.
        num_buffers: The number of its inputs and outputs together.

    Attributes:
        lanes: The number of elements in a vector.
        threads: How many threads it may use. See ``estimate``.
        tasks: The number of tasks in each stage.
    """

    def __init__(self, target: Target, dtype: np.dtype, num_buffers: int) -> None:
        self.target, self.dtype, self.num_buffers = target, dtype, num_buffers
        self.lanes = target.vector_bytes // dtype.itemsize
        self.threads = 1
        self.tasks: list[int] = []
        self._bytes = {"%shared": 0, "%private": 0}
        self._bodies: list[str] = []
        self._declarations: set[str] = set()

    def estimate(self, cycles: float) -> None:
        """Allows as many threads as this much work keeps busy."""
        self.threads = max(1, min(self.target.cores, int(cycles // _MIN_CYCLES_PER_THREAD)))

    @property
    def min_tasks(self) -> int:
        """The number of tasks that keeps the threads evenly busy."""
        return 1 if self.threads == 1 else 4 * self.threads

    def allocate(
        self, *shape: int, dtype: DTypeLike | None = None, shared: bool = False, slack: int = 0
    ) -> View:
        """Returns uninitialised scratch, which each thread has for itself unless it is ``shared``.

        ``slack`` is the number of elements past its end that may be accessed.
        """
        base, dtype = "%shared" if shared else "%private", np.dtype(dtype or self.dtype)
        buffer = Buffer(base, dtype, math.prod(shape) + slack, self._bytes[base])
        self._bytes[base] += round_up(buffer.size * dtype.itemsize, CACHE_LINE)
        return View(buffer, row_major_strides(shape))

    @contextmanager
    def stage(self, *grid: int) -> Iterator[tuple[Int, ...]]:
        """Generates a task that runs for each coordinate of ``grid``, after all earlier stages.

        Tasks run in any order and on any thread, so no two may write the same element.
        """
        function = Function(self.target, self.dtype)
        with function.generate() as lines:
            yield unravel(Index.of(Value("%task")), grid)
        self.tasks.append(math.prod(grid))
        self._bodies.append("\n".join(lines))
        self._declarations |= function.declarations

    @property
    def workers(self) -> int:
        """The number of threads that can have a task at once."""
        return min(self.threads, max(self.tasks))

    @property
    def scratch_bytes(self) -> int:
        return CACHE_LINE + self._bytes["%shared"] + self.workers * self._bytes["%private"]

    def write_source(self) -> str:
        """Returns LLVM IR that defines ``@stage0``, ``@stage1`` and so on, for the runtime."""
        prologue = []
        for i in range(self.num_buffers + 1):  # the scratch comes last
            prologue.append(f"%slot{i} = getelementptr ptr, ptr %buffers, i64 {i}")
            prologue.append(f"%buffer{i} = load ptr, ptr %slot{i}")
        prologue += [
            f"%unaligned = getelementptr i8, ptr %buffer{self.num_buffers}, i64 {CACHE_LINE - 1}",
            f"%shared = call ptr @llvm.ptrmask.p0.i64(ptr %unaligned, i64 -{CACHE_LINE})",
            f"%others = mul i64 %worker, {self._bytes['%private']}",
            f"%first = getelementptr i8, ptr %shared, i64 {self._bytes['%shared']}",
            "%private = getelementptr i8, ptr %first, i64 %others",
        ]
        bits = 8 * self.target.vector_bytes
        lines = [
            "declare ptr @llvm.ptrmask.p0.i64(ptr, i64)",
            *sorted(self._declarations),
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" }}',
        ]
        for number, body in enumerate(self._bodies):
            arguments = "i64 %task, i64 %worker, ptr %buffers, ptr %failed"
            lines += [f"define internal void @stage{number}({arguments}) #0 {{", *prologue, body]
            lines += ["ret void", "}"]
        return "\n".join(lines)
