"""Where the search for each term's parameters starts."""

import math

from .problem import Fit, Problem
from .slopes import bowl_of, leading_directions, main_directions
from .starts import (
    stretched,
    with_term,
)

SHORTER = [-1.0, -2.0, -3.0]  # log lengthscales to try for the terms in single inputs


def with_guess(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    """`fit` with a term; or `None`, if the data has no use for it.

    A term with no guess here starts from the parameters that it has.
    """
    if name in FROM_DATA:
        return FROM_DATA[name](problem, fit, size)
    fixed: dict[str, dict[str, float]] = {
        "tail": {"log_alpha": 1.5},
        "product": {"logit": -3, "log_lengthscale": SHORTER[0]},
        "additive": {"logit": -math.log(problem.data.dim)},  # together, as large as the rest
        "rough": {"log_ratio": -1.5, "log_slope": -1},
    }
    return with_term(problem, fit, name, size, **fixed.get(name, {}))


def _metric(problem: Problem, fit: Fit, size: int) -> Fit | None:
    """From the gradients. With none, there are too few rows to learn its many entries."""
    view = problem.view(fit.structure.trust)
    directions = main_directions(view.data, view.scaling.span) / 2
    directions[size:] = 0
    if problem.data.dim == 1 or not directions.any():
        return fit
    return with_term(problem, fit, "metric", size, entries=directions.flatten())


def _subspace(problem: Problem, fit: Fit, size: int) -> Fit | None:
    """The few directions that hold most of the gradients, if there are such."""
    view = problem.view(fit.structure.trust)
    if (found := leading_directions(view.data, view.scaling.span)) is None:
        return None
    directions, rank, rest = found
    fit = with_term(problem, fit, "subspace", rank, directions=directions, log_rate=0.5, shear=0)
    return stretched(problem, fit, 1 / rest)


def _bowl(problem: Problem, fit: Fit, size: int) -> Fit | None:
    """With fewer points than inputs, the kernel cannot see the curvature outside their span."""
    data = problem.view(fit.structure.trust).data
    if fit.structure.output_warp or len(data.points) >= data.dim:
        return None
    found = bowl_of(data)
    return None if found is None else with_term(problem, fit, "bowl", size, coefficients=found)


FROM_DATA = {"metric": _metric, "subspace": _subspace, "bowl": _bowl}
