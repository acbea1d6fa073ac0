"""The units that the kernel works in."""

from collections.abc import Callable
from typing import Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..data.dataset import Dataset
from ..kernels.parts import coded_axes, swapped_axes
from ..operators.rows import Rows


class Float64(torch.nn.Module):
    """Follows `.to()` between devices, but stays in float64, which exact data needs."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = next(self.buffers()).device
        device = fn(torch.empty(0, device=own)).device
        return self if device == own else super()._apply(lambda t: t.to(device), recurse)


class Scaling(torch.nn.Module):
    """x → (x − lower)/span and y → (y − y_mean)/y_std, where `normalize` asks for each.

    If `logarithmic`, y is the logarithm of the user's f.
    """

    lower: Tensor
    span: Tensor
    y_mean: Tensor
    y_std: Tensor

    def __init__(
        self, data: Dataset, normalize: bool | str, logarithmic: bool, kernel: Kernel | None = None
    ) -> None:
        super().__init__()
        self.logarithmic = logarithmic
        self.scales_inputs, self.scales_outputs = normalize is True, bool(normalize)
        lower, span = _input_range(data)
        if kernel is not None:
            lower, span = ranges_for(kernel, lower, span)
        mean, spread = value_moments(data, span)
        self.register_buffer("lower", lower)
        self.register_buffer("span", span)
        self.register_buffer("y_mean", mean if normalize else torch.zeros_like(mean))
        self.register_buffer("y_std", spread if normalize else torch.ones_like(mean))

    @property
    def width(self) -> Tensor:
        """One unit of each of the kernel's inputs, in the user's units."""
        return self.span if self.scales_inputs else torch.ones_like(self.span)

    def check_suits(self, kernel: Kernel) -> None:
        """Refuse a `kernel` that needs other ranges than these."""
        ranges = self.lower, self.span
        if self.scales_inputs and not all(
            map(torch.equal, ranges_for(kernel, *ranges), ranges, strict=True)
        ):
            raise ValueError(
                "A SymmetricKernel or an IndexKernel decides how inputs are scaled; expected it as "
                "the constructor's covar_module."
            )

    def unit_points(self, X: Tensor) -> Tensor:
        return (X - self.lower) / self.span

    def in_unit_cube(self, rows: Rows) -> Rows:
        return rows.mapped(self.unit_points(rows.X), lambda ray: ray / self.span)

    @property
    def y_variance(self) -> Tensor:
        """A standardised variance of 1, in the user's units."""
        return self.y_std**2

    def forward(self, rows: Rows) -> Rows:
        """`rows` on the kernel's inputs. The chain rule is in their rays."""
        return self.in_unit_cube(rows) if self.scales_inputs else rows


def ranges_for(kernel: Kernel, lower: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs' ranges, changed where `kernel` would mean something else on scaled inputs."""
    lower, span = lower.clone(), span.clone()
    for axes in swapped_axes(kernel, len(span)):
        if not ((lower[axes] == lower[axes[0]]) & (span[axes] == span[axes[0]])).all():
            start, end = lower[axes].min(), (lower + span)[axes].max()
            lower[axes], span[axes] = start, end - start
    coded = coded_axes(kernel, len(span))
    lower[coded], span[coded] = 0, 1
    return lower, span


def value_moments(data: Dataset, span: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and spread of f, which the derivatives supply if the values barely vary."""
    mean, spread = _moments(data.values[data.orders == 0])
    slopes = (data.values / data.ray_lengths(span))[data.orders > 0]
    size = slopes.norm() / max(len(slopes), 1) ** 0.5
    spread = torch.where(spread > 1e-6 * size, spread, size)
    return mean, torch.where(spread > 0, spread, 1)


def check_same_order(data: Dataset, lower: Tensor, span: Tensor) -> None:
    """Refuse the `lower` and `span` of this very data with its inputs in another order."""
    own = list(zip(*(part.tolist() for part in _input_range(data)), strict=True))
    other = list(zip(lower.tolist(), span.tolist(), strict=True))
    if own != other and sorted(own) == sorted(other):
        raise ValueError(
            "The state_dict is for this data with its columns in another order; expected the "
            f"model's columns {[own.index(each) for each in other]}, in that order."
        )


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    if len(values) < 2:
        return values.sum(), values.new_zeros(())
    offsets = values - values[0]  # exactly zero for constant data
    return values[0] + offsets.mean(), offsets.std()


def _input_range(data: Dataset) -> tuple[Tensor, Tensor]:
    """An input that never varies gets the distance in which its slope moves f by its spread.

    With no slope, it gets its own size.
    """
    points = data.points if len(data) else data.points.new_zeros(1, data.dim)
    lower, upper = points.aminmax(dim=0)
    varies = upper - lower > 4 * torch.finfo(lower.dtype).eps * lower.abs()
    partial = data.axes >= 0
    steepest = torch.zeros_like(lower).scatter_reduce(
        0, data.axes[partial], data.values[partial].abs(), "amax"
    )
    reach = _moments(data.values[data.orders == 0])[1] / steepest
    reach = torch.where(reach.isfinite() & (reach > 0), reach, lower.abs().where(lower != 0, 1))
    return lower, torch.where(varies, upper - lower, reach)
