"""Noise on the rows that state no variance: one level for each order of derivative."""

import math
from typing import Any

import torch
from gpytorch.likelihoods import _GaussianLikelihoodBase
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..dataset import Dataset
from ..operators import MAX_ORDER
from .scaling import Float64, value_moments

ROUNDING = 1e-6  # relative; repeats that differ by less are the same result


class Noise(Float64, _GaussianLikelihoodBase):
    """Standard deviations `exp(log_level) × size` where `active`, and zero elsewhere.

    `size` is each order's root mean square (the spread, for values), in the user's output units
    along rays as long as the data's range.
    """

    active: Tensor
    size: Tensor

    def __init__(self, data: Dataset, span: Tensor, learned: bool) -> None:
        super().__init__(noise_covar=None)
        self.learned = learned
        squares = (data.values / data.ray_lengths(span)).square()
        size = mean_by_order(squares, data).sqrt()
        size[0] = spread = value_moments(data, span)[1]
        self.register_buffer("size", torch.where(size > ROUNDING * spread, size, spread))
        self.register_buffer("active", self.contradicted(data, span))
        self.log_level = torch.nn.Parameter(torch.full_like(size, math.log(0.1)))

    @property
    def levels(self) -> Tensor:
        """Each order's standard deviation as a share of its size, `(MAX_ORDER + 1,)`."""
        return self.log_level.exp() * self.active

    @property
    def variances(self) -> Tensor:
        return (self.levels * self.size).square()

    @property
    def noise(self) -> Tensor:
        """The variance of the noise on values, `(1,)`, in the user's units."""
        return self.variances[:1]

    def contradicted(self, data: Dataset, span: Tensor) -> Tensor:
        """The orders at which repeats of one measurement differ, and so must be noisy."""
        unstated = data.variances.isnan()
        keys = torch.cat([data.point[:, None], data.directions], -1)[unstated]
        repeat = keys.unique(dim=0, return_inverse=True)[1]
        values, orders = (data.values / data.ray_lengths(span))[unstated], data.orders[unstated]
        lowest = values.scatter_reduce(0, repeat, values, "amin", include_self=False)[repeat]
        differing = orders[values - lowest > ROUNDING * self.size[orders]]
        if len(differing) and not self.learned:
            raise ValueError(
                f'noise="exact", but data of order {int(differing[0])} has different results at '
                'one point; expected equal results, stated variances or noise="auto".'
            )
        return differing.bincount(minlength=MAX_ORDER + 1) > 0

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        return DiagLinearOperator(kwargs.get("noise", self.noise).expand(base_shape))


def mean_by_order(entries: Tensor, data: Dataset) -> Tensor:
    """The mean of `entries`, `(N,)`, over the rows of each order; zero where there are none."""
    empty = entries.new_zeros(MAX_ORDER + 1)
    return empty.scatter_reduce(0, data.orders, entries, "mean", include_self=False)
