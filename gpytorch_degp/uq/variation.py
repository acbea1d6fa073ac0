"""The distribution of the output: its moments, and the chance that it passes a limit."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from ..models.base import DerivativeModel
from ..models.multi_output import for_each_output
from .estimates import Estimate, breakdown
from .study import DRAWN_POINTS, DRAWS, Inputs, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

UNLIKELY = 1e-4  # a point with less chance of being on the other side of a limit is taken as sure
EXTRAPOLATED = "No run has failed, so this is an extrapolation. Add runs where it predicts failure."


@dataclass(frozen=True, repr=False, eq=False)
class Moments:
    """What `moments` gives.

    Attributes:
        mean, variance, standard_deviation: Of the output.
        sample: The model's mean at the sampled inputs, for quantiles and pictures.
        output: The output's name.
    """

    mean: Estimate
    variance: Estimate
    standard_deviation: Estimate
    sample: NDArray
    output: str

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """A histogram of the output, with its mean."""
        from ..plots.style import add_legend, axes_for, bins_for, set_title

        ax, mean = axes_for(ax), self.mean
        ax.hist(self.sample, bins_for(ax, self.sample), color="C0", alpha=0.6)
        ax.axvline(mean.value, color="k", label="mean")
        reach = 2 * np.nan_to_num(mean.std, posinf=np.ptp(self.sample))
        ax.axvspan(
            mean.value - reach, mean.value + reach, color="k", alpha=0.2, label="its uncertainty"
        )
        ax.set(xlabel=self.output, ylabel="samples")
        set_title(ax, f"mean {mean}", f"standard deviation {self.standard_deviation}")
        add_legend(ax)
        return ax

    def __repr__(self) -> str:
        names = "mean", "variance", "standard_deviation"
        return breakdown({name.replace("_", " "): getattr(self, name) for name in names})


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FailureProbability(Estimate):
    """What `failure_probability` gives. `sample` and `output` are as in `Moments`.

    Attributes:
        observed: Whether any of the model's own values is a failure. If none is, the estimate is
            an extrapolation, and a peak that no run has touched is missing from its uncertainty.
    """

    above: float
    below: float
    observed: bool
    sample: NDArray
    output: str

    @property
    def event(self) -> str:
        """Such as "P(f > 3)"."""
        sides = [(sign, x) for sign, x in (("<", self.below), (">", self.above)) if np.isfinite(x)]
        return f"P({' or '.join(f'{self.output} {sign} {x:.4g}' for sign, x in sides)})"

    @property
    def failed(self) -> NDArray:
        """Whether each entry of `sample` is a failure."""
        return _outside(self.sample, self.below, self.above)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """A histogram of the output, with the failures marked."""
        from ..plots.style import add_legend, axes_for, bins_for, set_title

        ax, sample = axes_for(ax), self.sample
        failed, bins = self.failed, bins_for(ax, sample)
        style: dict = {"color": ["C0", "C3"], "label": ["passes", "fails"], "alpha": 0.7}
        ax.hist([sample[~failed], sample[failed]], bins, stacked=True, **style)
        for limit in filter(np.isfinite, (self.below, self.above)):
            ax.axvline(limit, color="k", linestyle="--", linewidth=1)
        ax.set(xlabel=self.output, ylabel="samples", yscale="log")
        set_title(ax, f"{self.event} = {self.value:.3g} ± {self.std:.2g}")
        add_legend(ax)
        return ax

    def __repr__(self) -> str:
        table = breakdown({self.event: Estimate(self.value, self.surrogate_std, self.sampling_std)})
        return table if self.observed else f"{table}\n{EXTRAPOLATED}"


@for_each_output
def moments(
    model: DerivativeModel, inputs: Inputs, *, samples: int = 2**15, seed: int = 0
) -> Moments:
    """E[f] and Var[f], by quasi-Monte Carlo. Any noise on measurements of f is no part of them.

    Args:
        model: A fitted model.
        inputs: A SciPy distribution for each column, as a list or as a dict by name. A number, or
            a category's name, holds its input fixed.
        samples: How many points to sample. It is rounded up to a power of two.
        seed: The global random state is neither used nor changed.
    """
    study = Study(model, inputs, samples, seed)
    values = study.mean(X := study.designs()[:, 0])
    draws = study.draws(X[0, :DRAWN_POINTS])
    mean, variance, spread = (
        Estimate.of(moment(values, -1), moment(draws, -1) - moment(values[0, :DRAWN_POINTS]))
        for moment in (np.mean, np.var, np.std)
    )
    return Moments(mean, variance, spread, values.ravel(), study.output)


@for_each_output
def failure_probability(
    model: DerivativeModel,
    inputs: Inputs,
    *,
    above: float | None = None,
    below: float | None = None,
    samples: int = 2**17,
    seed: int = 0,
) -> FailureProbability:
    """P(f > `above` or f < `below`). Give either limit or both; the rest is as for `moments`.

    A probability p needs about 100/p `samples` for an error of a tenth of itself.
    """
    upper, lower = (
        np.inf if above is None else float(above),
        -np.inf if below is None else float(below),
    )
    if (above is None and below is None) or not lower < upper:
        raise ValueError(
            f"above is {above} and below is {below}; expected one of them, or both with below "
            "less than above. A failure is a result above the one, or below the other."
        )

    fails = partial(_outside, lower=lower, upper=upper)
    study = Study(model, inputs, samples, seed)
    X = study.designs()[:, 0]
    with torch.no_grad():
        posterior = model.posterior(points := X.reshape(-1, X.shape[-1]))
        tails = posterior.quantile(posterior.mean.new_tensor([UNLIKELY, 1 - UNLIKELY]))
    values, (low, high) = posterior.mean[:, 0].numpy(force=True), tails[..., 0].numpy(force=True)
    # Functions are only drawn where they could change the outcome, which is mostly a thin layer.
    unsure = np.flatnonzero(((low <= upper) & (upper <= high)) | ((low <= lower) & (lower <= high)))
    deviations, chosen = np.zeros(DRAWS), study.rng.permutation(unsure)[:DRAWN_POINTS]
    if len(chosen):
        changes = fails(study.draws(points[chosen])).mean(-1) - fails(values[chosen]).mean()
        deviations = changes * len(unsure) / len(points)
    found = Estimate.of(fails(values).reshape(X.shape[:2]).mean(-1), deviations)
    sampling = max(found.sampling_std, 1 / len(points))  # finding no failure does not rule one out
    parts = found.value, found.surrogate_std, sampling
    observed = bool(fails(model.train_targets.numpy(force=True)).any())  # set aside or not
    return FailureProbability(
        *parts, above=upper, below=lower, observed=observed, sample=values, output=study.output
    )


def _outside(values: NDArray, lower: float, upper: float) -> NDArray:
    return (values > upper) | (values < lower)
