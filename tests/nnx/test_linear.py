"""Our NNX linear layers against stock Flax."""

import jax
import pytest

from tests.helpers import drawn, normal
from tests.layers.helpers import WEIGHTS, case_id
from tests.nnx.helpers import assert_matches_stock


@pytest.mark.slow(except_for=["Linear-(4,3)-default"])
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Linear", (4, 3), {}),
        ("Linear", (4, 3), {"use_bias": False, "precision": "highest", "kernel_init": drawn}),
        (
            "Linear",
            (4, 3),
            WEIGHTS | {"dtype": "bfloat16", "preferred_element_type": "float32"},
        ),
        ("Linear", (4, 3), WEIGHTS | {"dot_general": jax.lax.dot_general}),
        ("LinearGeneral", ((5, 4), (2, 3)), WEIGHTS | {"axis": (1, -1)}),
        ("LinearGeneral", (4, 3), WEIGHTS | {"batch_axis": {0: 2}, "param_dtype": "bfloat16"}),
        ("Einsum", ("...c,chd->...dh", (4, 2, 3), (3, 2)), WEIGHTS),
        ("Einsum", ("abc,cd->d", (4, 3)), {"kernel_init": drawn, "dtype": "bfloat16"}),
    ],
    ids=case_id,
)
def test_matches_stock(name, arguments, options):
    is_low_precision = "bfloat16" in [value for value in options.values() if isinstance(value, str)]
    assert_matches_stock(
        name, arguments, options, normal(2, 5, 4), 2**-6 if is_low_precision else 1e-5
    )
