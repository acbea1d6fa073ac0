"""A fit's held-out errors in the user's units, where those of different fits can be compared."""

import math

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..inference.likelihood import Likelihood
from ..operators.rows import Rows
from ..prior.noise import ROUNDING
from ..prior.prior import Prior
from ..solvers.solver import HeldOut
from .problem import Fit, Problem


def comparable_errors(problem: Problem, fit: Fit, held_out: HeldOut) -> Tensor:
    """The size of each given row's error, and its standard deviation, `(2, N)`.

    They are NaN for rows that are distrusted or that say nothing new. Neither is smaller than an
    error that holding out cannot show.
    """
    structure, data = fit.structure, problem.data
    view = problem.view(structure.trust)
    found = torch.stack([held_out.errors, held_out.variances.sqrt()])
    if structure.output_warp:
        found = problem.using(fit, lambda prior: _unwarped(prior, view.likelihood, *found))
    found = found * view.units
    result = found.new_full((2, len(data)), torch.nan)
    result[:, view.rows[view.distinct]] = found.hypot(ROUNDING * view.sizes)[:, view.distinct]
    unexplained = data.values.index_copy(0, view.rows, found[0])
    result = result.maximum((data.orders == 0) * _hidden_wave(problem, unexplained))
    return result.where(structure.trust.factors(data) == 1, torch.nan)


def _unwarped(prior: Prior, likelihood: Likelihood, errors: Tensor, spreads: Tensor) -> Tensor:
    """Latent errors and standard deviations, taken back through the output warp."""
    data: Dataset = likelihood.data
    given, given_slope = prior.output.forward(data)
    latent = given - errors
    value, slope = prior.output.linearised(latent[data.value_rows])
    derivative = slope * latent + data.values - given / given_slope
    predicted = value.where(data.orders == 0, derivative)
    found = torch.stack([data.values - predicted, slope * spreads])
    return found.hypot(_overshoot(prior, likelihood) * prior.noise.size[data.orders])


def _overshoot(prior: Prior, likelihood: Likelihood) -> Tensor:
    """How far the warp's bend stretches the intervals between the points, on average.

    An exponential turns a modest latent error into a spike, where there may be no point to show it.
    """
    process, rows = likelihood.posterior(prior), Rows(likelihood.probes)
    centre = process.in_pieces(process.mean, rows)
    reach = process.in_pieces(process.variance, rows).sqrt()
    slope = prior.output.linearised(centre)[1]
    bent = (prior.output.inverse(centre + 2 * reach) - prior.output.inverse(centre - 2 * reach)) / 4
    return (bent - slope * reach).square().mean().sqrt() / prior.noise.size[0]


def _hidden_wave(problem: Problem, unexplained: Tensor) -> Tensor:
    """On a grid, the height of a wave between the nodes that has the `unexplained` derivatives.

    Held-out values all lie on the nodes, and so cannot show that there is no such wave.
    """
    orders = problem.data.orders
    heights = unexplained / problem.lengths * (problem.grid_step / math.pi) ** problem.data.degrees
    return heights[orders > 0].square().nanmean().nan_to_num().sqrt()
