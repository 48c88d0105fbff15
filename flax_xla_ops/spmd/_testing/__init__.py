"""Checking a sharded function against one device."""
