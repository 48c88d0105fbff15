"""Pooling, with Flax's signatures."""
