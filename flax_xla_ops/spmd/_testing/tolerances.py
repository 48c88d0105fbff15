"""Estimates how far two runs of one function may differ by rounding alone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from flax_xla_ops._core.pytrees import is_array

_NUM_PROBES = 10


def compute_tolerance(
    want: np.ndarray, epsilon: float, rtol: float | None, atol: float | None
) -> np.ndarray:
    """Returns the error allowed in each value of ``want``, not counting rounding noise."""
    magnitude = np.where(np.isfinite(want), np.abs(want), 0)
    relative = max(2 * epsilon, min(1e-5, 4096 * epsilon)) if rtol is None else rtol
    typical = np.median(magnitude[magnitude > 0]) if magnitude.any() else 0
    return relative * magnitude + (relative * typical if atol is None else atol)


@np.errstate(all="ignore")
def describe_mismatch(got: np.ndarray, want: np.ndarray, tolerance: np.ndarray) -> str:
    """Describes the largest error beyond ``tolerance``, or returns ``""`` if there is none."""
    equal = (got == want) | (np.isnan(got) & np.isnan(want))
    error = np.abs(np.subtract(got, want, dtype=np.result_type(want, float)))
    wrong = ~(equal | (error <= tolerance)) if is_inexact(want) else ~equal
    if not wrong.any():
        return ""
    at = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, error, -1)), wrong.shape)))
    digits = ".7g" if is_inexact(want) else ""
    return (
        f"differs in {wrong.sum()} of {wrong.size} values, most by {error[at]:.3g} at {at}: "
        f"{got[at]:{digits}} on the mesh, {want[at]:{digits}} on one device "
        f"({tolerance[at]:.2g} is allowed)."
    )


@np.errstate(all="ignore")
def estimate_rounding_noise(
    run: Callable[[float], dict[str, jax.Array]], epsilon: float
) -> dict[str, np.ndarray]:
    """Measures how far rounding alone moves each result of ``run(input_scale)``.

    A value that cancels to almost zero has far more error than its magnitude suggests. Scaling
    all inputs by a few units in the last place keeps their ties, zeros and order, but changes how
    they round. Second differences then remove the smooth trend, and a quantile of them ignores the
    occasional discontinuity.
    """
    # Low-precision floats have too few digits to spare for a large margin.
    step, margin = (epsilon, 4) if epsilon > 1e-6 else (13.7 * epsilon, 16)
    probes = [run(1 + step * (i + 1)) for i in range(_NUM_PROBES)]
    noise = {}
    for name in (name for name, x in probes[0].items() if is_inexact(x) and x.size):
        jitter = np.abs(np.diff([to_numpy(probe[name]) for probe in probes], n=2, axis=0))
        per_value = np.quantile(np.where(np.isfinite(jitter), jitter, 0), 0.65, axis=0)
        noise[name] = margin * np.maximum(per_value, np.median(per_value))
    return noise


def find_output_epsilons(jaxpr: Jaxpr) -> list[float]:
    """Returns, for each output, the epsilon of the least precise float that it depends on."""
    inherited: dict[Var, float] = {}

    def largest_epsilon(atoms: Sequence[Var | Literal]) -> float:
        dtypes = (getattr(atom.aval, "dtype", bool) for atom in atoms)
        own = [float(jnp.finfo(t).eps) for t in dtypes if jnp.issubdtype(t, jnp.inexact)]
        upstream = [inherited.get(atom, 0) for atom in atoms if isinstance(atom, Var)]
        return max([*own, *upstream], default=0)

    for eqn in jaxpr.eqns:
        inner = [e for body in jaxprs_in_params(eqn.params) for e in find_output_epsilons(body)]
        inherited |= dict.fromkeys(eqn.outvars, max([largest_epsilon(eqn.invars), *inner]))
    # Floats of 8 bits and fewer only store values, and their epsilon would excuse any error.
    limit = float(jnp.finfo(jnp.bfloat16).eps)
    return [min(largest_epsilon([output]), limit) for output in jaxpr.outvars]


def to_numpy(x: jax.Array) -> np.ndarray:
    """Copies ``x`` to the host, losslessly, in a dtype that NumPy can compute with."""
    if is_inexact(x):
        return np.asarray(x).astype(complex if np.iscomplexobj(x) else float)
    return np.asarray(x).astype(np.uint64 if x.dtype == np.uint64 else np.int64)


def is_inexact(x: Any) -> bool:
    """Returns whether ``x`` is an array of real or complex floats."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)
