"""Noise on the rows: as stated, or else one learned level for each order and for sums."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.likelihoods import _GaussianLikelihoodBase
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..data.dataset import Dataset
from ..kernels.covariance import Covariance
from ..operators import SUMS
from ..operators.rows import Rows, Slot
from ..operators.sums import Sums
from ..solvers.solver import System
from .scaling import Float64, Scaling, value_moments

EVEN_SHARE = 0.3  # of the slopes' noise is the same in each input; the rest follows their size
DRIFT_SPREAD = 1.5  # of each coefficient's prior
ROUNDING = 1e-6  # relative; numbers that differ by less are the same result


class Noise(Float64, _GaussianLikelihoodBase):
    """Standard deviations `exp(log_level) × size` where `active`, and zero elsewhere.

    `size` is each order's root mean square (the spread, for values), in the user's output units
    along rays as long as the data's range.

    Attributes:
        steepness: Each input's mean squared slope over that of all inputs, as `fit` found it.
        offered_at: For each order whose noise is on offer to a user's own training loop, the
            `log_level` that it had then, or else infinity. Once that has moved, the noise is on.
        drift: a and b of the `profile`, by which noise that varies is multiplied.
        follows_kernel: Whether each input's share of the slopes' noise is its share of their prior
            variance, and not an equal one. Data that is too wide for a dense matrix needs that.
    """

    active: Tensor
    size: Tensor
    steepness: Tensor
    offered_at: Tensor

    def __init__(self, data: Dataset, span: Tensor, learned: bool, wide: bool) -> None:
        super().__init__(noise_covar=None)
        self.learned, self.follows_kernel = learned, wide
        self.register_buffer("size", order_sizes(data, span))
        self.register_buffer("steepness", torch.ones_like(span))
        self.register_buffer("active", torch.zeros_like(self.size, dtype=torch.bool))
        self.register_buffer("offered_at", torch.full_like(self.size, math.inf))
        self.log_level = torch.nn.Parameter(torch.full_like(self.size, math.log(0.1)))
        self.drift = torch.nn.Parameter(span.new_zeros(2 * len(span)))
        self.admit(repeat_scatter(data, span, self.size))

    def profile(self, unit_points: Tensor) -> Tensor:
        """exp Σᵢ (aᵢuᵢ + bᵢ(uᵢ² − 1/3)), `(..., n)`, where u runs from −1 to 1 over the data."""
        u = (2 * unit_points - 1).clamp(-1, 1)
        return (torch.cat([u, u.square() - 1 / 3], -1) @ self.drift[..., None])[..., 0].exp()

    @property
    def levels(self) -> Tensor:
        """Each order's standard deviation as a share of its size, `(..., SUMS + 1)`."""
        return self.log_level.exp() * self.switches()

    def switches(self, in_training: bool = False) -> Tensor:
        """Whether each order has noise, `(..., SUMS + 1)`."""
        offered = self.offered_at < math.inf
        return self.active | (
            offered if in_training else offered & (self.log_level != self.offered_at)
        )

    @torch.no_grad()
    def offer(self, data: Dataset) -> None:
        """Let training give noise to the rows with no stated variance."""
        if self.learned and self.log_level.requires_grad and not self.offered_at.isfinite().any():
            orders = data.orders[data.variances.isnan()].unique()
            self.offered_at[orders] = self.log_level[orders]

    def switch(self, active: Tensor) -> None:
        """Decide which orders have noise."""
        self.active.copy_(active)
        self.offered_at.fill_(math.inf)

    @property
    def noise(self) -> Tensor:
        """The variance of the noise on values, `(1,)`, in the user's units."""
        return (self.levels * self.size)[:1].square()

    @torch.no_grad()
    def admit(self, scatter: Tensor) -> bool:
        """Switch noise on for each order with a `repeat_scatter`. Says if any was off."""
        new = (scatter > 0) & ~self.switches()
        if new.any() and not self.learned:
            raise ValueError(
                f'noise="exact", but data of order {int(new.nonzero()[0])} has different results '
                'at one point; expected equal results, stated variances or noise="auto".'
            )
        self.active |= new
        self.log_level[new] = scatter[new].log()
        return bool(new.any())

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        return DiagLinearOperator(kwargs.get("noise", self.noise).expand(base_shape))


