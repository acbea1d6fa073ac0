"""The map from f to the function that the kernel models, and the chain rule through it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..calculus import elementwise_derivatives, partitions
from ..dataset import Dataset
from ..kernels.warps import AsinhWarp
from ..operators import SUMS

Derivatives = Callable[[Tensor, int], list[Tensor]]


class OutputWarp(AsinhWarp):
    """An asinh of the standardised values, which maps their range onto itself."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(like.new_tensor([[0], [1]]))

    def on_values(self, values: Tensor, order: int) -> list[Tensor]:
        """`derivatives` for values `(..., N)`."""
        return [term[..., 0] for term in self.derivatives(values[..., None], order)]

    def inverse(self, latent: Tensor) -> Tensor:
        strength, start, first, last = self.arc()
        argument = (start + strength * (latent - self.lower) / self.width).sinh()
        return self.lower + self.width * (argument - first) / (last - first)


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


@torch.no_grad()
def logarithm_of(data: Dataset) -> Dataset:
    """The data of log f. Stated variances follow to first order."""
    values, slopes = composed(data, data.values, partial(elementwise_derivatives, torch.log))
    return replace(data, values=values, variances=data.variances * slopes**2)


def is_composable(data: Dataset) -> Tensor:
    """Whether each row has all that `composed` needs at its point, `(N,)`."""
    complete = (data.value_rows >= 0) & (data.orders != SUMS)
    for order in range(2, data.max_order + 1):
        for part in {part for parts in partitions(order) for part in parts}:
            complete &= (data.orders != order) | (data.lower_rows(part) >= 0)
    return complete


def check_logarithm(data: Dataset, whole: bool) -> None:
    """Refuse values with no logarithm; and if `whole`, rows that the chain rule cannot take."""
    if (values := data.values[data.orders == 0]).le(0).any():
        raise ValueError(
            f'output_warp="log" needs positive values, and the lowest is {values.min():.4g}. '
            'The default, "auto", takes values of either sign.'
        )
    if whole and data.has_sums:
        raise ValueError('output_warp="log" cannot take sums of operators as data.')
    if whole and not (complete := is_composable(data)).all():
        point = data.points[data.point[~complete][0]].tolist()
        raise ValueError(
            f'output_warp="log" needs the value beside each derivative, and the lower derivatives '
            f"beside a higher one. At the point {point} one is missing."
        )
