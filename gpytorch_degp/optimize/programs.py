"""Small nonlinear programs on cheap functions, which may have redundant equalities."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import qr
from scipy.optimize import minimize

INDEPENDENT = 1e-7  # the sine of the least angle between an equality's gradient and the others'

Smooth = Callable[[NDArray], tuple[NDArray, NDArray]]
"""Gives values, `(k,)`, and their gradients, `(k, d)`."""


def minimum(
    functions: Smooth, equal: NDArray, start: NDArray, scale: NDArray | float, accuracy: float
) -> NDArray:
    """Of the first function, where the others are ≥ 0, or 0 if `equal`. It may have missed them.

    Args:
        scale: Of the inputs, in which the Hessian should be near the identity.
    """

    @lru_cache(1)
    def scaled(key: bytes) -> tuple[NDArray, NDArray]:
        values, slopes = functions(start + np.frombuffer(key) * scale)
        return values, slopes * scale

    def part(rows: NDArray | int, order: int) -> Callable:
        return lambda y: scaled(y.tobytes())[order][rows]

    zero, rows = np.zeros(len(start)), np.arange(1, 1 + len(equal))
    kinds = {"ineq": rows[~equal], "eq": rows[equal][_independent(part(rows[equal], 1)(zero))]}
    constraints = [
        {"type": kind, "fun": part(rows, 0), "jac": part(rows, 1)}
        for kind, rows in kinds.items()
        if len(rows)
    ]
    options = {"ftol": accuracy, "maxiter": 60}
    with np.errstate(all="ignore"):  # its line search may go where polynomials overflow
        found = minimize(
            part(0, 0), zero, (), "SLSQP", part(0, 1), constraints=constraints, options=options
        )
    return start + np.nan_to_num(found.x * scale, posinf=0, neginf=0)


def _independent(slopes: NDArray) -> NDArray:
    """The numbers of rows that span the others, since SLSQP stops at a singular Jacobian."""
    slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
    norms = np.linalg.norm(slopes, axis=-1, keepdims=True)
    triangle, order = qr((slopes / np.where(norms, norms, 1)).T, mode="r", pivoting=True)
    return np.sort(order[: (np.abs(triangle.diagonal()) > INDEPENDENT).sum()])
