"""A guess at the Hessian from the steps so far, and the scales that it gives the inputs."""

import numpy as np
from numpy.typing import NDArray

MAX_PAIRS = 40  # of steps that the guess remembers
# Noise levels by which a gradient must change to tell a curvature. Of many short steps, some reach
# a few by chance, and those would all overstate it.
CLEAR_CHANGE = 12.0
FLATTEST = 1e-14  # of the largest curvature
EVEN = 10.0  # the factor within which inputs' scales are taken to be alike


def hessian(steps: NDArray, changes: NDArray, noise_level: float) -> NDArray:
    """BFGS's estimate from the curvature of the last step; zero if no step has shown any.

    Args:
        steps, changes: In the point and in the gradient, both `(k, d)`.
    """
    least = CLEAR_CHANGE * noise_level * np.linalg.norm(steps, axis=-1)
    least += 1e-10 * np.abs(steps * changes).sum(-1)  # rounding
    telling = np.abs((steps * changes).sum(-1)) > least
    steps, changes = steps[telling][-MAX_PAIRS:], changes[telling][-MAX_PAIRS:]
    B = np.eye(steps.shape[1])
    B *= abs(steps[-1] @ changes[-1]) / (steps[-1] @ steps[-1]) if len(steps) else 0
    for s, y in zip(steps, changes, strict=True):
        if s @ (Bs := B @ s) > 0:  # rounding can spoil that
            if s @ y < 0:  # Powell's damping
                y = Bs + 0.8 * (s @ Bs) / (s @ Bs - s @ y) * (y - Bs)
            B += np.outer(y, y / (s @ y)) - np.outer(Bs, Bs / (s @ Bs))
    return B


def principal(B: NDArray) -> tuple[NDArray, NDArray]:
    """Its curvatures, which are all positive or all zero, and their axes."""
    curvatures, axes = np.linalg.eigh(B)
    return np.maximum(np.abs(curvatures), FLATTEST * curvatures.max()), axes


def stretches(B: NDArray) -> NDArray:
    """Factors for the inputs' scales, `(d,)`, that leave their curvatures nearly alike."""
    if not (B.diagonal() > 0).all():
        return np.ones(len(B))
    logs = -np.log(B.diagonal() / B.diagonal().max()) / 2
    logs -= np.median(logs)
    return np.exp(logs - logs.clip(-np.log(EVEN), np.log(EVEN)))
