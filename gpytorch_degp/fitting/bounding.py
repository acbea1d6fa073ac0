"""Lets bounds have their say in the fit, since the likelihood knows nothing of them."""

import math
from collections.abc import Iterator

from ..inference.bounds import Bounds
from ..inference.process import Process
from .problem import Fit, Problem
from .score import Candidate
from .starts import stretched
from .training import screened
from .writing import write

STRETCHES = [0.25, 0.35, 0.5, 0.7, 1.4, 2]  # still shorter ones would dodge the bounds' points
MAX_RIVALS, MAX_BOUNDS = 4, 150  # each trial factorises the bounds many times
CERTAIN = -0.1  # the log probability of bounds that have nothing to add


def within_bounds(best: Candidate, tried: list[Candidate], variance_scale: float) -> Candidate:
    """The structure, and then the lengthscales, under which a bounded f best explains the data.

    Bounds can tell noise from wiggles, and a kernel that is too smooth rings on a flat stretch.
    """
    problem = best.problem
    if not problem.model.measurements.bounds:
        return best
    model, bounds = problem.model.clone(), Bounds(problem.model.measurements.bounds, MAX_BOUNDS)

    def process(fit: Fit) -> Process:
        write(model, problem, fit, variance_scale, searched_points=0)
        return model.given_data()[1]

    def gain(fit: Fit) -> float:
        """log p(data | bounds) − log p(data), by Bayes' rule."""
        given = process(fit)
        return bounds.sites(given).log_chance - bounds.log_prior_chance(given)

    if bounds.sites(process(best.fit)).log_chance > CERTAIN:
        return best
    close = [each for each in tried if not each.trails_clearly(best)]
    rivals = sorted(close, key=lambda each: -each.advantage(best))[:MAX_RIVALS]
    chosen = max([best, *rivals], key=lambda each: each.advantage(best) + gain(each.fit))
    starts = [chosen.fit, *_stretched(problem, chosen.fit)]
    fits = screened(problem, starts, len(starts), cheap=False)
    return Candidate(problem, min(fits, key=lambda fit: fit.loss - gain(fit)))


def _stretched(problem: Problem, fit: Fit) -> Iterator[Fit]:
    """Longer lengthscales go with a larger output scale, against which the noise is measured."""
    singles = problem.name(problem.model.terms.additive.log_lengthscale)
    level = problem.name(problem.model.likelihood.log_level)
    for factor in STRETCHES:
        for power in (0, 1) if fit.structure.noisy and problem.learns_noise else (0,):
            logs = {singles: math.log(factor), level: -power * math.log(factor)}
            changes = {name: fit.parameters[name] + log for name, log in logs.items()}
            yield stretched(problem, fit, factor).starting_at(changes)
