"""From starts to fits: the hyperparameters that minimise the loss of each structure."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..inference.likelihood import Likelihood
from ..prior.structure import Structure
from .objective import Objective
from .optimisers import GLOBAL, Patience, curvature_of, descend, descend_by, evolve
from .problem import Fit, Problem
from .training_data import CHEAP_ROWS

# A gain of 0.001 nats per row changes the errors by a tenth of a percent.
THOROUGH, USUAL, BRISK = Patience(8, 1e-4), Patience(5, 4e-3), Patience(3, 2e-3)
REFIT = Patience(3, 1e-2)  # the next refit goes on from where this one stops
MAX_CURVATURE = 150  # parameters, each of which costs one evaluation of the cheap likelihood


def screened(problem: Problem, starts: list[Fit], count: int = 1, cheap: bool = True) -> list[Fit]:
    """Of each structure's `starts`, the `count` with the lowest loss as they are."""
    fits: list[Fit] = []
    for objective in _objectives(problem, starts, cheap):
        members = np.arange(len(objective.starts))
        losses = objective(objective.theta, members, gradient=False)[0]
        structures = [start.structure for start in objective.starts]
        fits += [_as_start(objective, i) for i in _lowest(structures, losses, count)]
    return fits


def trained(problem: Problem, starts: list[Fit], rival: Fit | None = None) -> list[Fit]:
    """The best fit of each structure among `starts`, on a cheap likelihood if the data is large.

    A search gives up early if it trails the loss of `rival` on the same rows, and gains little.
    """
    fits = []
    for objective in _objectives(problem, starts, cheap=True):
        if problem.progress.best is None:
            problem.progress.best = objective.leader
        to_beat = rival.loss if rival and objective.likelihood is rival.trained_on else math.inf
        patience = USUAL if len(objective.view.data) <= CHEAP_ROWS else BRISK
        fits += _minimised(objective, patience, None, to_beat)
    return fits


def finished(
    problem: Problem, start: Fit, patience: Patience | None = None, nugget_noise: float = 0.0
) -> Fit:
    """`start` trained on the model's own likelihood, preconditioned by the cheap one."""
    objective = Objective(problem, _training(problem, start, False), [start], nugget_noise)
    problem.progress.best = objective.leader
    rows, curvature = len(objective.likelihood.data), None
    if rows > CHEAP_ROWS and uses_cheap_likelihood(problem, start):
        stand_in = Objective(problem, _training(problem, start, True), [start], nugget_noise)
        if len(stand_in.coordinates) == len(objective.coordinates) <= MAX_CURVATURE:
            curvature = curvature_of(stand_in) * rows / len(stand_in.likelihood.data)
    patience = patience or (THOROUGH if rows <= CHEAP_ROWS else BRISK)
    return _minimised(objective, patience, curvature)[0]


def with_levels_related(problem: Problem, fit: Fit) -> Fit:
    """`fit` with the best covariances between its categories and fidelities, from several starts.

    A few rows decide those, so a search over all the parameters stops before it has moved them.
    """
    if (discrete := problem.model.discrete) is None:
        return fit
    names = map(problem.name, discrete.parameters())
    afresh = fit.starting_at({name: problem.initial.parameters[name] for name in names})
    starts = [
        fit,
        *(afresh.starting_at(problem.values_for(discrete, logit=x)) for x in (-20, -8, 3)),
    ]
    objective = Objective(problem, _training(problem, fit, True), starts, only=discrete)
    return trained(problem, _minimised(objective, THOROUGH, None))[0]


def uses_cheap_likelihood(problem: Problem, fit: Fit) -> bool:
    """Whether `trained` uses a stand-in for `fit`'s likelihood."""
    return _training(problem, fit, cheap=True) is not _training(problem, fit, cheap=False)


def is_outdone(problem: Problem, fit: Fit, others: Iterable[Fit | None]) -> bool:
    """Whether a fit with fewer parameters does as well on the same stand-in likelihood.

    Then their held-out errors, which are dear on large data, would differ only by chance.
    """
    if fit.trained_on is None or not uses_cheap_likelihood(problem, fit):
        return False
    reach = fit.loss + USUAL.per_row * len(fit.trained_on.data)
    rivals = (other for other in others if other and other.trained_on is fit.trained_on)
    return any(other.free < fit.free and other.loss < reach for other in rivals)


def _training(problem: Problem, fit: Fit, cheap: bool) -> Likelihood:
    return problem.view(fit.structure.trust).training(fit.structure, cheap)


def _minimised(
    objective: Objective,
    patience: Patience,
    curvature: np.ndarray | None,
    to_beat: float = math.inf,
) -> list[Fit]:
    problem, members = objective.problem, np.arange(len(objective.starts))
    if not len(objective.coordinates):
        objective(objective.theta, members, gradient=False)
        converged = np.ones(len(members), bool)
    elif problem.method in ("L-BFGS-B", GLOBAL):
        converged = descend(objective, patience, curvature, to_beat)
    else:
        converged = np.array([descend_by(objective, i, problem.method) for i in members.tolist()])
    losses = [point.loss for point in objective.best]
    chosen = _lowest([start.structure for start in objective.starts], losses, 1)
    return [objective.result(i, bool(converged[i])) for i in chosen]


def evolved(problem: Problem, start: Fit) -> list[Fit]:
    """The best point that differential evolution finds around `start`, if anything is free."""
    (objective,) = _objectives(problem, [start], cheap=True)
    if not len(objective.coordinates):
        return []
    evolve(objective, 0, problem.rng)
    return [_as_start(objective, 0)]


def _as_start(objective: Objective, member: int) -> Fit:
    """A result under its start's structure, so that it can share a batch with other starts."""
    return replace(objective.result(member), structure=objective.starts[member].structure)


def _objectives(problem: Problem, starts: list[Fit], cheap: bool) -> list[Objective]:
    """One for each set of starts that can share a batch."""
    batches: dict[tuple[Structure, Likelihood], list[Fit]] = defaultdict(list)
    for start in starts:
        likelihood = _training(problem, start, cheap)
        batches[replace(start.structure, noisy=()), likelihood].append(start)
    return [Objective(problem, likelihood, batch) for (_, likelihood), batch in batches.items()]


def _lowest(structures: list[Structure], losses: Iterable[float], count: int) -> list[int]:
    """The numbers of the `count` lowest losses of each structure."""
    ranked: dict[Structure, list[int]] = {structure: [] for structure in structures}
    for i in np.argsort(list(losses), kind="stable").tolist():
        ranked[structures[i]].append(i)
    return [i for members in ranked.values() for i in members[:count]]
