"""Reduces a convolution to a canonical ``Problem``, for the kernels and the portable path alike."""
