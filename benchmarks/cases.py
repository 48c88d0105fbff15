"""What a row of a table runs. Peer processes import this too, so it must not import JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Workload = Callable[[Any], tuple[Callable[..., Any], tuple[Any, ...]]]
"""Given a library of layers, returns a JAX function and its arguments."""


@dataclass(frozen=True)
class Setting:
    """What the command line chose for every case."""

    seed: int
    dtype: str
    batch: int | None
    image_size: int | None
    scale: int

    def choose_batch(self, drawn: int) -> int:
        return (self.batch or drawn) * self.scale


@dataclass(frozen=True)
class PeerWorkload:
    """A workload for another process. It is pickled, so it must not refer to JAX or to lambdas."""

    build: Callable[[Any], Any]
    """Given ``benchmarks.pytorch_layers``, returns the model."""
    shape: tuple[int, ...]
    """The input's: channels last, unless ``channels_first``."""
    dtype: str
    mode: Literal["training", "gradients", "inference"]
    channels_first: bool = False
    vocabulary: int | None = None
    """If given, the input is tokens."""


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    peer_workload: PeerWorkload | None = None
