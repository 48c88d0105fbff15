"""A training split and a test split, with their class names or tokenizer."""

from dataclasses import dataclass

from flax_xla_ops._core.types import Shape
from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.data._images.examples import Examples
from flax_xla_ops.training.data._split import Split, Task
from flax_xla_ops.training.data._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Dataset:
    """A training split and a test split, with their class names or tokenizer.

    Attributes:
        train: The examples to train on.
        test: The examples to evaluate on. They have the task and shape of ``train``.
        classes: The class names, which the targets index. Empty for text.
        tokenizer: For text, the tokenizer whose ids the inputs and targets are.

    Raises:
        ValueError: If the splits differ in task or shape, or a label has no class.

    Examples:
        >>> import numpy as np
        >>> from flax_xla_ops.training.data import Dataset, Examples
        >>> examples = Examples(np.zeros((4, 8, 8, 3), np.uint8), np.array([0, 1, 1, 0]))
        >>> data = Dataset(examples, examples, ("cat", "dog"))
        >>> data.task, data.shape
        ('classify', (8, 8, 3))
    """

    train: Split
    test: Split
    classes: tuple[str, ...] = ()
    tokenizer: Tokenizer | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))
        if (self.task, self.shape) != (self.test.task, self.test.shape):
            raise ValueError(
                f"train is for the task {self.task!r} with shape {self.shape}, but test is for "
                f"{self.test.task!r} with shape {self.test.shape}. Make them alike."
            )
        for name, split in ("train", self.train), ("test", self.test):
            if isinstance(split, Examples):
                lowest, highest = split.labels.min(), split.labels.max()
                if lowest < 0 or highest >= len(self.classes):
                    raise ValueError(
                        f"{name} has labels from {lowest} to {highest}, but there are "
                        f"{len(self.classes)} classes. Number them from 0."
                    )

    @property
    def task(self) -> Task:
        """The task: ``"classify"``, ``"segment"`` or ``"text"``."""
        return self.train.task

    @property
    def shape(self) -> Shape:
        """One input's ``(height, width, channels)``, or ``(context,)`` for text."""
        return self.train.shape

    @property
    def fingerprint(self) -> str:
        """A digest of the examples, their shape and the classes, but not of their location."""
        return fingerprint_of(self.train.fingerprint, self.test.fingerprint, self.classes)
