"""SciPy's optimisers, run on an `Objective` from the prior's current hyperparameters."""

import contextlib
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, differential_evolution, minimize

from .objective import Candidate, Objective

GLOBAL = "differential_evolution"
WITH_GRADIENTS = ["L-BFGS-B", "BFGS", "CG", "SLSQP", "TNC", "trust-constr"]
METHODS = [*WITH_GRADIENTS, "COBYLA", "COBYQA", "Nelder-Mead", "Powell", GLOBAL]

MAX_EVALUATIONS = 500
FAILED = 1e3  # the score per row that stands in for infinity, which line searches cannot use
DAMPING = 0.02  # least curvature per row, so that flat directions take no wild steps
OVERSHOOT = 0.1  # nats per row; so much worse is a line search at work, and no sign of a stall
GLOBAL_REACH = 4.0  # around the start, in each coordinate; mostly a factor of e⁴ either way


class _Stop(Exception):
    pass


def descend(
    objective: Objective,
    method: str,
    tolerance: float,
    patience: int,
    curvature: NDArray | None = None,
) -> Candidate:
    """The best point that a local search evaluates.

    Exact data leaves rounding noise in the loss, so L-BFGS-B counts as converged once `patience`
    evaluations in a row have gained less than `tolerance` nats.

    Args:
        curvature: An estimate of the Hessian, to precondition with.
    """
    coordinates, rows = objective.coordinates, len(objective.likelihood.data)
    start, uses_gradient = coordinates.read(), method in WITH_GRADIENTS
    if not len(start):
        objective(start, gradient=False)
        return objective.best._replace(converged=True)
    forward = _identity if curvature is None else _whitening(curvature / rows)
    history: list[float] = []

    def fun(step: NDArray) -> float | tuple[float, NDArray]:
        wanted = start + forward(step)
        theta = wanted.clip(coordinates.lower, coordinates.upper)
        score, slope = objective(theta, uses_gradient)
        history.append(objective.best.score)
        if score > objective.best.score + OVERSHOOT * rows:
            history.clear()
        stalled = len(history) > patience and history[-patience - 1] - history[-1] < tolerance
        if stalled and method == "L-BFGS-B":
            raise _Stop
        score = FAILED if math.isinf(score) else score / rows
        # Past a limit, only a slope that leads back counts.
        slope = np.where(np.isclose(wanted, theta) | ((wanted - theta) * slope > 0), slope, 0)
        return (score, forward(slope) / rows) if uses_gradient else score

    bounds = Bounds(coordinates.lower - start, coordinates.upper - start)
    if curvature is not None:  # with any finite bounds, L-BFGS-B's first step is Newton's
        bounds = Bounds(-1e3, 1e3)
    options: dict = {"maxfun": MAX_EVALUATIONS, "maxcor": 30, "ftol": 1e-12, "gtol": 1e-6}
    if method != "L-BFGS-B":
        simplex = {"initial_simplex": np.eye(len(start) + 1, len(start), -1) / 2}
        options = simplex if method == "Nelder-Mead" else {}
    converged = True
    with contextlib.suppress(_Stop):
        limits = None if method in ("BFGS", "CG") else bounds
        result = minimize(fun, 0 * start, (), method, uses_gradient, bounds=limits, options=options)
        converged = bool(result.success) or (method == "L-BFGS-B" and result.status == 2)
    return objective.best._replace(converged=converged and math.isfinite(objective.best.score))


def evolve(objective: Objective, rng: np.random.Generator) -> Candidate:
    """The best point that differential evolution finds."""
    coordinates = objective.coordinates
    start = coordinates.read()
    objective(start, gradient=False)
    if len(start):
        box = np.clip(
            [start - GLOBAL_REACH, start + GLOBAL_REACH], coordinates.lower, coordinates.upper
        )
        differential_evolution(
            lambda theta: objective(theta, gradient=False)[0],
            Bounds(*box),
            maxiter=40,
            popsize=min(15, -(-100 // len(start))),
            tol=0,
            atol=0.1,
            polish=False,
            rng=rng,
        )
    return objective.best


def curvature_of(objective: Objective, step: float = 0.05) -> NDArray:
    """The Hessian at the current hyperparameters, from differences of the gradient."""
    start = objective.coordinates.read()
    slope = objective(start)[1]
    columns = [(objective(start + step * unit)[1] - slope) / step for unit in np.eye(len(start))]
    hessian = np.reshape(columns, (len(start), len(start)))
    return (hessian + hessian.T) / 2


def _identity(step: NDArray) -> NDArray:
    return step


def _whitening(curvature: NDArray) -> Callable[[NDArray], NDArray]:
    """The symmetric map under which `curvature` becomes a multiple of the identity."""
    values, vectors = np.linalg.eigh(curvature)
    values = np.abs(values) + DAMPING
    matrix = vectors / np.sqrt(values) @ vectors.T
    return lambda step: matrix @ step
