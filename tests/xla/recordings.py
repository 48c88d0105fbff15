"""The format of the outputs in ``tests/data``, which were recorded from TensorFlow 2.22.1.

A case is ``{"op", "kwargs", "expected", "compare"}``. An array is ``{"dtype", "shape",
"data"}``, a proto ``{"bytes": hex}``, a dtype ``{"type": name}`` and a function
``{"function": name}``. The recording script imports this too, so it needs only NumPy.
"""

import operator

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np


def make_functions(xp):
    """Returns the functions that cases name, for ``xp``: ``jax.numpy`` or TensorFlow."""

    def argmax(v, i, w, j):
        first = (v > w) | (v == w) & (i < j)
        return xp.where(first, v, w), xp.where(first, i, j)

    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "ge", "le")},
        "max": xp.maximum,
        "min": xp.minimum,
        "logical_and": xp.logical_and,
        "logical_or": xp.logical_or,
        "second": lambda a, b: b,
        "double_add": lambda a, b: a + a + b,
        "gt": lambda a, b, *_: a > b,
        "lt": lambda a, b, *_: a < b,
        "abs_lt": lambda a, b, *_: abs(a) < abs(b),
        "lex_lt": lambda a, b, c, d, *_: (a < b) | (a == b) & (c < d),
        "add_max": lambda a, b, c, d: (a + c, xp.maximum(b, d)),
        "argmax": argmax,
        "negate": operator.neg,
        "increment": lambda a: a + 1,
        "below_5": lambda a, *_: a < 5,
        "count_double": lambda a, b: (a + 1, 2 * b),
        "sum_diff": lambda a, b: (a + b, a - b),
        "swap": lambda a, b: (b, a),
    }


def decode(value, xp=None):
    """Returns the value that this JSON stands for. Functions are built on ``xp``."""
    if isinstance(value, list):
        return [decode(item, xp) for item in value]
    if not isinstance(value, dict):
        return value
    if "bytes" in value:
        return bytes.fromhex(value["bytes"])
    if "type" in value:
        return np.dtype(value["type"])
    if "function" in value:
        return make_functions(xp)[value["function"]]
    dtype = np.dtype(value["dtype"])
    data = [complex(*pair) for pair in value["data"]] if dtype.kind == "c" else value["data"]
    exact = dtype if dtype.kind in "iubc" else float
    return np.array(data, exact).astype(dtype).reshape(value["shape"])


def encode(value):
    """Returns ``value`` in a form that JSON can store."""
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, np.dtype):
        return {"type": value.name}
    if not isinstance(value, np.ndarray | np.generic):
        return value
    flat = np.ravel(value)
    if flat.dtype.kind == "c":
        flat = np.stack([flat.real, flat.imag], -1)
    data = flat.tolist() if flat.dtype.kind in "iub" else flat.astype(float).tolist()
    return {"dtype": value.dtype.name, "shape": list(value.shape), "data": data}
