"""A check of the gradients against the values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .fitting import fit
from .models import DerivativeGP
from .models.base import DerivativeModel
from .operators import gradient

SIGNIFICANCE = 3.0  # standard deviations
TOLERATED = 0.3  # the relative disagreement that inexact gradients may have
MAX_POINTS = 500


@dataclass(frozen=True, repr=False)
class GradientCheck:
    """The inputs whose partial derivatives disagree with the values.

    Attributes:
        problems: For each such input, by its number, what seems to be wrong.
        undecided: The inputs whose slopes the values alone leave too uncertain to check.
    """

    problems: dict[int, str]
    undecided: list[int]

    @property
    def inputs(self) -> list[int]:
        """The numbers of the inputs in `problems`."""
        return list(self.problems)

    def __repr__(self) -> str:
        lines = [f"input {axis}: {problem}" for axis, problem in self.problems.items()]
        unchecked = [f"Too few values to check inputs {self.undecided}."] * bool(self.undecided)
        return "\n".join((lines or ["No derivative disagrees with the values."]) + unchecked)


def check_gradients(model: DerivativeModel) -> GradientCheck:
    """Compare each input's first partials with the slopes of a model fitted to the values alone.

    It names a wrong sign, a wrong scale, and columns in the wrong order. `model` need not be
    fitted, and is left as it is.
    """
    data = model.data.subset(len(model.data), MAX_POINTS)
    values = data.orders == 0
    partials = (data.orders == 1) & (data.directions < data.dim).all(-1)
    if values.sum() < 3 or not partials.any():
        raise ValueError("The gradient check needs three or more values, and first partials.")
    given = torch.full_like(data.points, torch.nan)
    given[data.point[partials], data.directions[partials, 0]] = data.values[partials]
    plain = DerivativeGP(
        data.points[data.point[values]], data.values[values], data.variances[values]
    )
    fit(plain, progress=False)
    slopes = plain.posterior(data.points, operators=gradient(data.dim))

    problems, undecided = {}, []
    for axis in (~given.isnan()).any(0).nonzero()[:, 0].tolist():
        mean, variance = slopes.mean[:, axis], slopes.variance[:, axis]
        # A slope that is small beside the others' cannot be told from zero by the values.
        variance = variance + 1e-4 * (plain.scaling.y_std / plain.scaling.span[axis]) ** 2
        if not _agree(given[:, axis], mean, variance):
            problems[axis] = _diagnosis(given, axis, mean, variance)
        elif _agree(-given[:, axis], mean, variance):
            undecided.append(axis)
    return GradientCheck(problems, undecided)


def _agree(given: Tensor, mean: Tensor, variance: Tensor) -> bool:
    seen = ~given.isnan()
    misfit = ((given - mean).square() / variance)[seen].mean()
    return bool(misfit < SIGNIFICANCE**2 + TOLERATED**2 * (mean.square() / variance)[seen].mean())


def _diagnosis(given: Tensor, axis: int, mean: Tensor, variance: Tensor) -> str:
    own = given[:, axis]
    factor = float((own * mean / variance).nansum() / (own * 0 + mean.square() / variance).nansum())
    misfits = (
        ((given - mean[:, None]).square() / variance[:, None]).nanmean(0).nan_to_num(torch.inf)
    )
    rescaled = ((own / factor - mean).square() / variance).nanmean().nan_to_num(torch.inf)
    other = int(misfits.argmin())
    if _agree(given[:, other], mean, variance) and misfits[other] <= 2 * rescaled:
        return f"wrong column order; its derivatives seem to be in column {other}"
    if not _agree(own / factor, mean, variance):
        return "the derivatives do not match the slope of the values"
    if abs(factor + 1) < TOLERATED:
        return "wrong sign"
    return f"wrong scale; the derivatives are about {factor:.3g} times the slope of the values"
