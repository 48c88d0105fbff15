"""What a run can be told."""

from dataclasses import dataclass

from flax_xla_ops._core.arguments import integer


@dataclass(frozen=True)
class Options:
    """The defaults suit the Fashion-MNIST sample."""

    steps: int = 400
    batch_size: int = 64
    learning_rate: float = 0.02
    """The peak, between a linear warm-up and a cosine decay."""
    seed: int = 0
    """Orders the examples."""

    def __post_init__(self) -> None:
        integer("steps", self.steps)
        integer("batch_size", self.batch_size)
        integer("seed", self.seed, least=0)
        if not 0 < self.learning_rate < float("inf"):
            raise ValueError(f"learning_rate is {self.learning_rate}. Pass a positive number.")
