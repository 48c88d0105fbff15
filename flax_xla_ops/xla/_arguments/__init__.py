"""Translating TensorFlow's arguments into JAX's."""
