"""Sharding annotations and per-shard code for Keras."""
