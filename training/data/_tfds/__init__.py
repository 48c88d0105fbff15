"""Datasets from TensorFlow Datasets (TFDS)."""
