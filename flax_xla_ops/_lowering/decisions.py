"""Records what lowering decides for each op, so that ``explain`` needs no copy of its rules."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

from flax_xla_ops._core.types import Aval, Shape

Path: TypeAlias = Literal["kernel", "portable", "stock"]
_T = TypeVar("_T")

STOCK_ALGORITHM = "lax, unchanged"
"""The algorithm of an op that is lowered as lax would lower it."""


@dataclass
class Decision:
    """How one op is lowered. Each part of the lowering fills in what it chooses.

    Attributes:
        op: The op's name.
        shapes: Its operands' shapes.
        result_shapes: Its results' shapes.
        path: Which kind of implementation it gets.
        obstacle: Why that is not a kernel.
        algorithm: What a planner chose, if the op has one.
        reason: Why the planner chose it.
        kernels: The names of the kernels that it calls.
        fused: The elementwise operations that those do as they load their operands.
    """

    op: str = ""
    shapes: tuple[Shape, ...] = ()
    result_shapes: tuple[Shape, ...] = ()
    path: Path = "portable"
    obstacle: str = ""
    algorithm: str = ""
    reason: str = ""
    kernels: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)

    def describe_algorithm(self) -> str:
        default = STOCK_ALGORITHM if self.path == "stock" else "plain JAX"
        return self.algorithm or ", ".join(dict.fromkeys(self.kernels)) or default

    def describe_reason(self) -> str:
        return "; ".join(filter(None, (self.obstacle, self.reason))) or "a kernel takes it"


_log: ContextVar[list[Decision] | None] = ContextVar("log", default=None)
_current: ContextVar[Decision | None] = ContextVar("current", default=None)


@contextmanager
def record_decisions() -> Iterator[list[Decision]]:
    """Collects a decision for each op that is lowered.

    Kernels get no machine code meanwhile, so what is lowered here must never run.
    """
    log: list[Decision] = []
    with _set(_log, log):
        yield log


def is_recording() -> bool:
    return _log.get() is not None


@contextmanager
def decide(op: str, operands: Iterable[Aval], results: Iterable[Aval]) -> Iterator[Decision]:
    """Starts the decision for one op, which ``get_decision`` returns within the block."""
    decision = Decision(op, tuple(x.shape for x in operands), tuple(x.shape for x in results))
    if (log := _log.get()) is not None:
        log.append(decision)
    with _set(_current, decision):
        yield decision


def get_decision() -> Decision:
    """Returns the decision for the op that is being lowered, or else one that nothing reads."""
    return _current.get() or Decision()


@contextmanager
def _set(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