@dataclass(frozen=True, eq=False)
class RowNoise:
    """A model's `Noise`, and any stated variances, as variances of standardised rows."""

    module: Noise
    span: Tensor  # (d,): the data's range
    size: Tensor  # (SUMS + 1,): as the module's, in the units of the data
    y_variance: Tensor  # in the same units
    varying: Scaling | None = None  # that of the inputs, if the noise varies with them
    inflation: Tensor | float = 1.0  # the calibration of the learned noise
    stated_inflation: Tensor | float = 1.0
    in_training: bool = False  # as for `Noise.switches`

    def of_data(self, data: Dataset, covariance: Covariance) -> Tensor:
        """`(..., N)`."""
        lengths = data.ray_lengths(self._unit(data, covariance))
        learned = self._learned[..., data.orders] * lengths**2
        if self.varying is not None:
            learned = learned * self._profile(data.points)[..., data.point]
        stated = self.stated_inflation * data.variances.nan_to_num() / self.y_variance
        return torch.where(data.variances.isnan(), learned, stated)

    def of_new(self, rows: Rows, system: System, stated_too: bool) -> Tensor:
        """For new measurements, `(..., size)`: the learned level, or the mean over like data."""
        data, by_order = system.data, self._learned
        unit = self._unit(data, system.covariance)
        by_axis = by_order[1] / unit**2
        if stated_too:
            noise = torch.where(data.variances.isnan(), 1, 1 / self.stated_inflation) * system.noise
            if self.varying is not None:
                noise = noise / self._profile(data.points)[data.point]
            by_order, partial = (
                mean_by_order(noise / data.ray_lengths(unit) ** 2, data),
                data.axes >= 0,
            )
            by_axis = (by_order[1] / unit**2).scatter_reduce(
                0, data.axes[partial], noise[partial], "mean", include_self=False
            )
        plain = rows.first_terms if isinstance(rows, Sums) else rows
        squares, order = _squared_lengths(plain, unit)
        result = by_order[order] * squares
        if plain.slots:
            result = torch.where(order == 1, plain.slots[0].ray.square() @ by_axis, result)
        if isinstance(rows, Sums):
            squares = _squared_lengths(rows.terms, unit)[0].unflatten(-1, (rows.width, -1))
            own = by_order[SUMS] * (squares * rows.weights**2).sum(-1)
            result = own.where(rows.summed, result)
        return rows.flatten(
            result if self.varying is None else result * self._profile(rows.X)[..., None]
        )

    def penalty(self) -> Tensor | float:
        """Minus the log prior of the `drift`."""
        return (
            0.0 if self.varying is None else (self.module.drift / DRIFT_SPREAD).square().sum(-1) / 2
        )

    def is_isotropic(self, data: Dataset, warped: bool) -> bool:
        """Whether a point's slopes all have the same ratio of noise to signal.

        Only systems with fewer points than inputs gain from that, so for others it is not checked.
        """
        if len(data.points) >= data.dim and not self.module.follows_kernel:
            return False
        stated = data.variances[data.orders > 0]
        if not self.module.switches(self.in_training)[..., 1].any():
            return not (stated > 0).any()
        return self.module.follows_kernel and not warped and bool(stated.isnan().all())

    @property
    def of_values(self) -> Tensor:
        """The learned variance, before any calibration."""
        return (self._levels[..., 0] * self.size[0]).square() / self.y_variance

    @property
    def _learned(self) -> Tensor:
        return self.inflation * (self._levels * self.size).square() / self.y_variance

    @property
    def _levels(self) -> Tensor:
        return self.module.log_level.exp() * self.module.switches(self.in_training)

    def _profile(self, X: Tensor) -> Tensor:
        assert self.varying is not None
        return self.module.profile(self.varying.unit_points(X)).square()

    def _unit(self, data: Dataset, covariance: Covariance) -> Tensor:
        """The steps in each input, `(d,)`, along which slopes are equally noisy."""
        span = self.span
        if self.module.follows_kernel and data.max_order:
            form = covariance.radial_form(Rows(data.points[:1], (Slot(span[None, None]),)))
            if form is not None and form.per_input:
                rates = form.rows.slots[0].ray.flatten()
                return span * rates.square().mean().sqrt() / rates
        return span * torch.lerp(self.module.steepness, span.new_ones(()), EVEN_SHARE).rsqrt()


def _squared_lengths(rows: Rows, unit: Tensor) -> tuple[Tensor, Tensor]:
    """Each operator's product of squared ray lengths in `unit`, and its order; `(..., n, k)`."""
    squares = torch.ones_like(rows.value_part())
    order = torch.zeros_like(squares)
    for ray, idle in rows.slots:
        idle = torch.zeros_like(order) if idle is None else idle
        squares, order = squares * ((ray / unit).square().sum(-1) + idle), order + 1 - idle
    return squares, order.long()


def order_sizes(data: Dataset, span: Tensor) -> Tensor:
    """Each order's root mean square, or the spread for values, `(SUMS + 1,)`."""
    size = mean_by_order((data.values / data.ray_lengths(span)).square(), data).sqrt()
    size[0] = spread = value_moments(data, span)[1]
    return torch.where(size > ROUNDING * spread, size, spread)


def repeat_scatter(data: Dataset, span: Tensor, size: Tensor) -> Tensor:
    """How much repeats of one measurement differ, as a share of each order's `size`; or zero."""
    unstated = data.variances.isnan()
    repeat = data.measurements(data.point)[unstated]
    values, orders = (data.values / data.ray_lengths(span))[unstated], data.orders[unstated]
    means = data.values.scatter_reduce(0, repeat, values, "mean", include_self=False)
    offsets = (values - means[repeat]) / size[orders]
    differing = offsets.abs() > ROUNDING / 2
    squares = 2 * offsets[differing].square()  # each of a pair lies halfway to the other
    empty = torch.zeros_like(size)
    return empty.scatter_reduce(0, orders[differing], squares, "mean", include_self=False).sqrt()


def mean_by_order(entries: Tensor, data: Dataset) -> Tensor:
    """The mean of `entries`, `(N,)`, over the rows of each order; zero where there are none."""
    empty = entries.new_zeros(SUMS + 1)
    return empty.scatter_reduce(0, data.orders, entries, "mean", include_self=False)
