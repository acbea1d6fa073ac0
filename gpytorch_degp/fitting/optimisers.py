"""Newton's method and SciPy's optimisers, run on an `Objective`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import Bounds, differential_evolution, minimize

from .information import Informed
from .objective import Objective

NEWTON, GLOBAL = "Newton", "differential_evolution"
WITH_GRADIENTS = ["L-BFGS-B", "BFGS", "CG", "SLSQP", "TNC", "trust-constr"]
METHODS = [NEWTON, *WITH_GRADIENTS, "COBYLA", "COBYQA", "Nelder-Mead", "Powell", GLOBAL]

SLOWER = 4  # steps of L-BFGS-B that gain as much as one of `newton`
LEAST_GAIN = 1e-3  # nats
LEAST_SHARE = 1e-3  # of a step; if so little of it fails, the loss is down to its rounding error
DAMPINGS = np.geomspace(1e-2, 1e14, 120)
FAILED = 1e3  # the loss per row that stands in for infinity, which line searches cannot use
DAMPING = 0.02  # least curvature per row, so that flat directions take no wild steps
OVERSHOOT = 0.1  # nats per row; so much worse is a line search at work, and no sign of a stall
CATCHING_UP = 0.2  # the share of its gap to a rival that a start must close to go on
GLOBAL_REACH = 4.0  # around the start, in each coordinate; mostly a factor of e⁴ either way


class Effort(NamedTuple):
    """How hard a search tries. Rounding noise in the loss rules out a test of the gradient.

    Attributes:
        evaluations: The most losses for `newton`. L-BFGS-B gets twice as many.
        per_row: It has converged once its steps gain fewer nats than this.
    """

    evaluations: int
    per_row: float


def descend(
    objective: Objective, member: int, effort: Effort, curvature: NDArray | None, to_beat: float
) -> bool:
    """L-BFGS-B from one start. Returns whether it converged.

    Args:
        curvature: An estimate of the Hessian, to precondition with.
        to_beat: A loss that it must be catching up with, like those of earlier starts, to go on.
    """
    start, rows = objective.theta[member], max(len(objective.likelihood.data), 1)
    (lower, upper), history = _bounds(objective), list[float]()
    scale = None if curvature is None else _whitening(curvature / rows)

    def has_stalled(loss: float) -> bool:
        history.append(lowest := objective.best[member].loss)
        if loss > lowest + OVERSHOOT * rows:
            history.clear()
        gap = lowest - min(to_beat, *(point.loss for point in objective.best))
        needed = LEAST_GAIN + effort.per_row * rows + CATCHING_UP * gap
        return len(history) > SLOWER and history[-SLOWER - 1] - lowest < needed

    def fun(step: NDArray) -> tuple[float, NDArray]:
        wanted = step if scale is None else start + step @ scale
        loss, slope = _single(objective, member, True)(theta := wanted.clip(lower, upper))
        if has_stalled(loss):
            raise _Stalled
        # Past a limit, only a slope that leads back counts.
        slope = np.where(np.isclose(wanted, theta) | ((wanted - theta) * slope > 0), slope, 0)
        slope = slope if scale is None else slope @ scale
        return FAILED if math.isinf(loss) else loss / rows, slope / rows

    first, bounds = start, Bounds(lower, upper)
    if curvature is not None:  # with any finite bounds, L-BFGS-B's first step is Newton's
        first, bounds = 0 * first, Bounds(-1e3, 1e3)
    most = 2 * effort.evaluations
    options = {"maxcor": 30, "ftol": 2e-12, "gtol": 1e-6, "maxiter": most}
    try:
        return minimize(fun, first, (), "L-BFGS-B", True, bounds=bounds, options=options).nit < most
    except _Stalled:
        return True


class _Stalled(Exception):
    """SciPy only calls back between line searches, and it is those that stall."""


def descend_by(objective: Objective, member: int, method: str) -> bool:
    """Another local method of SciPy's, from one start. Returns whether it converged."""
    start, rows = objective.theta[member], len(objective.likelihood.data)
    uses_gradient, (lower, upper) = method in WITH_GRADIENTS, _bounds(objective)

    def fun(step: NDArray) -> float | tuple[float, NDArray]:
        loss, slope = _single(objective, member, uses_gradient)((start + step).clip(lower, upper))
        loss = FAILED if math.isinf(loss) else loss / rows
        return (loss, slope / rows) if uses_gradient else loss

    bounds = None if method in ("BFGS", "CG") else Bounds(lower - start, upper - start)
    simplex = {"initial_simplex": np.eye(len(start) + 1, len(start), -1) / 2}
    options = simplex if method == "Nelder-Mead" else {}
    result = minimize(fun, 0 * start, (), method, uses_gradient, bounds=bounds, options=options)
    return bool(result.success)


