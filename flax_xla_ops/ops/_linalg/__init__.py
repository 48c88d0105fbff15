"""Decompositions whose derivatives hold at repeated and zero values."""
