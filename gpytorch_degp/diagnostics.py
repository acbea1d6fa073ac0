"""A check of the gradients against the values."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .arguments.labels import Names
from .data.dataset import Dataset
from .data.trust import Source
from .fitting.faults import on_trusted_data
from .fitting.held_out import Candidate, ranked
from .fitting.problem import opened
from .fitting.writing import Weighted, write
from .models import DerivativeGP
from .models.base import DerivativeModel
from .models.multi_output import for_each_output
from .operators.algebra import gradient
from .solvers.solver import HeldOut

SIGNIFICANCE = 3.0  # standard deviations
TOLERATED = 0.15  # the relative disagreement that adjoints and finite differences often have
MAX_ROWS, MAX_POINTS = 3000, 500  # more take long, and a gross fault shows in far fewer


@dataclass(frozen=True, repr=False)
class GradientCheck:
    """The inputs whose partial derivatives disagree with the values.

    Attributes:
        problems: For each such input, by its number, what seems to be wrong.
        undecided: The inputs whose slopes the other data leaves too uncertain to check.
        columns: The names of the inputs, if they have any.
    """

    problems: dict[int, str]
    undecided: list[int]
    columns: Names = None

    @property
    def inputs(self) -> list[int]:
        """The numbers of the inputs in `problems`."""
        return list(self.problems)

    def __repr__(self) -> str:
        lines = [f"input {self._named(axis)}: {problem}" for axis, problem in self.problems.items()]
        if self.undecided:
            names = ", ".join(map(self._named, self.undecided))
            lines.append(f"Cannot tell for inputs {names}: too few values to check them.")
        return "\n".join(lines or ["No derivative disagrees with the values."])

    def _named(self, axis: int) -> str:
        return f"{axis} ({self.columns[axis]})" if self.columns else str(axis)


@for_each_output
def check_gradients(model: DerivativeModel) -> GradientCheck:
    """Compare each input's first partials with the slopes that the rest of the data implies.

    It names a wrong sign, a wrong scale, and columns in the wrong order. An input is accused only
    if held-out values are predicted clearly better once its derivatives are rescaled or left out.
    `model` need not be fitted, and is left as it is. A `MultiOutputGP` gets a list.
    """
    data = model.data.subset(MAX_ROWS, MAX_POINTS)
    given, is_value = data.gradients(), data.orders == 0
    if not is_checkable(data):
        raise ValueError("The gradient check needs three or more values, and first partials.")
    values, variances = torch.full_like(given[:, 0], torch.nan).repeat(2, 1)
    values[data.point[is_value]] = data.values[is_value]
    variances[data.point[is_value]] = data.variances[is_value]
    roles: dict = {"cat_dims": model.roles.categorical, "fidelity_dim": model.roles.fidelity}
    own = DerivativeGP(data.points, values, variances, grad=given, output_warp=None, **roles)
    # The other terms can mimic a fault, or take their shape from the gradients on trial.
    with opened(own, considered=["additive"]) as problem:
        best = ranked(on_trusted_data(problem, check_sign=True))[0]
        write(own, problem, [Weighted(best.fit, 1.0, best.variance_scale)], len(data.points))
        confirmed = _confirmed(best)
        slopes = own.posterior(data.points, operators=gradient(data.dim))
    trust, problems, undecided = best.structure.trust, {}, []
    factors = dict(trust.rescaled)
    for axis in (~given.isnan()).any(0).nonzero()[:, 0].tolist():
        factor = factors.get(Source(1), 1.0) * factors.get(Source(1, axis), 1.0)
        mean, variance = slopes.mean[:, axis], slopes.variance[:, axis]
        if Source(1, axis) in trust.ignored:
            if _agree(0 * mean, mean, variance):
                undecided.append(axis)
            elif not _agree(given[:, axis], mean, variance):
                problems[axis] = _diagnosis(given, axis, mean, variance)
        elif axis not in confirmed:
            undecided.append(axis)
        elif abs(factor - 1) > TOLERATED:
            problems[axis] = _wrong_factor(factor)
    return GradientCheck(problems, undecided, model.columns)


def is_checkable(data: Dataset) -> bool:
    """Whether `check_gradients` has enough to work with."""
    return data.valued_points >= 3 and bool((data.axes >= 0).any())


def _confirmed(best: Candidate) -> list[int]:
    """The trusted inputs whose derivatives would be noticed if they had the other sign."""
    data = best.view.data
    if not (axes := data.axes[data.axes >= 0].unique().tolist()):
        return []
    together, singly = (
        best.problem.using(best.fit, partial(best.view.likelihood.held_out, folds=folds))
        for folds in (data.orders - 1, data.axes)
    )

    def noticed(held_out: HeldOut, rows: Tensor) -> bool:
        usual = (held_out.errors.square() / held_out.variances)[rows].nanmean().clamp_min(1)
        flipped = (held_out.errors - 2 * data.values).square() / held_out.variances
        return bool(flipped[rows].nanmean() > SIGNIFICANCE**2 * usual)

    # The inputs vouch for each other, so the values must first vouch for them all.
    vouched = noticed(together, data.orders == 1)
    return [axis for axis in axes if vouched and noticed(singly, data.axes == axis)]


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
    return _wrong_factor(factor)


def _wrong_factor(factor: float) -> str:
    if abs(factor + 1) < TOLERATED:
        return "wrong sign"
    return f"wrong scale; the derivatives are about {factor:.3g} times the slope of the values"
