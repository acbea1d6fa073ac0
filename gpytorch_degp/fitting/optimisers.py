"""SciPy's optimisers, and BoTorch's batched L-BFGS-B, run on an `Objective`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from botorch.optim.batched_lbfgs_b import fmin_l_bfgs_b_batched
from numpy.typing import NDArray
from scipy.optimize import Bounds, differential_evolution, minimize

from .objective import Objective

GLOBAL = "differential_evolution"
WITH_GRADIENTS = ["L-BFGS-B", "BFGS", "CG", "SLSQP", "TNC", "trust-constr"]
METHODS = [*WITH_GRADIENTS, "COBYLA", "COBYQA", "Nelder-Mead", "Powell", GLOBAL]

MAX_ITERATIONS = 300  # a search that gains for so long is following a ridge to infinity
FAILED = 1e3  # the loss per row that stands in for infinity, which line searches cannot use
DAMPING = 0.02  # least curvature per row, so that flat directions take no wild steps
OVERSHOOT = 0.1  # nats per row; so much worse is a line search at work, and no sign of a stall
CATCHING_UP = 0.2  # the share of its gap to a rival that a start must close to go on
GLOBAL_REACH = 4.0  # around the start, in each coordinate; mostly a factor of e⁴ either way


class Patience(NamedTuple):
    """A search has converged once `evaluations` in a row have gained less than `per_row` nats.

    Exact data leaves rounding noise in the loss, so that tests of the gradient never pass.
    """

    evaluations: int
    per_row: float


def descend(
    objective: Objective, patience: Patience, curvature: NDArray | None, to_beat: float
) -> NDArray:
    """L-BFGS-B from all the starts at once. Returns whether each converged.

    Args:
        curvature: An estimate of the Hessian, to precondition with.
        to_beat: A loss that the starts must be catching up with, like each other's, to go on.
    """
    start, rows = objective.theta, max(len(objective.likelihood.data), 1)
    lower, upper = _bounds(objective)
    scale = np.eye(len(lower)) if curvature is None else _whitening(curvature / rows)
    structures = [fit.structure for fit in objective.starts]
    rivals = np.array([[one == other for other in structures] for one in structures])
    histories: list[list[float]] = [[] for _ in start]
    stalled = np.zeros(len(start), bool)

    def has_stalled(member: int, loss: float) -> bool:
        lowest, history = np.array([point.loss for point in objective.best]), histories[member]
        history.append(lowest[member])
        if loss > lowest[member] + OVERSHOOT * rows:
            history.clear()
        if len(history) <= patience.evaluations:
            return False
        gap = history[-1] - min(lowest[rivals[member]].min(), to_beat)
        needed = 1e-2 + patience.per_row * rows + CATCHING_UP * gap
        return history[-patience.evaluations - 1] - history[-1] < needed

    def fun(steps: NDArray, batch_indices: list[int]) -> tuple[NDArray, NDArray]:
        # A start that has stalled is shown a perfect minimum, which ends its search.
        losses, slopes = np.full(len(steps), -FAILED), np.zeros_like(steps)
        if (going := ~stalled[batch_indices]).any():
            members = np.array(batch_indices)[going]
            wanted = steps[going] if curvature is None else start[members] + steps[going] @ scale
            theta = wanted.clip(lower, upper)
            found, slope = objective(theta, members)
            stalled[members] = [has_stalled(*pair) for pair in zip(members, found, strict=True)]
            # Past a limit, only a slope that leads back counts.
            slope = np.where(np.isclose(wanted, theta) | ((wanted - theta) * slope > 0), slope, 0)
            losses[going] = np.where(np.isinf(found), FAILED, found / rows)
            slopes[going] = slope / rows if curvature is None else slope @ scale / rows
        return losses, slopes

    first, bounds = start, list(zip(lower, upper, strict=True))
    if curvature is not None:  # with any finite bounds, L-BFGS-B's first step is Newton's
        first, bounds = 0 * start, [(-1e3, 1e3)] * len(lower)
    options = {"maxcor": 30, "factr": 1e4, "pgtol": 1e-6, "maxiter": MAX_ITERATIONS}
    results = fmin_l_bfgs_b_batched(fun, first, bounds, pass_batch_indices=True, **options)[2]
    return np.array([result.nit < MAX_ITERATIONS for result in results])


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


def _bounds(objective: Objective) -> tuple[NDArray, NDArray]:
    return objective.coordinates.lower.cpu().numpy(), objective.coordinates.upper.cpu().numpy()


def _whitening(curvature: NDArray) -> NDArray:
    """The symmetric matrix under which `curvature` becomes a multiple of the identity."""
    values, vectors = np.linalg.eigh(curvature)
    return vectors / np.sqrt(np.abs(values) + DAMPING) @ vectors.T
