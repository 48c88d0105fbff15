"""Communication between devices in per-shard code."""
