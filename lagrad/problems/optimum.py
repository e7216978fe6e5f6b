"""The least mean loss of a linear model on a ball, by Newton's method, with a proof of its accuracy."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import brentq

from lagrad.problems.losses import Array, Loss

_TOLERANCE = 1e-10  # as a share of the loss at 0
_MOST_STEPS = 200
_WHOLE_HESSIAN = 600  # up to this many features; beyond it, a step looks at a subspace
_SUBSPACE = 60


class Bracket(NamedTuple):
    """The minimum lies between these: `low` is the value of a dual point, and `high` that of a point."""

    low: float
    high: float
    point: Array  # the last one of the search


def minimum(features: Array, y: Array, loss: Loss, radius: float) -> Bracket:
    rows, columns = features.shape
    x, p = np.zeros(columns), np.zeros(rows)
    low, high = 0.0, float(loss.value(p, y).mean())
    tolerance, width = _TOLERANCE * high, 1.0 if math.isinf(loss.bend) else 0.0
    for _ in range(_MOST_STEPS):
        slopes, curvatures = loss.slope(p, y, width), loss.curvature(p, y, width)
        gradient = features.T @ slopes / rows
        move = _newton_point(features, curvatures / rows, gradient, x, radius) - x
        change = features @ move
        # The slopes that the step predicts are a far better dual point than the present ones.
        low = max(low, _dual(features, y, loss, radius, slopes + curvatures * change))
        x = x + _line_search(loss, y, width, p, change) * move
        p = features @ x
        high = min(high, float(loss.value(p, y).mean()))
        if high - low <= tolerance or 0 < width < tolerance / 100:
            break
        if -gradient @ move < width / rows:
            width /= 5  # the rounded problem is as good as solved, so sharpen its kink
    return Bracket(min(low, high), high, x)


def _dual(features: Array, y: Array, loss: Loss, radius: float, slopes: Array) -> float:
    """The minimum on the ball of the tangents with these slopes, which lie under the losses."""
    if loss.classifies:
        slopes = -y * np.clip(-y * slopes, 0, 1)
    return float(-loss.conjugate(slopes, y).mean() - radius * np.linalg.norm(features.T @ slopes) / len(y))


def _newton_point(features: Array, weights: Array, gradient: Array, x: Array, radius: float) -> Array:
    """The point of the ball that minimises the quadratic model at `x`."""
    if len(x) <= _WHOLE_HESSIAN:
        basis, hessian = np.eye(len(x)), features.T @ (sparse.diags_array(weights) @ features)
    else:
        basis, hessian = _subspace(features, weights, gradient, x)
    curvatures, axes = np.linalg.eigh(hessian.toarray() if sparse.issparse(hessian) else hessian)
    curvatures = np.maximum(curvatures, max(1e-15 * curvatures[-1], 1e-100))
    pull = curvatures * (basis @ x @ axes) - basis @ gradient @ axes

    def excess(multiplier: float) -> float:
        return float(1 / radius - 1 / np.linalg.norm(pull / (curvatures + multiplier)))

    multiplier = 0.0
    if pull.any() and excess(0) > 0:
        multiplier = brentq(excess, 0, 2 * np.linalg.norm(pull) / radius, xtol=1e-300, disp=False)
    point = axes @ (pull / (curvatures + multiplier)) @ basis
    return point * radius / max(radius, np.linalg.norm(point))


def _subspace(features: Array, weights: Array, gradient: Array, x: Array) -> tuple[Array, Array]:
    """Orthonormal rows that span `x` and a Krylov space of the gradient, and the Hessian on them."""
    basis, bent = np.zeros((2, _SUBSPACE, len(x)))
    size = 0
    for turn in range(_SUBSPACE):
        vector = (x, gradient)[turn] if turn < 2 else bent[size - 1]
        before = np.linalg.norm(vector)
        for _ in range(2):  # once is not enough in floating point
            vector = vector - basis[:size] @ vector @ basis[:size]
        if (norm := np.linalg.norm(vector)) > 1e-14 * before:
            basis[size] = vector / norm
            bent[size] = features.T @ (weights * (features @ basis[size]))
            size += 1
    return basis[:size], basis[:size] @ bent[:size].T


def _line_search(loss: Loss, y: Array, width: float, p: Array, change: Array) -> float:
    """The best share of a move. Slopes find it, since near the minimum values differ only by rounding."""

    def slope(length: float) -> float:
        return float(loss.slope(p + length * change, y, width) @ change)

    if slope(1) <= 0 or slope(0) >= 0:
        return 1.0
    return float(brentq(slope, 0, 1, xtol=1e-300, rtol=1e-3, disp=False))
