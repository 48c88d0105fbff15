"""Sliding windows: the geometry and data movement that convolutions and pools share.

Arrays here are ``[*batch, *spatial, channels]``, with one ``Axis`` for each spatial
dimension. A *tap* is one position of the window, seen across every output.
"""
