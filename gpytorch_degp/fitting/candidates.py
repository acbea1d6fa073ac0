"""The forms that a model may take. To add one, write a function here and list it in `FORMS`.

Each is given the best fit so far, and returns starts for structures that differ from it by a step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from ..prior.features import LEARNED_INPUT_WARP, LEARNED_OUTPUT_WARP
from ..prior.terms import TERM_CONFLICTS, TERMS, Form
from .design import levels
from .problem import Fit, Problem
from .slopes import bowl_of, leading_directions, slope_shape
from .starts import (
    LOUD,
    QUIET,
    exact,
    lengthscale_starts,
    optional_noise,
    stretched,
    with_noise,
    with_term,
)
from .training import screened
from .warping import warp_starts

# Where points share their coordinates, as on a grid, a held-out one is not new to a term in one
# input. That term can then only be relied on if it has this many levels to pass through.
ENOUGH_LEVELS = 8


def additive(problem: Problem, fit: Fit) -> list[Fit]:
    """Terms in single inputs, from as large as the full interaction to nearly all of f."""
    if not _takes(problem, fit, "additive") or problem.data.dim == 1:
        return []
    points = problem.data.points
    if levels(points) < min(ENOUGH_LEVELS, len(points) / 2):
        return []
    starts = []
    for logit, stretches in (-2.0, [1, 2]), (3.0, [1, 5]):  # a loss alone would favour the first
        guesses = [
            with_term(problem, fit, "additive", 1, log_lengthscale=log, logit=logit)
            for log in (-3.5, -2.8, -2.1, -1.4, -0.7, 0.0, 0.7)
        ]
        starts += _best_stretched(problem, guesses, stretches)
    return starts


def subspace(problem: Problem, fit: Fit) -> list[Fit]:
    """The few directions that hold most of the gradients, if there are such."""
    view = problem.view(fit.structure.trust)
    if not _takes(problem, fit, "subspace"):
        return []
    if (found := leading_directions(view.data, view.scaling.span)) is None:
        return []
    directions, rank, rest = found
    shape = slope_shape(view.data, view.scaling.span)
    values: dict[str, Any] = {"directions": directions, "shear": 0.0}
    guesses = [
        with_term(problem, fit.having(tied=False), "subspace", rank, log_rate=rate, **values)
        for rate in (-1.0, 0.0, 1.0, 2.0)
    ]
    guesses = [
        start for guess in guesses for start in lengthscale_starts(problem, guess, shape)[3::2]
    ]
    return _best_stretched(problem, guesses, [1 / rest])


def warps(problem: Problem, fit: Fit) -> list[Fit]:
    """Of the inputs, of the output, and of both: a power law needs the two at once."""
    inputs = _warped_inputs(problem, fit)
    both = [start for guess in inputs[:2] for start in _warped_output(problem, guess)]
    instead = []
    if inputs and fit.structure.form.additive:  # those terms may only have stood in for a warp
        without = [with_term(problem, guess, "additive", 0) for guess in inputs[:2]]
        instead = [start for guess in without for start in lengthscale_starts(problem, guess)]
    return screened(problem, [*inputs, *_warped_output(problem, fit), *both, *instead])


def _warped_output(problem: Problem, fit: Fit) -> list[Fit]:
    """A logarithm of the values from either end, or long tails on both sides."""
    if fit.structure.output_warp or not may_warp_output(problem, fit):
        return []
    data, warp = problem.view(fit.structure.trust).data, problem.model.output_warp
    lower, upper = data.values[data.orders == 0, None].aminmax(dim=0)
    start = fit.having(output_warp=True)
    start = start.starting_at(problem.values_for(warp, lower=lower, width=upper - lower))
    guesses = [
        start.starting_at(problem.values_for(warp, log_strength=math.log(strength), tilt=tilt))
        for strength, tilt in [*product([0.7, 2, 4.5], [1.0, -1.0]), (3, 0.0)]
    ]
    return [stretched(problem, guess, factor) for guess in guesses for factor in (1, 2)]


def _warped_inputs(problem: Problem, fit: Fit) -> list[Fit]:
    """Each input on a scale from linear to logarithmic."""
    if fit.structure.warp or fit.structure.tied or not problem.chooses_warp:
        return []
    if LEARNED_INPUT_WARP.refusal(problem.features(fit.structure.trust)):
        return []
    guesses = warp_starts(problem, fit)
    return [*guesses, *(start for g in guesses[1:] for start in lengthscale_starts(problem, g))]


def rough(problem: Problem, fit: Fit) -> list[Fit]:
    """A short scale beside the long one: near it for kinks and shocks, far below for ripples."""
    if not _takes(problem, fit, "rough"):
        return []

    def guess(ratio: float, slope: float, stretch: float) -> Fit:
        logs = {"log_ratio": math.log(ratio), "log_slope": math.log(slope)}
        return stretched(
            problem, with_term(problem, exact(problem, fit), "rough", 1, **logs), stretch
        )

    # The present lengthscales may have settled on the long scale or on the short one.
    as_long = [guess(*each) for each in product([0.3, 0.1, 0.003], [0.15, 1, 7], [1, 3])]
    as_short = [guess(1 / k, height * k, k) for k, height in product([5, 15, 50], [0.1, 0.3])]
    return screened(problem, as_long) + screened(problem, as_short)


def bowl(problem: Problem, fit: Fit) -> list[Fit]:
    """With fewer points than inputs, the kernel cannot see the curvature outside their span."""
    data = problem.view(fit.structure.trust).data
    if (
        not _takes(problem, fit, "bowl")
        or fit.structure.output_warp
        or len(data.points) >= data.dim
    ):
        return []
    if (coefficients := bowl_of(data)) is None:
        return []
    guess = with_term(problem, fit, "bowl", 1, coefficients=coefficients)
    return screened(problem, lengthscale_starts(problem, guess))


def noisier(problem: Problem, fit: Fit) -> list[Fit]:
    """Noise at every order that may have it."""
    if set(orders := optional_noise(problem, fit.structure.trust)) <= set(fit.structure.noisy):
        return []
    guesses = [with_noise(problem, fit, dict.fromkeys(orders, s)) for s in (LOUD, LOUD / 10, QUIET)]
    return _best_stretched(problem, guesses, [1, 2, 4])


def quieter(problem: Problem, fit: Fit) -> list[Fit]:
    """No noise at one of the orders that has it, at all but one, or at all."""
    noisy = set(fit.structure.noisy)
    optional = noisy & set(optional_noise(problem, fit.structure.trust))
    choices = [{order} for order in sorted(optional)]
    if len(optional) > 1:
        choices.append(optional)
    if len(optional) > 2:
        choices += [optional - {order} for order in sorted(optional)]
    return [fit.having(noisy=tuple(sorted(noisy - dropped))) for dropped in choices]


def simpler(problem: Problem, fit: Fit) -> list[Fit]:
    """Without a warp that later features have made needless."""
    structure, starts = fit.structure, []
    if structure.form != Form():
        if structure.warp and problem.chooses_warp:
            starts.append(fit.having(warp=False))
        if structure.output_warp and may_warp_output(problem, fit):
            starts.append(fit.having(output_warp=False))
    return starts


def as_built(term: str, problem: Problem, fit: Fit) -> list[Fit]:
    """For a term with no guesses of its own here: from the parameters that it was built with."""
    if not _takes(problem, fit, term):
        return []
    return _best_stretched(problem, [with_term(problem, fit, term, 1)], [1, 2, 4])


Proposer = Callable[[Problem, Fit], list[Fit]]
_OWN: dict[str, Proposer] = {each.__name__: each for each in (additive, subspace, rough, bowl)}
_OTHERS: dict[str, Proposer] = {name: partial(as_built, name) for name in TERMS if name not in _OWN}
PROPOSERS = _OWN | _OTHERS
"""For each of the `TERMS`, by name."""

PRUNING = [quieter, simpler]
FORMS = [bowl, additive, warps, subspace, *_OTHERS.values(), noisier, quieter, rough, simpler]
"""In the order in which they are tried: those that change a fit most come first."""


def may_warp_output(problem: Problem, fit: Fit) -> bool:
    refusal = LEARNED_OUTPUT_WARP.refusal(problem.features(fit.structure.trust))
    return problem.model.chooses_output_warp and not refusal and problem.is_rest_composable


def _takes(problem: Problem, fit: Fit, term: str) -> bool:
    """Whether `fit` lacks a term, and the data and the method allow it."""
    refusal = TERM_CONFLICTS[term].refusal(problem.features(fit.structure.trust))
    return not (getattr(fit.structure.form, term) or refusal)


def _best_stretched(problem: Problem, guesses: list[Fit], factors: Sequence[float]) -> list[Fit]:
    """The best of `guesses`, with their lengthscales times any of `factors`."""
    return screened(problem, [stretched(problem, fit, k) for fit in guesses for k in factors])
