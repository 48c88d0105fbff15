"""Training and test examples, with what their numbers stand for."""

from dataclasses import dataclass

from flax_xla_ops.training.data._images.examples import Examples
from flax_xla_ops.training.data._split import Split, Task, fingerprint_of
from flax_xla_ops.training.data._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Dataset:
    """Two splits, whose targets index ``classes`` or, for text, the tokens of ``tokenizer``.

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
        """One of "classify", "segment" and "text"."""
        return self.train.task

    @property
    def shape(self) -> tuple[int, ...]:
        """One input's ``(height, width, channels)``, or ``(context,)`` for text."""
        return self.train.shape

    @property
    def fingerprint(self) -> str:
        """Changes with the examples, their shape and the classes, but not with their place."""
        return fingerprint_of(self.train.fingerprint, self.test.fingerprint, self.classes)


_ONE_IN = 10
# More than these would slow each evaluation and hardly sharpen it.
MOST_TEST_IMAGES = 10_000
MOST_TEST_TOKENS = 250_000


def held_out(count: int, most: int) -> int:
    """A tenth of ``count``, up to ``most``. At least one, if that leaves one to train on."""
    return max(1, min(count // _ONE_IN, most)) if count > 1 else 0
