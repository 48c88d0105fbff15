"""Convolution algorithms for the CPU, and the planner that picks one."""
