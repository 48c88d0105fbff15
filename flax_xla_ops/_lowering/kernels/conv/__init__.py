"""Kernels for convolutions and their gradients, and the planner that picks one."""
