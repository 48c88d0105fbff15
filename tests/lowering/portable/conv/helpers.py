"""Compiles convolutions on the portable path, and reads their programs."""

import re

import jax

from flax_xla_ops import ops
from tests.helpers import compiled, with_gradients
from tests.ops.conv.cases import compile_on


def conv_with(geometry):
    return lambda x, w: ops.conv_general_dilated(x, w, *geometry)


def compile_portable(function, *args):
    return compiled(compile_on("portable", function), *args)


def compile_output(case):
    operands, geometry = case
    return compile_portable(conv_with(geometry), *operands)


def compile_step(case):
    operands, geometry = case
    return compile_portable(with_gradients(conv_with(geometry)), *operands)


def compile_kernel_gradient(case):
    (x, w), geometry = case

    def gradient(x, g):
        return jax.linear_transpose(lambda w: conv_with(geometry)(x, w), w)(g)

    return compile_portable(gradient, x, jax.eval_shape(conv_with(geometry), x, w))


def find_instructions(program, opcode):
    return [line for line in program.as_text().splitlines() if f" {opcode}(" in line]


def find_fusions(program):
    """Returns the opcodes in each of a compiled program's fused loops."""
    bodies = re.findall(r"^%?(?:fused|wrapped)_.*?\{\n(.*?)^\}", program.as_text(), re.M | re.S)
    assert bodies
    return [re.findall(r" ([a-z-]+)\(", body) for body in bodies]


def is_fused(program, *opcodes):
    return any(set(opcodes) <= set(fusion) for fusion in find_fusions(program))


def count_temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def count_saved_arrays(case):
    """Returns the memory that each layer adds to a deep network's step, in activations."""
    (x, w), geometry = case

    def measure(depth):
        def loss(ws, x):
            for w in ws:
                x = conv_with(geometry)(jax.lax.sin(x), w)
            return (x**2).sum()

        return count_temporary_bytes(compile_portable(jax.grad(loss), [w] * depth, x))

    return (measure(6) - measure(3)) / 3 / x.nbytes
