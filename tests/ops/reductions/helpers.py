"""Reducers and operands that the tests of the reductions share."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

X = jnp.array([1.0, 3.0, 2.0, 4.0])
ELEMENTWISE = lax.ScatterDimensionNumbers((), (0,), (0,))
REDUCERS = {
    "add": (lax.add, np.add),
    "max": (jnp.maximum, np.maximum),
    "min": (lax.min, np.minimum),
    "mul": (operator.mul, np.multiply),
    "ordered": (lambda a, b: a / 2 + jnp.sin(b), lambda a, b: a / 2 + np.sin(b)),
}


def gradient_of_sum(f, x):
    return jax.jit(jax.grad(lambda x: f(x).sum()))(x).tolist()


def custom_add(a, b):
    """Adds, in a form that is not recognised as ``lax.add``."""
    return b + a
