"""An independent float64 NumPy convolution, written straight from its definition."""

import numpy as np


def conv_and_gradients(
    x, w, g, strides, padding, lhs_dilation, dilation, numbers, features, batches
):
    """Returns the output and both gradients for the cotangent ``g``, one tap at a time."""
    x, w, g = (
        np.asarray(array, "float64").transpose(spec)
        for array, spec in zip((x, w, g), numbers, strict=True)
    )
    y, dx, dw = np.zeros_like(g), np.zeros_like(x), np.zeros_like(w)
    groups = features * batches

    def split_groups(array, dim):
        return np.split(array, groups, dim)  # views, so that sums reach the full array

    lhs_dim = 0 if batches > 1 else 1
    parts = [
        split_groups(a, d)
        for a, d in [(x, lhs_dim), (dx, lhs_dim), (w, 0), (dw, 0), (g, 1), (y, 1)]
    ]
    lows = np.array([low for low, _ in padding], int)
    for out in np.ndindex(g.shape[2:]):
        for tap in np.ndindex(w.shape[2:]):
            position = np.multiply(out, strides) + np.multiply(tap, dilation) - lows
            index, remainder = np.divmod(position.astype(int), np.array(lhs_dilation, int))
            if remainder.any() or (index < 0).any() or (index >= x.shape[2:]).any():
                continue
            at_x, at_w, at_y = ((..., *at) for at in (index, tap, out))
            for x_, dx_, w_, dw_, g_, y_ in zip(*parts, strict=True):
                y_[at_y] += x_[at_x] @ w_[at_w].T
                dx_[at_x] += g_[at_y] @ w_[at_w]
                dw_[at_w] += g_[at_y].T @ x_[at_x]
    lhs, rhs, out = (np.argsort(spec) for spec in numbers)
    return y.transpose(out), (dx.transpose(lhs), dw.transpose(rhs))
