"""Decode caches: buffers with a write position for each row."""
