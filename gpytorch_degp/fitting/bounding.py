"""Lets bounds have their say in the fit, since the likelihood knows nothing of them."""

import math
from collections.abc import Iterator

from ..inference.bounds import Bounds
from ..inference.process import Process
from .held_out import Candidate, ranked
from .problem import Fit, Problem
from .starts import stretched
from .training import screened
from .writing import Weighted, write

STRETCHES = [0.25, 0.35, 0.5, 0.7, 1.4, 2]  # still shorter ones would dodge the bounds' points
MAX_BOUNDS = 150  # each trial factorises the bounds many times
CERTAIN = -0.1  # the log probability of bounds that have nothing to add


def within_bounds(
    members: list[Candidate], tried: list[Candidate], calibrate: bool
) -> list[Candidate]:
    """If the bounds act: the one fit, and its lengthscales, under which they best suit the data.

    Bounds can tell noise from wiggles, and a kernel that is too smooth rings on a flat stretch.
    """
    best, problem = members[0], members[0].problem
    if not problem.model.measurements.bounds:
        return members
    model, bounds = problem.model.clone(), Bounds(problem.model.measurements.bounds, MAX_BOUNDS)

    def process(fit: Fit) -> Process:
        write(model, problem, [Weighted(fit, 1.0, best.variance_scale if calibrate else 1.0)], 0)
        return model.given_data()[1]

    def loss(fit: Fit) -> float:
        """Minus log p(data | bounds), by Bayes' rule."""
        given = process(fit)
        return fit.loss - bounds.sites(given).log_chance + bounds.log_prior_chance(given)

    if bounds.sites(process(best.fit)).log_chance > CERTAIN:
        return members
    fits = [each.fit for each in ranked(tried) if problem.are_comparable(each.fit, best.fit)]
    rivals = (screened(problem, [fit], cheap=False)[0] for fit in fits)
    chosen = min([best.fit, *rivals], key=loss)
    fits = screened(problem, [chosen, *_stretched(problem, chosen)], cheap=False)
    return [Candidate(problem, min(fits, key=loss))]


def _stretched(problem: Problem, fit: Fit) -> Iterator[Fit]:
    """Longer lengthscales go with a larger output scale, against which the noise is measured."""
    singles = problem.name(problem.model.terms.additive.log_lengthscale)
    level = problem.name(problem.model.likelihood.log_level)
    for factor in STRETCHES:
        for power in (0, 1) if fit.structure.noisy and problem.learns_noise else (0,):
            logs = {singles: math.log(factor), level: -power * math.log(factor)}
            changes = {name: fit.parameters[name] + log for name, log in logs.items()}
            yield stretched(problem, fit, factor).starting_at(changes)
