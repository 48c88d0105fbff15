"""The xla_* ops against outputs recorded from TensorFlow."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_xla_ops
from tests.xla.recordings import decode

CASES = [
    case
    for path in sorted((Path(__file__).parents[1] / "data").glob("tensorflow_*.json"))
    for case in json.loads(path.read_text())
]
IDS = [f"{case['op']}-{index}" for index, case in enumerate(CASES)]
ONE_OF_EACH_OP = list({case["op"]: name for case, name in zip(CASES, IDS, strict=True)}.values())
CONSTANTS = {"padding", "feature_group_count", "broadcast_dims", "shape"}


def call_under_jit(op, kwargs):
    def is_data(key):
        leaves = jax.tree.leaves(kwargs[key])
        return key not in CONSTANTS and leaves and isinstance(leaves[0], np.ndarray)

    data = {key: kwargs[key] for key in kwargs if is_data(key)}
    return jax.jit(lambda data: op(**kwargs | data))(data)


def assert_exact(got, want, _):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(
            *(x.astype(float) if x.dtype.kind == "V" else x for x in (a, b))
        )
        if jnp.issubdtype(b.dtype, jnp.floating):
            np.testing.assert_array_equal(np.signbit(a), np.signbit(b))


def assert_near(a, b):
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.testing.assert_array_equal(a, b)
    tolerance = 1e-2 if a.dtype.itemsize == 2 else 1e-5
    np.testing.assert_allclose(a.astype(complex), b.astype(complex), tolerance, tolerance)


def assert_close(got, want, _):
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


def assert_decomposes(a, u, values, v):
    k = values.shape[-1]
    assert_near(u[..., :k] * values[..., None, :] @ v[..., :k].mT.conj(), a)
    for basis in u, v:
        assert_near(basis.mT.conj() @ basis, np.broadcast_to(np.eye(basis.shape[-1]), basis.shape))


def assert_eig(got, want, kwargs):
    (w, v), lower = got, np.tril(kwargs["a"] if kwargs["lower"] else kwargs["a"].mT)
    assert_near(w, want[0])
    assert_decomposes(lower + np.tril(lower, -1).mT, v, w, v)


def assert_svd(got, want, kwargs):
    s, u, v = got
    assert_near(s, want[0])
    assert_decomposes(kwargs["a"], u, s, v)


COMPARISONS = {"exact": assert_exact, "close": assert_close, "eig": assert_eig, "svd": assert_svd}


@pytest.mark.slow(except_for=ONE_OF_EACH_OP)
@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_matches_tensorflow(case):
    kwargs = {key: decode(value, jnp) for key, value in case["kwargs"].items()}
    want, op = decode(case["expected"]), getattr(flax_xla_ops, case["op"])
    with jax.enable_x64("uint64" in json.dumps(case)):
        for result in op(**kwargs), call_under_jit(op, kwargs):
            got = [
                np.asarray(x) for x in (result if isinstance(result, list | tuple) else [result])
            ]
            assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
            COMPARISONS[case["compare"]](got, want, kwargs)
