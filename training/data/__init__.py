"""Images and text, and the batches that are drawn from them.

TensorFlow Datasets, Grain and tokenizers are imported only by the sources that use them.
"""

from flax_xla_ops.training.data.augmentation import AUGMENTATIONS
from flax_xla_ops.training.data.dataset import Dataset
from flax_xla_ops.training.data.examples import Examples
from flax_xla_ops.training.data.images import read_image
from flax_xla_ops.training.data.loading import DEFAULT_DATASETS, load_dataset
from flax_xla_ops.training.data.samples import fashion_mnist_sample
from flax_xla_ops.training.data.split import NO_LABEL, Batch, Split, Task
from flax_xla_ops.training.data.tokenizer import Tokenizer, load_tokenizer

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
