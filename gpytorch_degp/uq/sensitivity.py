"""Which inputs, and which combinations of them, drive the output."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.stats
from numpy.typing import NDArray

from ..arguments.labels import Names
from ..models.base import DerivativeModel
from ..models.multi_output import for_each_output
from ..operators.algebra import gradient
from .estimates import Estimate, table
from .study import Inputs, Study, drawn_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_BARS, SPREAD = 20, "± 2 standard deviations"

LISTED_DIRECTIONS = 2


@dataclass(frozen=True, repr=False, eq=False)
class SobolIndices:
    """What `sobol_indices` gives.

    Attributes:
        first_order: The share of the output's variance that each input causes on its own, `(d,)`.
        total_order: The same with all its interactions, `(d,)`.
        output: The output's name.
    """

    first_order: Estimate
    total_order: Estimate
    output: str

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Bars for the inputs, with the most important at the top."""
        from ..plots.style import add_legend, axes_for, set_title

        ax, total = axes_for(ax), self.total_order
        order = np.argsort(total.value, kind="stable")[-MAX_BARS:]
        places = np.arange(len(order))
        for shift, name, each in (0.2, "on its own", self.first_order), (-0.2, "in total", total):
            ax.barh(places + shift, each.value[order], 0.4, xerr=2 * each.std[order], label=name)
        ax.set_yticks(places, [str((total.labels or [])[i]) for i in order])
        ax.set_xlabel(f"share of the variance of {self.output}")
        set_title(ax, f"Sobol indices, {SPREAD}")
        add_legend(ax)
        return ax

    def __repr__(self) -> str:
        columns = {"first order": self.first_order, "total order": self.total_order}
        return table(self.first_order.labels or [], columns)


@dataclass(frozen=True, repr=False, eq=False)
class ActiveSubspace:
    """What `active_subspace` gives. Each input is measured in its own standard deviation.

    Attributes:
        eigenvalues: The mean squared slope along each direction, largest first, `(d,)`.
        eigenvectors: Those directions as columns, `(d, d)`.
        sensitivities: The mean squared slope along each input, `(d,)`.
        scales: The inputs' standard deviations, `(d,)`. The active variables are
            `(X / scales) @ eigenvectors.value`. An input that is held fixed has the scale 1.
        output: The output's name.
    """

    eigenvalues: Estimate
    eigenvectors: Estimate
    sensitivities: Estimate
    scales: NDArray
    output: str

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The eigenvalues. A gap after the kth means that k directions carry the variation."""
        from ..plots.style import DECADE, axes_for, set_title

        ax, values = axes_for(ax), self.eigenvalues
        places = np.arange(len(values.value))[:MAX_BARS]
        ax.errorbar(places, values.value[places], 2 * values.std[places], fmt="o", capsize=3)
        ax.set(xlabel="direction", xticks=places, ylabel=f"mean squared slope of {self.output}")
        if (largest := values.value[0]) > 0:  # far below it is only rounding
            ax.set_yscale("log")
            ax.set_ylim(bottom=max(values.value[places].min() / DECADE, 1e-8 * largest))
        set_title(ax, f"Eigenvalues, {SPREAD}")
        return ax

    def __repr__(self) -> str:
        vectors, values = self.eigenvectors, self.eigenvalues.value
        columns = {"mean squared slope": self.sensitivities}
        for k, share in enumerate(values[:LISTED_DIRECTIONS] / (values.sum() or 1)):
            parts = vectors.value, vectors.surrogate_std, vectors.sampling_std
            columns[f"direction {k}, {share:.1%} of it"] = Estimate(*(a[:, k] for a in parts))
        return table(vectors.labels or [], columns)


@for_each_output
def sobol_indices(
    model: DerivativeModel, inputs: Inputs, *, samples: int = 2**15, seed: int = 0
) -> SobolIndices:
    """Var[E(f | xᵢ)]/Var[f], and E[Var(f | all but xᵢ)]/Var[f], by SciPy's Saltelli estimator.

    It takes d + 2 predictions for each of the `samples`. The arguments are as for `moments`.
    """
    study = Study(model, inputs, samples, seed)
    swapped, designs = np.eye(len(study.labels), dtype=np.bool)[:, None], study.designs(2)

    def blocks(A: NDArray, B: NDArray) -> NDArray:
        return np.concatenate([[A, B], np.where(swapped, B, A)])

    values = np.stack([study.mean(blocks(*design)) for design in designs])
    few = drawn_count(len(study.labels) + 2)
    drawn = _saltelli(study.draws(blocks(*designs[0, :, :few])))
    deviations = drawn - _saltelli(values[:1, :, :few])
    first, total = (
        Estimate.of(*pair, study.labels) for pair in zip(_saltelli(values), deviations, strict=True)
    )
    return SobolIndices(first, total, study.output)


def _saltelli(values: NDArray) -> NDArray:
    """From s functions on the blocks A, B and their mixtures, `(s, 2 + d, n)`, to `(2, s, d)`."""
    A, B, *mixed = values.swapaxes(0, 1).copy()
    found = scipy.stats.sobol_indices(
        func={"f_A": A, "f_B": B, "f_AB": np.stack(mixed)}, n=values.shape[-1]
    )
    return np.reshape([found.first_order, found.total_order], (2, len(values), -1))


@for_each_output
def active_subspace(
    model: DerivativeModel, inputs: Inputs, *, samples: int = 2**13, seed: int = 0
) -> ActiveSubspace:
    """The eigenvectors of C = E[ggᵀ], where gᵢ = σᵢ ∂f/∂xᵢ for the inputs' standard deviations σ.

    The diagonal of C holds the derivative-based sensitivities. The arguments are as for `moments`.
    """
    study = Study(model, inputs, samples, seed)
    X, slopes = study.designs()[:, 0], gradient(len(study.labels))
    scales, few = (X - X[0, 0]).std((0, 1)), drawn_count(len(slopes))

    def second_moments(gradients: NDArray) -> NDArray:
        scaled = np.nan_to_num(gradients * scales).clip(-1e150, 1e150)
        return scaled.swapaxes(-2, -1) @ scaled / scaled.shape[-2]

    gradients = study.mean(X, slopes)
    replicates = second_moments(gradients)
    whole = replicates.mean(0)
    drawn = whole + second_moments(study.draws(X[0, :few], slopes))
    drawn -= second_moments(gradients[0, :few])
    own = _decomposed(whole, None)
    by_design, by_draw = (_decomposed(C, reference=own[1]) for C in (replicates, drawn))

    def estimate(part: int, labels: Names) -> Estimate:
        # A mean of orthonormal bases is none, so the designs only give the scatter.
        scatter = by_design[part] - by_design[part].mean(0)
        return Estimate.of(own[part] + scatter, by_draw[part] - own[part], labels)

    parts = estimate(0, None), estimate(1, study.labels), estimate(2, study.labels)
    return ActiveSubspace(*parts, np.where(scales > 0, scales, 1), study.output)


def _decomposed(C: NDArray, reference: NDArray | None) -> tuple[NDArray, NDArray, NDArray]:
    """Eigenvalues, eigenvectors and diagonal. Signs follow `reference`, or the largest entry."""
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(C))
    if reference is None:
        reference = np.abs(vectors) == np.abs(vectors).max(0)
    signs = np.where((vectors * reference).sum(-2, keepdims=True) < 0, -1, 1)
    return values.clip(0), signs * vectors, C.diagonal(0, -2, -1)
