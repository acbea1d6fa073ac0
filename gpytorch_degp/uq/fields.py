"""Moments and Sobol indices of every output of a field, from those of its modes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from ..models import FieldGP
from ..operators.rows import Rows, piece_size
from ..solvers.cholesky import solve_with
from .estimates import Estimate
from .inputs import Inputs
from .study import DRAWN_POINTS, DRAWS, Study, drawn_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NEGLIGIBLE = 0.01  # of the held-out error; so much may the modes that are left out add to it


@dataclass(frozen=True, eq=False)
class FieldMoments:
    """What `moments` gives for a `FieldGP`. Each `Estimate` is `(m,)`."""

    mean: Estimate
    variance: Estimate
    standard_deviation: Estimate

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The mean field, with a band of two standard deviations."""
        from ..plots.style import add_legend, axes_for

        ax, mean, reach = axes_for(ax), self.mean.value, 2 * self.standard_deviation.value
        ax.plot(mean, label="mean")
        ax.fill_between(range(len(mean)), mean - reach, mean + reach, alpha=0.25, label="± 2 std")
        ax.set_xlabel("output")
        add_legend(ax)
        return ax


class FieldStudy(Study):
    """Its `mean` gives the coefficients of the field's modes, and its errors have the scale 1.

    Each output's error bar needs only its own errors, so all outputs can share those draws.
    """

    def __init__(self, field: FieldGP, inputs: Inputs, samples: int, seed: int) -> None:
        process, fields = field.process(), field.fields
        shapes, duals, sizes, _ = fields.modes()
        rows, held_out = process.held_out()
        missed = ((shapes[:, rows] - shapes @ held_out.mean.mT) * sizes[:, None]).square().sum()
        left = (shapes[:, rows] * sizes[:, None]).square().sum(-1).flip(0).cumsum(0).flip(0)
        rank = max(int((left > NEGLIGIBLE**2 * missed).sum()), 1)
        self.basis, self.centre = duals[:rank] @ fields.matrix, fields.centre.numpy(force=True)
        self.process, self.spreads = process, process.scales.sqrt()
        numbers, factors = process.origins
        coefficients = shapes[:rank, numbers] * factors
        self._solved = [solve_with(coefficients, L) for L in process.factors]
        super().__init__(field.combine(field.probe), inputs, samples, seed)

    @torch.no_grad()
    def mean(self, X: NDArray) -> NDArray:  # type: ignore[override]
        """`(..., d)` → `(..., r)`."""
        process, points = self.process, self.model._points(X.reshape(-1, X.shape[-1]))
        members = list(zip(process.members, process.crosses, self._solved, strict=True))
        parts: list = [
            sum(w * cross(Rows(piece)) @ own.mT for (w, *_), cross, own in members)
            for piece in points.split(piece_size(len(process.data), points.device))
        ]
        return torch.cat(parts).numpy(force=True).reshape(*X.shape[:-1], -1)

    def with_errors(self, X: NDArray) -> NDArray:
        """The coefficients, and then `DRAWS` errors, `(..., r + DRAWS)`."""
        errors = (self.draws(X) - super().mean(X)) / float(self.model.scaling.y_std)
        return np.concatenate([self.mean(X), np.moveaxis(errors, 0, -1)], -1)

    def by_output(self, of_designs: NDArray, of_draws: NDArray, result: Callable) -> NDArray:
        """The `result` of some quadratic forms of each output, with its two errors; `(3, s, m)`.

        Args:
            of_designs: Those forms of the coefficients, `(DESIGNS, f, r, r)`.
            of_draws: The same `with_errors`, `(f, r + DRAWS, r + DRAWS)`.
            result: From each output's forms, `(..., f, m)`, to `(..., s, m)`.
        """
        r, found = len(self.basis), []
        designs, drawn = self.basis.new_tensor(of_designs), self.basis.new_tensor(of_draws)
        mixed = (drawn + drawn.mT)[:, r:, :r].transpose(0, 1)
        own = drawn.diagonal(0, -2, -1)[:, r:].mT[..., None]
        size = piece_size(len(drawn) * max(len(designs) * r, DRAWS), drawn.device) * 8
        for V, spreads in zip(self.basis.split(size, -1), self.spreads.split(size), strict=True):
            plain = (drawn[:, :r, :r] @ V * V).sum(-2)
            forms = (designs @ V * V).sum(-2), plain + spreads * (mixed @ V + spreads * own), plain
            replicates, draws, base = (result(each.numpy(force=True)) for each in forms)
            part = Estimate.of(replicates, draws - base)
            found.append([part.value, part.surrogate_std, part.sampling_std])
        return np.concatenate([np.stack(each) for each in found], -1) + 0 * self.centre


def field_moments(field: FieldGP, inputs: Inputs, samples: int, seed: int) -> FieldMoments:
    study = FieldStudy(field, inputs, samples, seed)
    X, r = study.designs()[:, 0], len(study.basis)
    drawn = study.with_errors(X[0, :DRAWN_POINTS])
    # One design at a time, since a field may have hundreds of modes.
    found = [(modes.mean(0), _covariance(modes)) for modes in map(study.mean, X)]
    means, covariances = map(np.stack, zip(*found, strict=True))
    mean = Estimate.of(means @ study.basis.numpy(force=True), np.zeros((1, 1)))
    surrogate = np.sqrt(np.mean(drawn.mean(0)[r:] ** 2)) * study.spreads.numpy(force=True)
    mean = Estimate(study.centre + mean.value, surrogate, mean.sampling_std, field.outputs)

    def result(forms: NDArray) -> NDArray:
        return np.concatenate([variance := forms.clip(0), np.sqrt(variance)], -2)

    forms = covariances[:, None], _covariance(drawn)[None]
    parts = study.by_output(*forms, result).swapaxes(0, 1)
    return FieldMoments(mean, *(Estimate(a, b, c, field.outputs) for a, b, c in parts))


def field_indices(
    study: FieldStudy, designs: NDArray, blocks: Callable, arranged: Callable
) -> NDArray:
    """`by_output` for the Sobol indices of the `blocks` of each design, as they are `arranged`."""

    def forms(values: NDArray) -> NDArray:
        """Saltelli's estimators, as SciPy has them, after the variance."""
        A, B, mixed = (values := values - values[:2].mean((0, 1)))[0], values[1], values[2:]
        first, total = B.T @ (gaps := mixed - A), gaps.mT @ gaps / 2
        return np.concatenate([[(A.T @ A + B.T @ B) / 2], first, total]) / len(A)

    def result(forms: NDArray) -> NDArray:
        variance = forms[..., :1, :]
        return arranged(
            *np.split(forms[..., 1:, :] / np.where(variance > 0, variance, np.inf), 2, -2)
        )

    of_designs = np.stack([forms(study.mean(X := blocks(*design))) for design in designs])
    few = drawn_count(len(X))
    return study.by_output(of_designs, forms(study.with_errors(X[:, :few])), result)


def _covariance(values: NDArray) -> NDArray:
    centred = values - values.mean(-2, keepdims=True)
    return centred.mT @ centred / values.shape[-2]
