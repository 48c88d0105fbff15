"""Kernels for the pools and their derivatives."""
