"""From starts to a fit: the hyperparameters that minimise the loss of one structure."""

import math

import numpy as np
from torch import Tensor

from ..data.dataset import find_rows
from ..inference.likelihood import Likelihood
from .information import Informed
from .objective import Objective
from .optimisers import GLOBAL, NEWTON, Effort, curvature_of, descend, descend_by, evolve, newton
from .problem import Fit, Problem
from .table import is_tabled
from .training_data import CHEAP_ROWS

# A gain of 0.001 nats per row changes the errors by a tenth of a percent.
THOROUGH, USUAL, BRISK = Effort(60, 1e-5), Effort(45, 2e-3), Effort(20, 2e-3)
LARGE = Effort(12, 1e-2)  # on all of large data, from the fit of a stand-in
ROUGH = Effort(8, 2e-2)  # enough to tell sound data from wrong data
REFIT = Effort(2, 1e-2)  # the next refit goes on from where this one stops
MAX_CURVATURE = 150  # parameters, each of which costs one evaluation of the cheap likelihood


def screened(problem: Problem, starts: list[Fit], cheap: bool = True) -> list[Fit]:
    """`starts`, which have one structure, with their losses as they are; the lowest first."""
    objective = _objective(problem, _likelihood(problem, starts[0], cheap), starts)
    return [objective.result(i) for i in _ranked(objective)]


def trained(
    problem: Problem,
    starts: list[Fit],
    effort: Effort | None = None,
    *,
    searches: int = 1,
    cheap: bool = True,
    without: Tensor | None = None,
    to_beat: float = math.inf,
    nugget_noise: float = 0.0,
) -> Fit:
    """The best fit that `searches` from the best of `starts` reach. They have one structure.

    Args:
        effort: By default, less for more rows.
        cheap: Whether a stand-in for the likelihood of large data will do.
        without: Points to leave out, `(k, d)`, in the view's units.
        to_beat: A search gives up if it trails this loss, and gains little.
        nugget_noise: As for `Objective`.
    """
    likelihood = _likelihood(problem, starts[0], cheap)
    if without is not None:
        data = likelihood.data
        likelihood = likelihood.select((find_rows(data.points, without) < 0)[data.point])
    objective, rows = _objective(problem, likelihood, starts, nugget_noise), len(likelihood.data)
    effort = effort or (USUAL if rows <= CHEAP_ROWS / 2 else BRISK)
    moves = not starts[0].is_held and len(objective.coordinates) and effort.evaluations
    if (guide := _guide(objective, nugget_noise) if moves else None) and cheap:
        for i in (led := _chosen(guide, searches)):
            newton(guide, i, effort, math.inf)
        objective = Objective(problem, likelihood, [*starts, *map(guide.result, led)], nugget_noise)
    if problem.progress.best is None:
        problem.progress.best = objective.leader
    if not moves:
        return objective.result(_ranked(objective)[0], converged=True)
    chosen = _chosen(objective, searches)
    if isinstance(objective, Informed):
        converged = [newton(objective, i, effort, to_beat) for i in chosen]
    elif guide:
        curvatures = (_scaled_hessian(guide, objective.theta[i], rows) for i in chosen)
        pairs = zip(chosen, curvatures, strict=True)
        converged = [descend(objective, i, effort, each, to_beat) for i, each in pairs]
    elif problem.method in (NEWTON, "L-BFGS-B", GLOBAL):
        curvature = None if cheap or rows <= CHEAP_ROWS else _curvature(objective, nugget_noise)
        converged = [descend(objective, i, effort, curvature, to_beat) for i in chosen]
    else:
        converged = [descend_by(objective, i, problem.method) for i in chosen]
    return min(map(objective.result, chosen, converged, strict=True), key=lambda fit: fit.loss)


