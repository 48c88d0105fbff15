"""Generates machine code from Python, through LLVM, and lets XLA call it.

A kernel is Python code that runs once, with every shape a constant. Python's own loops unroll,
and ``loop`` and ``when`` stay in the machine code.
"""
