"""How far two runs of one function may differ by rounding alone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from flax_xla_ops._core.pytrees import is_array

_PROBES = 10


def allowance(
    want: np.ndarray, epsilon: float, rtol: float | None, atol: float | None
) -> np.ndarray:
    """The error allowed in each value, before any noise."""
    size = np.where(np.isfinite(want), np.abs(want), 0)
    relative = max(2 * epsilon, min(1e-5, 4096 * epsilon)) if rtol is None else rtol
    typical = np.median(size[size > 0]) if size.any() else 0
    return relative * size + (relative * typical if atol is None else atol)


@np.errstate(all="ignore")
def difference(got: np.ndarray, want: np.ndarray, allowed: np.ndarray) -> str:
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    error = np.abs(np.subtract(got, want, dtype=np.result_type(want, float)))
    wrong = ~(same | (error <= allowed)) if is_inexact(want) else ~same
    if not wrong.any():
        return ""
    at = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, error, -1)), wrong.shape)))
    form = ".7g" if is_inexact(want) else ""
    return (
        f"differs in {wrong.sum()} of {wrong.size} values, most by {error[at]:.3g} at {at}: "
        f"{got[at]:{form}} on the mesh, {want[at]:{form}} on one device "
        f"({allowed[at]:.2g} is allowed)."
    )


@np.errstate(all="ignore")
def rounding_noise(run: Callable[[float], dict[str, Any]], epsilon: float) -> dict[str, np.ndarray]:
    """How far rounding alone may move each value, which its own size cannot tell if it cancels.

    Scaling all inputs by steps of a few last digits keeps their ties, zeros and order, but
    rounds anew. Second differences leave that noise without the smooth change, and a
    quantile of them leaves out the odd jump.
    """
    # Narrow floats have too few digits to spare for a wide margin.
    step, margin = (epsilon, 4) if epsilon > 1e-6 else (13.7 * epsilon, 16)
    probes = [run(1 + step * (i + 1)) for i in range(_PROBES)]
    noise = {}
    for name in (name for name, x in probes[0].items() if is_inexact(x) and x.size):
        jitter = np.abs(np.diff([on_host(probe[name]) for probe in probes], n=2, axis=0))
        each = np.quantile(np.where(np.isfinite(jitter), jitter, 0), 0.65, axis=0)
        noise[name] = margin * np.maximum(each, np.median(each))
    return noise


def epsilons(jaxpr: Jaxpr) -> list[float]:
    """For each output, the precision of the narrowest float that it is computed from."""

    def own(variables: Sequence[Any]) -> float:
        dtypes = (getattr(v.aval, "dtype", bool) for v in variables)
        floats = (dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact))
        return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0)

    def of(variables: Sequence[Any]) -> float:
        return max([own(variables), *(found.get(v, 0) for v in variables if isinstance(v, Var))])

    found: dict[Var, float] = {}
    for equation in jaxpr.eqns:
        inner = [e for body in jaxprs_in_params(equation.params) for e in epsilons(body)]
        found |= dict.fromkeys(equation.outvars, max([of(equation.invars), *inner]))
    # Floats of 8 bits and fewer only store values; their epsilon would excuse anything.
    return [min(of([v]), float(jnp.finfo(jnp.bfloat16).eps)) for v in jaxpr.outvars]


def on_host(x: Any) -> np.ndarray:
    """``x`` on the host, in a type that NumPy computes with, and that loses nothing."""
    if is_inexact(x):
        return np.asarray(x).astype(complex if np.iscomplexobj(x) else float)
    return np.asarray(x).astype(np.uint64 if x.dtype == np.uint64 else np.int64)


def is_inexact(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)