def evolved(problem: Problem, starts: list[Fit]) -> list[Fit]:
    """The best point that differential evolution finds around the best of `starts`."""
    start = screened(problem, starts)[0]
    objective = Objective(problem, _likelihood(problem, start, True), [start])
    if len(objective.coordinates):
        evolve(objective, 0, problem.rng)
    return [objective.result(0)]


def with_levels_related(problem: Problem, fit: Fit) -> Fit:
    """`fit` with the best covariances between its categories and fidelities, from several starts.

    A few rows decide those, so a search over all the parameters stops before it has moved them.
    """
    if (discrete := problem.model.discrete) is None:
        return fit
    names = map(problem.name, discrete.parameters())
    afresh = fit.starting_at({name: problem.initial.parameters[name] for name in names})
    logits = (problem.values_for(discrete, logit=logit) for logit in (-20, -8, 3))
    starts = [fit, *map(afresh.starting_at, logits)]
    objective = Objective(problem, _likelihood(problem, fit, True), starts, only=discrete)
    for member in range(len(starts)) if len(objective.coordinates) else ():
        descend(objective, member, THOROUGH, None, math.inf)
    return trained(problem, [objective.leader()])


def uses_cheap_likelihood(problem: Problem, fit: Fit) -> bool:
    """Whether `trained` uses a stand-in for `fit`'s likelihood."""
    return _likelihood(problem, fit, cheap=True) is not _likelihood(problem, fit, cheap=False)


def _likelihood(problem: Problem, fit: Fit, cheap: bool) -> Likelihood:
    return problem.view(fit.structure.trust).training(fit.structure, cheap)


def _objective(
    problem: Problem, likelihood: Likelihood, starts: list[Fit], nugget_noise: float = 0.0
) -> Objective:
    if problem.method in (NEWTON, GLOBAL):
        informed = Informed(problem, likelihood, starts, nugget_noise)
        if informed.applies():
            return informed
    return Objective(problem, likelihood, starts, nugget_noise)


def _guide(objective: Objective, nugget_noise: float) -> Informed | None:
    """That of the values and first partials alone, if only the other rows rule out Newton's steps.

    It gives L-BFGS-B a start and a curvature, without which that stalls far from the optimum.
    """
    problem, likelihood = objective.problem, objective.likelihood
    tabled = is_tabled(likelihood.data)
    if not (likelihood.is_dense and tabled.any()) or tabled.all():
        return None
    guide = _objective(problem, likelihood.select(tabled), objective.starts, nugget_noise)
    is_alike = guide.coordinates.slices == objective.coordinates.slices
    return guide if isinstance(guide, Informed) and is_alike else None


def _scaled_hessian(informed: Informed, theta: np.ndarray, rows: int) -> np.ndarray:
    """As if it had so many `rows`."""
    hessian = np.nan_to_num(informed.at(theta, 0)[1]()[1], posinf=0, neginf=0)
    return rows / len(informed.likelihood.data) * hessian


def _chosen(objective: Objective, count: int) -> list[int]:
    """The numbers of the best starts."""
    every = list(range(len(objective.starts)))
    return _ranked(objective)[:count] if len(every) > count else every


def _ranked(objective: Objective) -> list[int]:
    """The numbers of the starts, from the lowest loss to the highest."""
    return np.argsort(objective.first_losses(), kind="stable").tolist()


def _curvature(objective: Objective, nugget_noise: float) -> np.ndarray | None:
    """The Hessian, as the cheap likelihood suggests it."""
    problem, start = objective.problem, objective.starts[0]
    if not uses_cheap_likelihood(problem, start):
        return None
    cheap = _objective(problem, _likelihood(problem, start, True), [start], nugget_noise)
    if len(cheap.coordinates) != len(objective.coordinates):
        return None
    rows = len(objective.likelihood.data)
    if isinstance(cheap, Informed):
        return _scaled_hessian(cheap, cheap.theta[0], rows)
    ratio = rows / len(cheap.likelihood.data)
    return ratio * curvature_of(cheap) if len(cheap.coordinates) <= MAX_CURVATURE else None
