"""Winograd's algorithm: a small square window with a quarter to a half of the multiplications."""
