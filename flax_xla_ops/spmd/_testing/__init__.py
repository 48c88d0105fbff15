"""Checks a sharded function against a run on one device."""
