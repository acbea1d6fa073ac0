"""Which inputs, and which combinations of them, drive the output."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.stats
from numpy.typing import NDArray

from ..arguments.labels import Names
from ..models import FieldGP
from ..models.base import DerivativeModel
from ..models.multi_output import for_each_output
from ..operators.algebra import gradient
from .estimates import Estimate, table
from .fields import FieldStudy, field_indices
from .inputs import Distribution, Inputs
from .study import Study, drawn_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_BARS, MAX_CURVES, SPREAD = 20, 6, "± 2 standard deviations"

LISTED_DIRECTIONS = 2


@dataclass(frozen=True, repr=False, eq=False)
class SobolIndices:
    """What `sobol_indices` gives.

    Attributes:
        first_order: The share of the output's variance that each input causes on its own, `(d,)`.
        total_order: The same with all its interactions, `(d,)`.
        output: The output's name.
        second_order: If it was asked for, the share that each pair adds by acting together,
            `(d, d)`. Index it by two labels.

    With groups, there is an entry for each group. For a `FieldGP`, each entry is a field, `(m,)`.
    """

    first_order: Estimate
    total_order: Estimate
    output: str
    second_order: Estimate | None = None

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Bars for the inputs, with the most important at the top; or for a field, curves."""
        from ..plots.style import add_legend, axes_for, set_title

        ax, total = axes_for(ax), self.total_order
        if total.value.ndim > 1:
            for i in np.argsort(-np.nanmean(total.value, -1))[:MAX_CURVES]:
                ax.plot(total.value[i], label=str((total.labels or [])[i]))
            ax.set(xlabel="output", ylabel="total Sobol index")
            add_legend(ax)
            return ax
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
        labels = self.first_order.labels or []
        if self.first_order.value.ndim > 1:
            return f"SobolIndices of {self.first_order.value.shape[1]} outputs, for {labels}"
        if (pairs := self.second_order) is not None:
            columns |= {f"with {label}": pairs[label] for label in labels}
        return table(labels, columns)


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


def sobol_indices(
    model: Any,
    inputs: Inputs,
    *,
    groups: Any = None,
    second_order: bool = False,
    samples: int = 2**15,
    seed: int = 0,
) -> Any:
    """Var[E(f | xᵢ)]/Var[f], and E[Var(f | all but xᵢ)]/Var[f], by SciPy's Saltelli estimator.

    For g inputs or groups, it takes g + 2 predictions for each of the `samples`. The other
    arguments are as for `moments`.

    Args:
        groups: Lists of inputs, by name or number, to take together; or a dict of them by their
            own names. Inputs that depend on each other must be in the same group.
        second_order: Whether to give each pair's interaction, for g(g − 1)/2 more predictions.

    Returns:
        `SobolIndices`, or a list of them for a `MultiOutputGP`.
    """
    each = _indices if isinstance(model, FieldGP) else for_each_output(_indices)
    return each(model, inputs, groups, second_order, samples, seed)


def _indices(
    model: Any, inputs: Inputs, groups: Any, second_order: bool, samples: int, seed: int
) -> SobolIndices:
    study = (FieldStudy if isinstance(model, FieldGP) else Study)(model, inputs, samples, seed)
    labels, swapped = _grouped(study.inputs, groups)
    count, designs = len(labels), study.designs(2)
    i, j = np.triu_indices(count if second_order else 0, 1)
    if (swapped[i] & swapped[j]).any():
        raise ValueError("groups share an input; expected separate ones for second_order.")
    swapped = np.vstack([swapped, swapped[i] | swapped[j]])[:, None]

    def blocks(A: NDArray, B: NDArray) -> NDArray:
        return np.concatenate([[A, B], np.where(swapped, B, A)])

    def arranged(first: NDArray, total: NDArray) -> NDArray:
        """From `(..., mixtures, m)` each to the g first-order, g total and any pairs' indices."""
        pairs = first[..., count:, :] - first[..., i, :] - first[..., j, :]
        return np.concatenate([first[..., :count, :], total[..., :count, :], pairs], -2)

    if isinstance(study, FieldStudy):
        parts = field_indices(study, designs, blocks, arranged)
    else:
        values = np.stack([study.mean(blocks(*design)) for design in designs])
        few = drawn_count(len(swapped) + 2)
        drawn = study.draws(blocks(*designs[0, :, :few]))
        own, moved, base = (
            arranged(*_saltelli(each)[..., None])[..., 0]
            for each in (values, drawn, values[:1, :, :few])
        )
        found = Estimate.of(own, moved - base)
        parts = np.stack([found.value, found.surrogate_std, found.sampling_std])
    first, total, pairs = np.split(parts, [count, 2 * count], 1)
    second = None
    if second_order:
        square = np.zeros((3, count, *first.shape[1:]))
        square[:, i, j] = square[:, j, i] = pairs
        second = Estimate(square[0], square[1], square[2], labels)
    alone, whole = (Estimate(a, b, c, labels) for a, b, c in (first, total))
    return SobolIndices(alone, whole, study.output, second)


def _grouped(inputs: Distribution, groups: Any) -> tuple[list[Any], NDArray]:
    """The groups' labels, and whether each has each input, `(g, d)`."""
    names = inputs.labels

    def axis(member: Any) -> int:
        if member in names:
            return names.index(member)
        if isinstance(member, int | np.integer) and 0 <= member < len(names):
            return int(member)
        raise ValueError(f"groups has {member!r}; expected a number, or one of {names}.")

    given = groups.values() if hasattr(groups, "keys") else groups
    given = range(len(names)) if groups is None else given
    axes = [
        [own] if groups is None else list(map(axis, np.array(own, object, ndmin=1)))
        for own in given
    ]
    if not (axes and all(axes)):
        raise ValueError(f"groups is {groups}; expected one or more lists of inputs.")
    masks = np.stack([np.isin(np.arange(len(names)), own) for own in axes])
    for block in inputs.blocks:
        if np.ptp(masks[:, block.axes].astype(int), axis=1).any():
            raise ValueError(
                f"The inputs {[names[i] for i in block.axes]} are dependent, so they have no Sobol "
                "indices of their own. Put them together in one of the groups."
            )
    joined = [
        names[own[0]] if len(own) == 1 else ", ".join(str(names[i]) for i in own) for own in axes
    ]
    return list(groups) if hasattr(groups, "keys") else joined, masks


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
