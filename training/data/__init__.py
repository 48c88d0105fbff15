"""Image and text datasets, and the batches that are drawn from them.

TensorFlow Datasets, Grain and tokenizers are imported only by the sources that use them.
"""

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._images.augmentation import AUGMENTATIONS
from flax_xla_ops.training.data._images.decode import read_image
from flax_xla_ops.training.data._images.examples import Examples
from flax_xla_ops.training.data._load_dataset import DEFAULT_DATASETS, load_dataset
from flax_xla_ops.training.data._samples import fashion_mnist_sample
from flax_xla_ops.training.data._split import NO_LABEL, Batch, Split, Task
from flax_xla_ops.training.data._text.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "AUGMENTATIONS",
    "DEFAULT_DATASETS",
    "NO_LABEL",
    "Batch",
    "Dataset",
    "Examples",
    "Split",
    "Task",
    "Tokenizer",
    "fashion_mnist_sample",
    "load_dataset",
    "load_tokenizer",
    "read_image",
]
