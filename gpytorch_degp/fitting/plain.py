"""Fits of the kernel with no optional feature, from which the other stages start."""

from collections.abc import Sequence
from dataclasses import replace

from ..data.trust import Source, Trust
from .optimisers import GLOBAL
from .problem import Fit, Parameters, Problem
from .slopes import steepness_of
from .starts import (
    LOUD,
    QUIET,
    STRETCHES,
    simplest,
    stretched,
    typical,
    with_any_noise,
)
from .training import ROUGH, evolved, screened, trained, with_levels_related
from .training_data import CHEAP_ROWS

TIED = [0.1 * 1.35**k for k in range(16)]  # stretches to try


def pilot(problem: Problem, trust: Trust) -> Fit:
    """A quick fit of the plain kernel, with noise wherever that may be."""
    if trust not in problem.pilots:
        starts = _plain_starts(problem, trust)
        # Noise on the values and on the derivatives are rival explanations, with a ridge between.
        loud = [with_any_noise(problem, starts[1], *pair) for pair in [(LOUD, QUIET), (QUIET, 1)]]
        quiet = [with_any_noise(problem, start, QUIET, QUIET) for start in starts]
        problem.pilots[trust] = trained(problem, quiet + loud, ROUGH)
    return problem.pilots[trust]


def plain_fit(problem: Problem, trust: Trust, noisy: bool, hints: Sequence[Parameters]) -> Fit:
    """The plain kernel, with or without optional noise. `hints` may be better than any guess."""
    given, guesses = simplest(problem, trust), _plain_starts(problem, trust)
    starts = [given, *map(given.starting_at, hints)]
    starts += [
        stretched(problem, guesses[0], problem.rng.lognormal(-1)) for _ in range(problem.starts - 1)
    ]
    if noisy:
        first = pilot(problem, trust).having(trust=trust)
        starts = [first, *(with_any_noise(problem, start, QUIET, QUIET) for start in starts)]
    else:
        starts += guesses
    if problem.method == GLOBAL:
        starts += evolved(problem, starts)
    # Without noise, the likelihood has more optima.
    searches = problem.starts + (not noisy and len(problem.data) <= CHEAP_ROWS / 2)
    return with_levels_related(problem, trained(problem, starts, searches=searches))


def from_values(problem: Problem, trust: Trust) -> Fit:
    """The `pilot` of the values alone."""
    orders = problem.data.orders.unique().tolist()
    return pilot(problem, replace(trust, ignored=tuple(Source(o) for o in orders if o)))


def tied_to_slopes(problem: Problem, trust: Trust) -> Fit:
    """With lengthscales that are inversely as the slopes, so that only their size is learned."""
    view = problem.view(trust)
    rates = steepness_of(view.data, view.scaling.span).sqrt()
    lengths = rates.norm() / rates / 2 * view.scaling.span / view.scaling.width
    guess = typical(problem, simplest(problem, trust), lengths)
    starts = [replace(stretched(problem, guess, factor), is_held=True) for factor in TIED]
    return replace(screened(problem, starts)[0], free=1)


def _plain_starts(problem: Problem, trust: Trust) -> list[Fit]:
    guess = typical(problem, simplest(problem, trust))
    return [stretched(problem, guess, factor) for factor in STRETCHES]
