"""The chance that the output passes a limit."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from ..models.base import DerivativeModel
from ..models.multi_output import MultiOutputGP, check_model, naming_output, outputs_of
from ..validation import leave_one_out
from .estimates import Estimate, breakdown
from .inputs import Inputs
from .limits import SURE, Limits, check_system, limits_of
from .rare import RAREST, design_point, mixture_for
from .study import DESIGNS, DRAWN_POINTS, DRAWS, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COMMON = 1000  # failures among plain samples; with fewer, they are sampled with weights
EXTREMES = 3
PILOTS = 2**12, 2**13, 2**14
LAYER = 400  # samples that drawn functions must be able to move across a limit
EXTRAPOLATED = (
    "No run has failed, so this is an extrapolation. adaptive.learn_failure can check it."
)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FailureProbability(Estimate):
    """What `failure_probability` gives. `sample` and `output` are as in `Moments`.

    Attributes:
        observed: Whether any of the model's own values is a failure. If none is, the estimate is
            an extrapolation. Its error then includes the model's on its most extreme runs, but a
            peak that no run has come near can still be missing.
        design_point: The likeliest inputs that fail, `(d,)`, once they are mapped to independent
            standard normals; `None` if no failure was found.
    """

    above: float
    below: float
    observed: bool
    design_point: NDArray | None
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
        return (self.sample > self.above) | (self.sample < self.below)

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


def failure_probability(
    model: DerivativeModel | MultiOutputGP,
    inputs: Inputs,
    *,
    above: Any = None,
    below: Any = None,
    system: Literal["series", "parallel"] | None = None,
    samples: int = 2**17,
    seed: int = 0,
) -> Any:
    """P(f > `above` or f < `below`). Give either limit or both; the rest is as for `moments`.

    If few of the `samples` fail, half as many are drawn where failures are, and weighted.
    That reaches below 1e-9, unless `inputs` is only a table of samples.

    Args:
        above, below: For a `MultiOutputGP`, each may also be a list, or a dict by output.
        system: For a `MultiOutputGP`. In `"series"` it fails if any output does, and in
            `"parallel"` if all that have a limit do. By default, each output gets its own result.

    Returns:
        A `FailureProbability`, or a list of them.
    """
    check_model(model)
    check_system(system)
    models, names = outputs_of(model), getattr(model, "outputs", None)
    lower, upper = limits_of(above, below, len(models), names)
    if system or not isinstance(model, MultiOutputGP):
        return estimated(Limits(models, lower, upper, system == "parallel"), inputs, samples, seed)
    results = []
    for i, own in enumerate(models):
        with naming_output(names, i):
            results.append(estimated(Limits([own], lower[[i]], upper[[i]]), inputs, samples, seed))
    return results


def estimated(limits: Limits, given: Inputs, samples: int, seed: int) -> FailureProbability:
    """`failure_probability` of those `limits`."""
    limits = limits.limited()
    if not (observed := has_failed(limits)):
        limits = replace(limits, doubt=_errors_at_extremes(limits))
    study = Study(limits.models[0], given, samples, seed)
    inputs, Z = study.inputs, study.normals()[:, 0].reshape(-1, study.inputs.width)
    sample, weights = limits.means(inputs(Z)), np.ones(len(Z))
    least = 1 / min(len(Z), inputs.rows)  # finding no failure does not rule one out
    if limits.fails(sample).sum() < COMMON and inputs.rows > len(Z):
        mixture, count = mixture_for(limits, inputs, study.rng, PILOTS), len(Z) // DESIGNS // 2
        designs = [mixture.sample(count, study.rng) for _ in range(DESIGNS)]
        (Z, weights), least = map(np.concatenate, zip(*designs, strict=True)), RAREST
    means, spreads = limits.predicted(X := inputs(Z), skewed=True)
    failed = limits.fails(means)
    deviations = _deviations(study, limits, X, weights / len(X), means, spreads)
    found = Estimate.of((failed * weights).reshape(DESIGNS, -1).mean(-1), deviations)
    if inputs.rows < np.inf:  # a table is itself only a sample
        least = max(least, np.sqrt(found.value * (1 - found.value) / inputs.rows))
    is_system = len(limits.models) > 1
    return FailureProbability(
        found.value,
        found.surrogate_std,
        max(found.sampling_std, least),
        above=0.0 if is_system else float(limits.upper[0]),
        below=-np.inf if is_system else float(limits.lower[0]),
        observed=observed,
        design_point=design_point(limits, inputs, Z[failed]) if failed.any() else None,
        sample=limits.joined(limits.margins(sample)) if is_system else sample[:, 0],
        output="the system's margin" if is_system else study.output,
    )


def _deviations(
    study: Study, limits: Limits, X: NDArray, weights: NDArray, means: NDArray, spreads: NDArray
) -> NDArray:
    """How each drawn function changes the probability. They are only drawn where they could."""
    distances, failed = np.abs(limits.scores(means, spreads)), limits.fails(means)
    # The errors of an accurate model would move no sample. Magnified, they act in proportion.
    is_crossed = min(failed.sum(), (~failed).sum()) > LAYER
    gain = max(1.0, np.partition(distances, LAYER)[LAYER] / 2) if is_crossed else 1.0
    if not len(chosen := np.flatnonzero(distances < SURE * gain)):
        return np.zeros(DRAWS)
    weights = weights[chosen]
    if len(chosen) > DRAWN_POINTS:
        chances = weights * np.sqrt(ndtr(-distances[chosen] / gain))
        counts = study.rng.multinomial(DRAWN_POINTS, chances := chances / chances.sum())
        chosen, weights = (
            chosen[counts > 0],
            (weights * counts / DRAWN_POINTS / chances)[counts > 0],
        )
    drawn = np.stack([study.draws(X[chosen], model=each) for each in limits.models], -1)
    drawn += limits.doubt * study.rng.normal(size=(DRAWS, 1, len(limits.models)))
    moved = limits.fails(means[chosen] + gain * (drawn - means[chosen]))
    return (moved @ weights - failed[chosen] @ weights) / gain


def _errors_at_extremes(limits: Limits) -> NDArray:
    """For each output, the held-out RMSE of the runs that came nearest to failing.

    That is the only test of how well the model extrapolates towards a limit.
    """
    found = np.zeros(len(limits.models))
    for i, model in enumerate(limits.models):
        if model.data.valued_points > EXTREMES:
            held_out = leave_one_out(model)
            y, errors = (each.numpy(force=True) for each in (held_out.observed, held_out.errors))
            nearest = np.argsort(np.minimum(limits.upper[i] - y, y - limits.lower[i]))[:EXTREMES]
            found[i] = np.sqrt(np.mean(errors[nearest] ** 2))
    return found


def has_failed(limits: Limits) -> bool:
    """Whether any run has failed, even if it was set aside."""
    failing = [
        {
            tuple(x)
            for x, y in zip(*(part.tolist() for part in model.measurements.values()), strict=True)
            if not low <= y <= high
        }
        for model, low, high in zip(limits.models, limits.lower, limits.upper, strict=True)
    ]
    return bool((set.intersection if limits.parallel else set.union)(*failing))
