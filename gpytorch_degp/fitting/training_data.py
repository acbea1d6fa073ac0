"""The data as one `Trust` has it, in units of its own."""

import copy
import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..data.dataset import Dataset
from ..data.preparation import Preparation
from ..data.trust import Trust
from ..inference.likelihood import Likelihood
from ..models.base import DerivativeModel
from ..operators import SUMS
from ..prior.features import Feature, features_of
from ..prior.noise import ROUNDING, order_sizes, repeat_scatter
from ..prior.prior import Prior
from ..prior.scaling import Scaling, value_moments
from ..prior.structure import Structure
from .slopes import spanning_axes

CHEAP_ROWS = 700  # up to here, a fit can afford a hundred exact losses
LEAST_POINTS = 14  # in a stand-in; fewer say little
MOST_POINTS = 100  # the work per pair soon outweighs the rows'
FEW_ZEROS = 1 / 3  # of one input's slopes, or of one order's rows
BITS = 32  # far below the nugget, and far above what a change of units disturbs


class TrainingData:
    """The trusted rows, standardised, and rounded so that any units give the same bits.

    The loss of exact data has rounding noise, which a search would otherwise turn into another
    model.

    Args:
        given: All the data that the fit uses.
        folds: A label for each of its rows, shared by near repeats of a point.

    Attributes:
        y_mean, y_std, size: The model's buffers of those names, as the trusted rows give them.
        modelled: The trusted rows in the user's units, or their logarithm if that is asked for.
        rows: The number in `given` of each row, `(N,)`.
        homogeneous_equations: Whether each row is a sum of operators that is zero, `(N,)`. Those
            would reward a flat function, so the likelihood is that of the other rows given them.
        mostly_equations: Whether the other rows are too few to decide the hyperparameters, as
            initial conditions are. Then all the rows are trained on together, and trusted.
        units: One unit of each row in the user's units, `(N,)`.
    """

    def __init__(self, model: DerivativeModel, given: Likelihood, folds: Tensor, trust: Trust):
        self.model, scaling = model, model.scaling
        found = Preparation(trust, scaling.logarithmic)(given.data)
        data, _, self.rows = found.select(trust.fitted(given.data)[found.rows])
        self.modelled, self.folds = data, folds[self.rows]
        self.y_mean, self.y_std, self.size = scaling.y_mean, scaling.y_std, model.likelihood.size
        # One wild number must not set the scale of the rest, even from outside a sample.
        sampled = given.data is not model.data and all(p.requires_grad for p in model.parameters())
        if sampled or trust != model.structure.trust:
            self.size = order_sizes(data, scaling.span)
            if scaling.scales_outputs:
                self.y_mean, self.y_std = value_moments(data, scaling.span)
        self.units = self.units_of(data)
        self.likelihood = given.on(self.standardised(data), self.rows)
        self.sizes = self.size[data.orders] * data.ray_lengths(scaling.span)
        self.contradicted = _orders(repeat_scatter(data, scaling.span, self.size) > 0)
        self.homogeneous_equations = (data.orders == SUMS) & (
            data.values.abs() <= ROUNDING * self.sizes
        )
        self.informative = (
            _informative(data, self.sizes, self.likelihood.is_wide) & ~self.homogeneous_equations
        )
        self.mostly_equations = data.has_sums and int((data.orders != SUMS).sum()) <= data.dim + 2
        if self.mostly_equations:
            self.informative = self.informative | self.homogeneous_equations
        self.scaling = _without_effect(scaling)
        self.relative_size = _rounded(self.size / self.y_std)
        self._training: dict[tuple[bytes, bool], Likelihood] = {}

    @property
    def data(self) -> Dataset:
        return self.likelihood.data

    def prior(self, structure: Structure) -> Prior:
        """On the model's own modules, so that it has whatever parameters they are given."""
        return replace(self.model.prior_for(structure, self.scaling, self.relative_size), odd=())

    @cached_property
    def features(self) -> set[Feature]:
        return features_of(self.data)

    def usable(self, structure: Structure) -> Tensor:
        """The rows that the chain rule through any output warp can take, `(N,)`."""
        return self.data.composable if structure.output_warp else torch.ones_like(self.informative)

    @cached_property
    def distinct(self) -> Tensor:
        """The informative rows, with each measurement only once among near repeats of a point."""
        labels = self.data.measurements(self.folds)
        rows = torch.arange(len(labels), device=labels.device)
        first = rows.new_zeros(int(labels.max()) + 1)
        first.scatter_reduce_(0, labels, rows, "amin", include_self=False)
        first = first[labels] == rows
        # A derivative goes with its value, which an output warp needs.
        return self.informative & first & (first[self.data.value_rows] | (self.data.value_rows < 0))

    def training(self, structure: Structure, cheap: bool) -> Likelihood:
        """The likelihood that gives the hyperparameters, or else a cheap stand-in for it."""
        key = self._trained_rows(structure).cpu().numpy().tobytes(), cheap
        if key not in self._training:
            if cheap:
                found = _cheap_likelihood(self.training(structure, False), self.scaling)
            else:
                found = self.unsampled(structure)
                found = _at_some_points(found, found.most_points, self.scaling)
            self._training[key] = found
        return self._training[key]

    def unsampled(self, structure: Structure) -> Likelihood:
        """The same at every point, even past the most that its solver trains on."""
        mask = self._trained_rows(structure)
        return self.likelihood.given(mask, self.homogeneous_equations & ~mask)

    def _trained_rows(self, structure: Structure) -> Tensor:
        """Whether each row has a say in the hyperparameters, `(N,)`.

        Near repeats of exact data have only the nugget's variance, and so would reward a small
        output scale. They are left to noisy structures, whose level they reveal.
        """
        mask = self.informative
        if not (structure.noisy or (self.data.variances > 0).any()):
            mask = self.distinct
        if structure.form.subspace:
            mask = mask & self._spanning
        if self.mostly_equations:
            mask = torch.ones_like(mask)
        return mask & self.usable(structure)

    @cached_property
    def _spanning(self) -> Tensor:
        """Without the partials that follow from others, since f's other slopes are all zero."""
        axes = self.data.axes
        if (needed := spanning_axes(self.data, self.scaling.span)) is None:
            return torch.ones_like(self.informative)
        return (axes < 0) | torch.isin(axes, axes.new_tensor(needed))

    def standardised(self, data: Dataset) -> Dataset:
        """Other `data` in the same units."""
        units = self.units_of(data)
        values = (data.values - self.y_mean * data.value_part) / units
        data = replace(data, values=values, variances=data.variances / units**2)
        if not (scaling := self.model.scaling).scales_inputs:
            return data
        rays = data.rays / scaling.span
        weights = normalize(data.weights_in(scaling.span), eps=1e-300) if data.has_sums else None
        return replace(
            data,
            weights=None if weights is None else _rounded(weights),
            points=_rounded(scaling.unit_points(data.points)),
            rays=_rounded(rays / rays.norm(dim=-1, keepdim=True)),
            values=_rounded(data.values, -4),
            variances=_rounded(data.variances),
        )

    def units_of(self, data: Dataset) -> Tensor:
        """`units` for other `data`."""
        scaling = self.model.scaling
        return self.y_std * (
            data.ray_lengths(scaling.span)
            if scaling.scales_inputs
            else torch.ones_like(data.values)
        )


