"""A fit's held-out errors in the user's units, where those of different fits can be compared."""

import math

import torch
from torch import Tensor

from ..calculus import elementwise_derivatives
from ..dataset import Dataset
from ..models.inference import Inference
from ..models.noise import ROUNDING
from ..models.prior import Prior
from ..rows import Rows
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
        found = problem.using(fit, lambda prior: _unwarped(prior, view.inference, *found))
    found = found * view.units
    result = found.new_full((2, len(data)), torch.nan)
    result[:, view.rows[view.distinct]] = found.hypot(ROUNDING * view.sizes)[:, view.distinct]
    unexplained = data.values.index_copy(0, view.rows, found[0])
    result = result.maximum((data.orders == 0) * _hidden_wave(problem, unexplained))
    return result.where(structure.trust.factors(data) == 1, torch.nan)


def _unwarped(prior: Prior, inference: Inference, errors: Tensor, spreads: Tensor) -> Tensor:
    """Latent errors and standard deviations, taken back through the output warp."""
    data: Dataset = inference.data
    given, given_slope = prior.latent(data)
    latent = given - errors
    value, slope = elementwise_derivatives(prior.restored, latent[data.value_rows], 1)
    derivative = slope * latent + data.values - given / given_slope
    predicted = value.where(data.orders == 0, derivative)
    found = torch.stack([data.values - predicted, slope * spreads])
    return found.hypot(_overshoot(prior, inference) * prior.noise.size[data.orders])


def _overshoot(prior: Prior, inference: Inference) -> Tensor:
    """How far the warp's bend stretches the intervals between the points, on average.

    An exponential turns a modest latent error into a spike, where there may be no point to show it.
    """
    predictor, rows = inference.predictor(prior), Rows(inference.probes)
    centre = predictor.in_pieces(predictor.mean, rows)
    reach = predictor.in_pieces(predictor.variance, rows).sqrt()
    slope = elementwise_derivatives(prior.restored, centre, 1)[1]
    bent = (prior.restored(centre + 2 * reach) - prior.restored(centre - 2 * reach)) / 4
    return (bent - slope * reach).square().mean().sqrt() / prior.noise.size[0]


def _hidden_wave(problem: Problem, unexplained: Tensor) -> Tensor:
    """On a grid, the height of a wave between the nodes that has the `unexplained` derivatives.

    Held-out values all lie on the nodes, and so cannot show that there is no such wave.
    """
    orders = problem.data.orders
    heights = unexplained / problem.lengths * (problem.grid_step / math.pi) ** problem.data.degrees
    return heights[orders > 0].square().nanmean().nan_to_num().sqrt()
