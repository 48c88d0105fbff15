"""Labelled images, and the batches that are drawn from them."""

from flax_xla_ops.training.data.examples import Dataset, Examples
from flax_xla_ops.training.data.fashion_mnist import fashion_mnist_sample

__all__ = ["Dataset", "Examples", "fashion_mnist_sample"]
