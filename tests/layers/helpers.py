"""Constants and case ids that the NNX, Linen and shared layer tests use."""

import jax
from jax import P

from tests.helpers import drawn

KEY, ROWS = jax.random.key(0), P("d")


WEIGHTS = {"kernel_init": drawn, "bias_init": drawn}


AFFINE = {"scale_init": drawn, "bias_init": drawn}


def case_id(value):
    """Returns a readable id for a layer's arguments or options, leaving out initialisers."""
    if isinstance(value, dict):
        options = [
            f"{name}={case_id(option)}" if _is_literal(option) else name
            for name, option in value.items()
            if not name.endswith("_init")
        ]
        return ",".join(options) or "default"
    if isinstance(value, str):
        return value
    return str(value).replace(" ", "") if _is_literal(value) else None


def _is_literal(value):
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | int | float)
