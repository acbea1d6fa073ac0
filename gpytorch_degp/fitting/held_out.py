"""How a fit does on points that it has not seen, which gives its weight and its calibration."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from ..data.dataset import Dataset
from ..data.trust import Trust
from ..inference.likelihood import Likelihood
from ..inference.units import in_user_units
from ..operators.rows import piece_size
from ..prior.noise import ROUNDING
from ..prior.prior import Prior
from ..prior.structure import Structure
from ..solvers.solver import HeldOut
from ..validation import Z_95
from .problem import Fit, Problem
from .training_data import TrainingData

POWER = 3  # a member's weight is its held-out error to minus this
ROWS_PER_POWER = 12  # the errors of few rows are mostly chance, so then the power is lower
# Slopes' errors are usually over this times the values'. Less is no merit, as a step would give it.
LEAST_RATIO = math.pi
LEAST_WEIGHT = 0.1  # of the heaviest's; a lighter member is not worth its time in each prediction
FAINTEST = ROUNDING**2  # the same for the runner-up, whose disagreement then adds only rounding
BY_CHANCE = 3.5  # standard errors; real noise hardly ever seems so smooth
SAMPLE_ROWS = 1400  # enough to rank the members


@dataclass(eq=False)
class Candidate:
    """A fit, with each point held out in turn, together with that point's near repeats.

    Attributes:
        sampled: Whether a sample of large data will do.
        least_scale: The `variance_scale` that a test on unseen points has shown it to need.
    """

    problem: Problem
    fit: Fit
    sampled: bool = False
    least_scale: float = 0.0

    @property
    def structure(self) -> Structure:
        return self.fit.structure

    @property
    def view(self) -> TrainingData:
        return self.problem.view(self.structure.trust)

    @property
    def sample(self) -> Likelihood:
        """That whose points are held out."""
        return self._sampled[0]

    @cached_property
    def _sampled(self) -> tuple[Likelihood, Tensor]:
        """With the numbers of its rows in the view."""
        view, cheap = self.view, self.view.training(self.structure, cheap=True)
        likelihood, mask = view.likelihood, view.usable(self.structure)
        if self.sampled and (cheap.is_dense or likelihood.is_dense):
            rows = max(SAMPLE_ROWS, 2 * len(cheap.data))
            likelihood, mask = likelihood.joint, view.data.sample(rows, among=mask)
        return likelihood.select(mask), view.data.selection(mask)

    @cached_property
    def _held_out(self) -> HeldOut:
        """For the rows of the `sample`, in the kernel's units."""
        likelihood, rows = self._sampled
        return self.problem.using(self.fit, lambda p: likelihood.held_out(p, self.view.folds[rows]))

    @cached_property
    def misses(self) -> Tensor:
        """Each given row's error, in the user's units and in standard deviations, `(2, N)`.

        Derivatives are along rays as long as the data's range. Results that are set aside, or that
        its output warp cannot take, are predicted from all the rest.
        """
        problem, view, trust = self.problem, self.view, self.structure.trust
        result = problem.data.values.new_full((2, len(problem.data)), torch.nan)
        likelihood, rows = self._sampled
        held_out = self._held_out
        found = problem.using(self.fit, lambda p: _misses(p, likelihood.data, held_out))
        result[:, view.rows[rows]] = found
        result[0, view.rows] *= view.units
        if trust.outliers or trust.odd or trust.ignored or self._unusable.any():
            whole = problem.view(Trust(rescaled=trust.rescaled))
            rows = (~trust.fitted(problem.data) | self._unusable)[whole.rows].nonzero()[:, 0]
            rows = _affordable(rows, problem.data.dim)
            data = view.standardised(whole.modelled)
            found = problem.using(self.fit, lambda p: _predicted(p, likelihood, data, rows))
            found[0] *= view.units_of(whole.modelled)
            result[:, whole.rows[rows]] = found[:, rows]
        result[0] /= problem.lengths
        return result

    @property
    def misfits(self) -> Tensor:
        """By how much rᵀK⁻¹r falls without each point, `(P,)`."""
        data, rows = self.problem.data, self.view.rows[self._sampled[1]]
        parts = self._held_out.misfits.nan_to_num()
        return parts.new_zeros(len(data.points)).index_add(0, data.point[rows], parts)

    @cached_property
    def mean_errors(self) -> list[float]:
        """That of any values and that of any derivatives, at its own rows."""
        kinds = self._by_point(self._own_rows, ROUNDING * self.view.size)
        return [float(sizes @ shares) for sizes, shares in kinds]

    @property
    def error(self) -> float:
        """The geometric mean of the `mean_errors`."""
        if not ((means := self.mean_errors) and math.isfinite(self.fit.loss)):
            return math.inf
        return math.sqrt(means[0] * max(means[-1], LEAST_RATIO * means[0]))

    def typical_error(self, rows: Tensor, least: Tensor) -> float:
        """The same with geometric means over the points too, in which a few have little say.

        Args:
            least: For each order, the error below which all are as good.
        """
        logs = [float(sizes.log() @ shares) for sizes, shares in self._by_point(rows, least)]
        return math.exp(fmean(logs)) if logs else math.inf

    def _by_point(self, rows: Tensor, least: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For the values and for the derivatives: each point's error, and its share of a mean."""
        data = self.problem.data
        errors = (self._strain * self.misses[0]).hypot(least[data.orders])
        for kind in data.orders == 0, data.orders > 0:
            if (used := rows & kind & errors.isfinite()).any():
                points, index = data.point[used].unique(return_inverse=True)
                squares = errors.new_zeros(len(points)).index_add(0, index, errors[used] ** 2)
                shares = self.problem.importance[points]
                yield squares.sqrt(), shares / shares.sum()

    @cached_property
    def _unusable(self) -> Tensor:
        """The given rows that its output warp cannot take, which only update the fitted model."""
        return self._among_given(~self.view.usable(self.structure))

    @cached_property
    def _strain(self) -> float:
        """By how much that update raises the errors, if those rows surprise it more than others."""
        if not self._unusable.any():
            return 1.0
        squares = self.misses[1].square()
        usual = squares[self._own_rows & ~self._unusable].nanmean().clamp_min(1)
        return float((squares[self._unusable].nanmean() / usual).nan_to_num(1).clamp_min(1).sqrt())

    def spread(self, order: int) -> float:
        """The root mean square error at an order, over that order's size; 0 without any rows."""
        errors = self.misses[0, self._own_rows & (self.problem.data.orders == order)]
        return float(errors.square().nanmean().nan_to_num().sqrt() / self.view.size[order])

    @property
    def optimism(self) -> float:
        """1 + (p/N)²: how much p hyperparameters that have seen all N rows flatter the errors."""
        return 1 + (self.fit.free / max(int(self._own_rows.sum()), 1)) ** 2

    @cached_property
    def variance_scale(self) -> float:
        """max(1, z̄²) × (optimism × t/1.96)², with Student's t for n/2 degrees at n points.

        z̄² is the mean squared standardised error of the values or of the derivatives, whichever is
        larger. It is at least 1 + `_detail`. The result is at least the `least_scale`.
        """
        data, squares, rows = self.problem.data, self.misses[1].square(), self._own_rows
        kinds = [rows & (data.orders == 0), rows & (data.orders > 0)]
        kinds += [kind & self.problem.wanted for kind in kinds]
        means = [float(squares[kind].nanmean().nan_to_num(1, 1)) for kind in kinds]
        freedom = max(len(self.problem.folds[self.problem.wanted].unique()) / 2, 1)
        # Beside noisy or missing slopes, the hyperparameters may spend themselves on the values.
        optimism = max(self.optimism, (1 - self.fit.leverage**2) ** -2)
        doubt = float(optimism * stdtrit(freedom, 0.975) / Z_95) ** 2
        return max(max(1.0, *means, 1 + self._detail) * doubt, self.least_scale)

    @property
    def _detail(self) -> float:
        """The part of the values' squared errors that can be no noise, over f's own variance.

        In many inputs, a small smooth part of f looks like noise. But it moves a point's value in
        proportion to (x − x̄)·(what it adds to the gradient there), which noise does not.
        """
        if 0 not in self.structure.noisy:
            return 0.0
        data, (errors, variances, misfits) = self.sample.data, self._held_out
        noise = self.problem.using(self.fit, lambda prior: prior.system(data).noise)
        residuals = (noise * misfits / errors).nan_to_num()  # the data less the posterior mean
        slopes, values = data.axes >= 0, variances.isfinite() & (data.orders == 0)
        arms = (data.points - data.points.mean(0))[data.point[slopes], data.axes[slopes]]
        rises = errors.new_zeros(len(data.points))
        rises = rises.index_add(0, data.point[slopes], arms * residuals[slopes])[data.point]
        z, u = ((each / variances.sqrt())[values] for each in (errors, rises))
        explained = (z @ u).clamp_min(0) ** 2 / (u @ u)
        by_chance = BY_CHANCE**2 * (z @ z - explained) / len(z)
        share = (1 - noise / variances)[values].sum()
        return float(((explained - by_chance) / share).nan_to_num(0, 0, 0))

    @cached_property
    def _own_rows(self) -> Tensor:
        return self._among_given(self.view.distinct)

    def _among_given(self, mask: Tensor) -> Tensor:
        """From a mask of the view's rows to one of the given rows."""
        rows = torch.zeros_like(self.problem.data.point, dtype=torch.bool)
        return rows.index_fill(0, self.view.rows[mask], True)


def scores(candidates: list[Candidate]) -> list[float]:
    """The log of each one's weight over that of the heaviest."""
    errors = [each.error * each.optimism for each in candidates]
    power = min(POWER, int(candidates[0].view.distinct.sum()) / ROWS_PER_POWER)
    return [0.0 if e == min(errors) else -power * math.log(e / min(errors)) for e in errors]


def ranked(candidates: list[Candidate], fewest: int = 1) -> list[Candidate]:
    """Those that are worth averaging, or the `fewest` best; the heaviest first."""
    pairs = sorted(zip(scores(candidates), candidates, strict=True), key=lambda pair: -pair[0])
    least = [math.log(FAINTEST if i < fewest else LEAST_WEIGHT) for i in range(len(pairs))]
    return [each for (score, each), limit in zip(pairs, least, strict=True) if score >= limit]


def weights(candidates: list[Candidate]) -> list[float]:
    """They sum to 1."""
    found = [math.exp(score) for score in scores(candidates)]
    return [each / sum(found) for each in found]


def _misses(prior: Prior, data: Dataset, held_out: HeldOut) -> Tensor:
    """`misses` for the rows of `data`, in their units."""
    errors, variances, _ = held_out
    standard = errors / variances.sqrt()
    if prior.output_warp is not None:
        given, given_slope = prior.output.forward(data)
        value, slope = prior.output.linearised((given - errors)[data.value_rows])
        derivative = slope * (given - errors) + data.values - given / given_slope
        errors = data.values - value.where(data.orders == 0, derivative)
    return torch.stack([errors, standard])


def _affordable(rows: Tensor, dim: int) -> Tensor:
    """All of `rows`, or a repeatable sample if their rays would hold too many numbers."""
    if len(rows) <= (most := piece_size(dim, rows.device)):
        return rows
    chosen = np.random.default_rng(0).choice(len(rows), most, replace=False)
    return rows[torch.from_numpy(np.sort(chosen))]


def _predicted(prior: Prior, likelihood: Likelihood, data: Dataset, index: Tensor) -> Tensor:
    """The same for the rows `index` of other `data`, `(2, N)`, with NaN at its other rows."""
    process = in_user_units(likelihood.for_many_variances.posterior(prior))
    result = data.values.new_full((2, len(data)), torch.nan)
    for cells in data.cells(index):  # a point's rows share most of the work
        rows, real, own = data.rows(cells), cells.flatten() >= 0, cells[cells >= 0]
        mean, variance = process.in_pieces(process.stacked_moments, rows)[:, real]
        noise = process.noise(rows, stated_too=False)[real] + data.variances[own].nan_to_num()
        errors = data.values[own] - mean
        result[:, own] = torch.stack([errors, errors / (variance + noise).sqrt()])
    return result
