"""The distribution of the output: its moments, and how well the model knows it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..models import FieldGP
from ..models.base import DerivativeModel
from ..models.multi_output import for_each_output
from .estimates import Estimate, breakdown
from .fields import field_moments
from .inputs import Inputs
from .study import DRAWN_POINTS, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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


def moments(model: Any, inputs: Inputs, *, samples: int = 2**15, seed: int = 0) -> Any:
    """E[f] and Var[f], by quasi-Monte Carlo. Any noise on measurements of f is no part of them.

    Args:
        model: A fitted model. For a `FieldGP`, each result is a field.
        inputs: A SciPy distribution for each column, as a list or as a dict by name. A pair of
            bounds is uniform, and a number or a category's name holds its input fixed. Dependent
            inputs have a multivariate distribution, or an array or frame of samples. That may be
            all of `inputs`, one entry of the list, or an entry of the dict under a tuple of names.
        samples: How many points to sample. It is rounded up to a power of two.
        seed: The global random state is neither used nor changed.
    """
    return (field_moments if isinstance(model, FieldGP) else _moments)(model, inputs, samples, seed)


@for_each_output
def expected_error(
    model: DerivativeModel, inputs: Inputs, *, samples: int = 2**12, seed: int = 0
) -> float:
    """The RMSE to expect of the model's mean over those inputs: √E[σ²(x)], in the output's units.

    The arguments are as for `moments`. Unlike `leave_one_out`, this also counts the places that no
    run is near.
    """
    X = Study(model, inputs, samples, seed).designs()
    model.warn_if_untrained()
    with torch.no_grad():
        return float(model.posterior(X.reshape(-1, X.shape[-1])).variance.mean().sqrt())


@for_each_output
def _moments(model: DerivativeModel, inputs: Inputs, samples: int, seed: int) -> Moments:
    study = Study(model, inputs, samples, seed)
    values = study.mean(X := study.designs()[:, 0])
    draws = study.draws(X[0, :DRAWN_POINTS])
    mean, variance, spread = (
        Estimate.of(moment(values, -1), moment(draws, -1) - moment(values[0, :DRAWN_POINTS]))
        for moment in (np.mean, np.var, np.std)
    )
    return Moments(mean, variance, spread, values.ravel(), study.output)
