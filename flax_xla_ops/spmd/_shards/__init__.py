"""``Shards``, and the machinery that runs per-shard code on them."""
