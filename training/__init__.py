"""Data, the training loop and the command line.

This module imports nothing, so that the command line can set JAX up first.
"""