def evolve(objective: Objective, member: int, rng: np.random.Generator) -> None:
    """Differential evolution around one start, with each generation as a batch."""
    start = objective.theta[member]
    box = np.clip([start - GLOBAL_REACH, start + GLOBAL_REACH], *_bounds(objective))
    differential_evolution(
        lambda thetas: objective(thetas.T, np.full(thetas.shape[1], member), gradient=False)[0],
        Bounds(*box),
        maxiter=40,
        popsize=min(15, -(-100 // len(start))),
        tol=0,
        atol=0.1,
        polish=False,
        rng=rng,
        updating="deferred",
        vectorized=True,
    )


def curvature_of(objective: Objective, step: float = 0.05) -> NDArray:
    """The Hessian at the first start, from differences of the gradient."""
    start = objective.theta[0]
    thetas = start + step * np.eye(len(start) + 1, len(start), -1)
    slopes = objective(thetas, np.zeros(len(thetas), int))[1]
    hessian = (slopes[1:] - slopes[0]) / step
    return (hessian + hessian.T) / 2


def _single(objective: Objective, member: int, gradient: bool) -> Callable:
    return lambda theta: [part[0] for part in objective(theta[None], np.array([member]), gradient)]


def _bounds(objective: Objective) -> NDArray:
    """`(2, p)`."""
    return torch.stack([objective.coordinates.lower, objective.coordinates.upper]).cpu().numpy()


def _whitening(curvature: NDArray) -> NDArray:
    """The symmetric matrix under which `curvature` becomes a multiple of the identity."""
    values, vectors = np.linalg.eigh(curvature)
    return vectors / np.sqrt(np.abs(values) + DAMPING) @ vectors.T


def newton(objective: Informed, member: int, effort: Effort, to_beat: float) -> bool:
    """Damped steps by the average information, from one start. Returns whether it converged.

    Args:
        to_beat: A loss that it must be catching up with, to go on.
    """
    theta, limits, reach = objective.theta[member], _bounds(objective), objective.coordinates.reach
    tolerance = LEAST_GAIN + effort.per_row * len(objective.likelihood.data)
    (loss, derive), share, step, slow = objective.at(theta, member), 1.0, None, 0
    for _ in range(effort.evaluations if math.isfinite(loss) else 0):
        if step is None:
            gradient, hessian = derive()
            step = _damped_step(gradient, hessian, reach, limits - theta)
        promised = -share * (gradient + share * hessian @ step / 2) @ step
        if not promised > tolerance * share / 2:
            return True
        if CATCHING_UP * (loss - to_beat) > promised / share:
            return False
        new, derive_new = objective.at(theta + share * step, member)
        if (gain := loss - new) > 0:
            theta, loss, derive, step = theta + share * step, new, derive_new, None
            slow = slow + 1 if gain < tolerance else 0
        if slow == 2 or share < LEAST_SHARE:
            return True
        # The valleys curve, so a shorter step does better than one with more damping.
        share = (
            min(2 * share, 1)
            if gain > promised / 2
            else share
            if gain > promised / 10
            else 0.4 * share
        )
    return False


def _damped_step(gradient: NDArray, hessian: NDArray, reach: NDArray, room: NDArray) -> NDArray:
    """Levenberg's step, with the least damping that keeps it within `reach`, and in its `room`."""
    free = np.where(gradient > 0, room[0] < 0, room[1] > 0)
    steps, scale = np.zeros((len(DAMPINGS), len(gradient))), reach[free]
    if np.isfinite(hessian).all() and np.isfinite(gradient).all():
        values, vectors = np.linalg.eigh(hessian[np.ix_(free, free)] * scale * scale[:, None])
        along = (scale * gradient[free]) @ vectors / (np.abs(values) + DAMPINGS[:, None])
        steps[:, free] = -scale * (along @ vectors.T)
    steps = steps.clip(*room)
    downhill = ((gradient + steps @ hessian / 2) * steps).sum(-1) < 0  # clipping may spoil that
    return steps[np.argmax(downhill & (np.abs(steps) <= reach).all(-1))]