def has_few_points(data: Dataset) -> bool:
    """Whether a parameter for each input is enough to fit every value."""
    return len(data.points) <= data.dim


def _cheap_likelihood(likelihood: Likelihood, scaling: Scaling) -> Likelihood:
    """Its own stand-in, or else the exact one of some of the points."""
    data = likelihood.data
    count = min(max(CHEAP_ROWS * len(data.points) // max(len(data), 1), LEAST_POINTS), MOST_POINTS)
    if has_few_points(data) and len(data) > CHEAP_ROWS / 2:
        count = min(count, math.ceil(0.8 * len(data.points)))  # leaves some for `unseen_points`
    if (own := likelihood.cheaper(CHEAP_ROWS)) is not None:
        return own
    return _at_some_points(likelihood.joint, count, scaling)


def _at_some_points(likelihood: Likelihood, count: int | None, scaling: Scaling) -> Likelihood:
    """Half are random and half are close together, or else fine detail would pass for noise."""
    data = likelihood.data
    if count is None or count >= len(data.points):
        return likelihood
    chosen = data.point[data.sample(len(data), count // 2)].unique()
    places = scaling.unit_points(data.points)
    distances = (places - places[chosen[len(chosen) // 2]]).norm(dim=-1).index_fill(0, chosen, 0)
    near = distances.argsort(stable=True)[:count]
    return likelihood.select(torch.isin(data.point, near))


def _informative(data: Dataset, sizes: Tensor, wide: bool) -> Tensor:
    """Whether each row says anything about the scale of f, `(N,)`.

    Derivatives that are zero and values that are all equal do not. A flat function matches them
    perfectly, so their likelihood grows without bound as the kernel collapses.
    """
    is_value, stated = data.orders == 0, data.variances > 0
    varying = data.values.abs() > ROUNDING * sizes
    # A few zeros among others, as a failed run leaves, cannot make it collapse.
    sources = data.orders.where(data.axes < 0, SUMS + 1 + data.axes)
    shares = sizes.new_zeros(SUMS + 1 + data.dim)
    shares.scatter_reduce_(0, sources, (~varying).to(sizes), "mean", include_self=False)
    varying |= shares[sources] < FEW_ZEROS
    offsets = data.values[is_value] - data.values[is_value][:1]
    varying[is_value] = (offsets.abs() > ROUNDING * sizes[is_value]).any()
    if wide and varying.any():  # the span solver needs every row
        return torch.ones_like(varying)
    return varying | stated


def _without_effect(scaling: Scaling) -> Scaling:
    """The scaling of data that has been through `scaling`."""
    done = copy.copy(scaling)
    done._buffers = dict(scaling._buffers)
    done.y_mean, done.y_std = torch.zeros_like(scaling.y_std), torch.ones_like(scaling.y_std)
    if scaling.scales_inputs:
        done.lower, done.span = torch.zeros_like(scaling.span), torch.ones_like(scaling.span)
    done.scales_inputs = done.logarithmic = False
    return done


def _rounded(x: Tensor, least_exponent: int = -200) -> Tensor:
    step = torch.ldexp(torch.ones_like(x), x.frexp().exponent.clamp_min(least_exponent) - BITS)
    return (x / step).round() * step


def _orders(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero()[:, 0].tolist())
