"""The pictures of the results of `uq`."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from ..uq import ActiveSubspace, FailureProbability, Moments, SobolIndices
from .style import DECADE, add_legend, axes_for, set_title

BINS, MAX_BARS = 60, 20
SPREAD = "± 2 standard deviations"


def plot_moments(result: Moments, ax: Axes | None) -> Axes:
    ax, mean = axes_for(ax), result.mean
    ax.hist(result.sample, _bins(ax, result.sample), color="C0", alpha=0.6)
    ax.axvline(mean.value, color="k", label="mean")
    reach = 2 * np.nan_to_num(mean.std, posinf=np.ptp(result.sample))
    ax.axvspan(
        mean.value - reach, mean.value + reach, color="k", alpha=0.2, label="its uncertainty"
    )
    ax.set(xlabel=result.output, ylabel="samples")
    set_title(ax, f"mean {mean}", f"standard deviation {result.standard_deviation}")
    add_legend(ax)
    return ax


def plot_failures(result: FailureProbability, ax: Axes | None) -> Axes:
    ax, sample = axes_for(ax), result.sample
    failed, bins = result.failed, _bins(ax, sample)
    style: dict = {"color": ["C0", "C3"], "label": ["passes", "fails"], "alpha": 0.7}
    ax.hist([sample[~failed], sample[failed]], bins, stacked=True, **style)
    for limit in filter(np.isfinite, (result.below, result.above)):
        ax.axvline(limit, color="k", linestyle="--", linewidth=1)
    ax.set(xlabel=result.output, ylabel="samples", yscale="log")
    set_title(ax, f"{result.event} = {result.value:.3g} ± {result.std:.2g}")
    add_legend(ax)
    return ax


def plot_sobol(result: SobolIndices, ax: Axes | None) -> Axes:
    ax, total = axes_for(ax), result.total_order
    order = np.argsort(total.value, kind="stable")[-MAX_BARS:]
    places = np.arange(len(order))
    for shift, name, each in (0.2, "on its own", result.first_order), (-0.2, "in total", total):
        ax.barh(places + shift, each.value[order], 0.4, xerr=2 * each.std[order], label=name)
    ax.set_yticks(places, [str((total.labels or [])[i]) for i in order])
    ax.set_xlabel(f"share of the variance of {result.output}")
    set_title(ax, f"Sobol indices, {SPREAD}")
    add_legend(ax)
    return ax


def plot_eigenvalues(result: ActiveSubspace, ax: Axes | None) -> Axes:
    ax, values = axes_for(ax), result.eigenvalues
    places = np.arange(len(values.value))[:MAX_BARS]
    ax.errorbar(places, values.value[places], 2 * values.std[places], fmt="o", capsize=3)
    ax.set(xlabel="direction", xticks=places, ylabel=f"mean squared slope of {result.output}")
    if (largest := values.value[0]) > 0:  # far below it is only rounding
        ax.set_yscale("log")
        ax.set_ylim(bottom=max(values.value[places].min() / DECADE, 1e-8 * largest))
    set_title(ax, f"Eigenvalues, {SPREAD}")
    return ax


def _bins(ax: Axes, sample: NDArray) -> list[float]:
    """On a logarithmic axis, if most of a positive sample would crowd into the first tenth."""
    low, high = sample.min(), sample.max()
    if low > 0 and DECADE * (np.quantile(sample, 0.75) - low) < high - low and high > DECADE * low:
        ax.set_xscale("log")
        return np.geomspace(low, high, BINS + 1).tolist()
    return np.histogram_bin_edges(sample, BINS).tolist()
