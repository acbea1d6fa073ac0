"""From the data as it was given to the rows that the kernel gets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..operators.calculus import elementwise_derivatives, partitions
from .dataset import Dataset
from .trust import Trust

Derivatives = Callable[[Tensor, int], list[Tensor]]


class Prepared(NamedTuple):
    data: Dataset
    given: Dataset  # as it was before
    rows: Tensor  # (N,): the number in `given` of each row of `data`

    def select(self, mask: Tensor) -> Prepared:
        if mask.all():
            return self
        return Prepared(self.data.select(mask), self.given, self.rows[self.data.selection(mask)])


class Preparation(NamedTuple):
    """Corrects the data as `trust` says, and takes its logarithm if it is `logarithmic`.

    Then, or if the output is `warped`, it keeps only the rows that the chain rule can take.
    """

    trust: Trust
    logarithmic: bool = False
    warped: bool = False

    def __call__(self, data: Dataset) -> Prepared:
        found = Prepared(data, data, torch.arange(len(data), device=data.point.device))
        if self.trust:
            found = found._replace(data=self.trust.corrected(data)).select(self.trust.kept(data))
        if self.logarithmic or self.warped:
            found = found.select(found.data.composable)
        return found._replace(data=logarithm_of(found.data)) if self.logarithmic else found


def composed(data: Dataset, values: Tensor, derivatives: Derivatives) -> tuple[Tensor, Tensor]:
    """The rows of g∘f by Faà di Bruno's formula, and g′ at each; `(..., N)` both.

    Every row needs its point's value. A derivative of lower order that is missing counts as zero.
    """
    terms = derivatives(values[data.value_rows], max(data.max_order, 1))
    result = torch.where(data.orders == 0, terms[0], terms[1] * values)
    padded = torch.cat([values, values.new_zeros(1)])
    for order in range(2, data.max_order + 1):
        for parts in (parts for parts in partitions(order) if len(parts) > 1):
            factors = torch.stack([padded[data.lower_rows(part)] for part in parts])
            result = result + (data.orders == order) * terms[len(parts)] * factors.prod(0)
    return result, terms[1]


def logarithm_of(data: Dataset) -> Dataset:
    """The data of log f. Stated variances follow to first order."""
    values, slopes = composed(data, data.values, partial(elementwise_derivatives, torch.log))
    stated = data.variances.nan_to_num() * slopes**2  # NaN would spoil the slopes' gradient
    return replace(
        data, values=values, variances=stated.masked_fill(data.variances.isnan(), torch.nan)
    )


def check_positive(data: Dataset) -> None:
    """Refuse values with no logarithm."""
    if (values := data.values[data.orders == 0]).le(0).any():
        raise ValueError(
            f'output_warp="log" needs positive values, and the lowest is {values.min():.4g}. '
            'The default, "auto", takes values of either sign.'
        )
