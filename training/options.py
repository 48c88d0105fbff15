"""A run's hyperparameters. This module must not import JAX, as ``--help`` reads it."""

import math
from dataclasses import dataclass

__all__ = ["Options"]

SCHEDULES = ("cosine", "linear", "constant")


@dataclass(frozen=True)
class Options:
    """The hyperparameters of a run. The defaults suit a MobileNet on the Fashion-MNIST sample.

    Attributes:
        steps: The number of optimiser updates.
        batch_size: Examples in each update, over all devices.
        accumulate: Splits each batch into this many microbatches, which run in turn to save memory.
        learning_rate: AdamW's peak, after a linear warm-up over a tenth of the steps.
        schedule: Its decay after the warm-up: ``"cosine"``, ``"linear"`` or ``"constant"``.
        weight_decay: Applies to kernels and embeddings, but not to biases and scales.
        augment: Any of ``"flip"`` and ``"shift"``, for images.
        seed: Seeds the order of examples and their augmentation.
        evaluations: How many times to evaluate on the test split. The last is at the last step.
        checkpoint_every: Steps between checkpoints. It alone may change when a run resumes.

    Raises:
        ValueError: If a value is out of range, or ``accumulate`` does not divide ``batch_size``.

    Examples:
        >>> from flax_xla_ops.training import Options
        >>> options = Options(steps=100, evaluations=4)
        >>> [step for step in range(1, 101) if options.tests_at(step)]
        [25, 50, 75, 100]
    """

    steps: int = 400
    batch_size: int = 64
    accumulate: int = 1
    learning_rate: float = 0.02
    schedule: str = "linear"
    weight_decay: float = 0.15
    augment: tuple[str, ...] = ()
    seed: int = 0
    evaluations: int = 5
    checkpoint_every: int = 500

    def __post_init__(self) -> None:
        counts = ("steps", "batch_size", "accumulate", "evaluations", "checkpoint_every")
        for name, minimum in (dict.fromkeys(counts, 1) | {"seed": 0}).items():
            value = getattr(self, name)
            if not hasattr(value, "__index__") or value < minimum:
                raise ValueError(f"{name} is {value!r}. Pass an integer of at least {minimum}.")
            object.__setattr__(self, name, int(value))
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate is {self.learning_rate}. Pass a positive number.")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay is {self.weight_decay}. Pass 0 or more.")
        if self.schedule not in SCHEDULES:
            raise ValueError(f"schedule is {self.schedule!r}. Pass one of {SCHEDULES}.")
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"accumulate is {self.accumulate}, which does not divide the batch_size of "
                f"{self.batch_size}. Pass a divisor of it."
            )
        names = [self.augment] if isinstance(self.augment, str) else self.augment
        object.__setattr__(self, "augment", tuple(sorted(set(names))))

    def tests_at(self, step: int) -> bool:
        """Returns whether the model is evaluated after ``step``, which counts from 1."""
        return step * self.evaluations // self.steps > (step - 1) * self.evaluations // self.steps
