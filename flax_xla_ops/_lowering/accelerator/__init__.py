"""Implementations for GPUs and TPUs: the program that stock emits, unless its value is wrong."""
