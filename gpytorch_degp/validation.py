"""Leave-one-point-out validation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .data.dataset import find_rows
from .models.base import DerivativeModel
from .models.field import FieldGP
from .models.multi_output import MultiOutputGP, for_each_output

Z_95 = 1.959964


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """Each value, predicted without any of its point's data. All in the user's units.

    Attributes:
        X: The points that have values, in the order given, `(n, d)`.
        observed: The values, `(n,)`.
        mean: Their predictions, `(n,)`.
        variance: The predictions' variances, noise included, `(n,)`.
        set_aside: How many values `fit` left out, which have no prediction here.
    """

    X: Tensor
    observed: Tensor
    mean: Tensor
    variance: Tensor
    set_aside: int = 0

    @property
    def errors(self) -> Tensor:
        """Observed less predicted, `(n,)`."""
        return self.observed - self.mean

    @property
    def rmse(self) -> float:
        return float(self.errors.square().nanmean().sqrt())

    @property
    def coverage(self) -> float:
        """The share of the values that lie within their 95% intervals."""
        inside = self.errors.abs() <= Z_95 * self.variance.sqrt()
        return float(inside[~self.observed.isnan()].double().mean())

    def __repr__(self) -> str:
        others = f", {self.set_aside} set aside" if self.set_aside else ""
        results = f"RMSE {self.rmse:.3g}, {self.coverage:.0%} covered{others}"
        return f"LeaveOneOut({len(self.X)} points, {results})"


def leave_one_out(model: DerivativeModel | MultiOutputGP | FieldGP) -> Any:
    """Predict each point's value without any of that point's rows, keeping the hyperparameters.

    For a point's rows b and Z = K⁻¹, the errors are Z_bb⁻¹(Zy)_b, with covariance Z_bb⁻¹. Near
    repeats of a point are left out with it, and values that `fit` set aside are only counted.
    `MultiSubmodel` predicts each point by its own submodel, and `solver="vecchia"` by its
    neighbours. `solver="iterative"` validates the subset that gives its hyperparameters. Bounds
    play no part. A `MultiOutputGP` gets a list, and a `FieldGP` one result with m columns.
    """
    return _of_field(model) if isinstance(model, FieldGP) else _of_one(model)


@torch.no_grad()
def _of_field(model: FieldGP) -> LeaveOneOut:
    if len(model.guide.data.points) < 2:
        raise ValueError("Leave-one-out needs data at two or more points.")
    process, (matrix, centre) = model.process(), (model.fields.matrix, model.fields.centre)
    rows, weights = process.held_out()
    X = torch.cat([t.X.repeat_interleave(len(t.operators), 0) for t in model.fields.tables])[rows]
    variance = weights.variances(matrix, process.scales)
    return LeaveOneOut(X, centre + matrix[rows], centre + weights.mean @ matrix, variance)


@for_each_output
@torch.no_grad()
def _of_one(model: DerivativeModel) -> LeaveOneOut:
    if model.batch_shape:
        raise NotImplementedError("A model with batches of new data cannot be validated.")
    data = model.prepared()[0].data
    if not data.valued_points or len(data.points) < 2:
        raise ValueError("Leave-one-out needs values, and data at two or more points.")
    points, values, mean, variance = model.held_out()
    X, observed = model.measurements.values()
    given = torch.column_stack([X, observed.log() if model.scaling.logarithmic else observed])
    index = find_rows(given, torch.column_stack([points, values]))
    kept, index = index >= 0, index[index >= 0]
    set_aside = sum(outlier.order == 0 for outlier in model.record.trust.outliers)
    return LeaveOneOut(X[kept], observed[kept], mean[index], variance[index], set_aside)
