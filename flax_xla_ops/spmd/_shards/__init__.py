"""``Shards``, and running per-shard code on them."""
