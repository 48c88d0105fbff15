"""Checks on TensorFlow's arguments, and their translation into JAX's."""
